"""The expert layer's gradient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import mlx.core as mx

from mlx_moe import _ext, _graph
from mlx_moe._dispatch import Arguments, Op
from mlx_moe._engines import Stream
from mlx_moe._gradient import Named, Pullback, composing, gradient_giver, with_gradient
from mlx_moe._ops.gather_qmm import matmul, matmul_gradients
from mlx_moe._stock import matmuls as stock
from mlx_moe._stock.by_expert import Slots
from mlx_moe._stock.ids import checked
from mlx_moe._weights import ExpertWeights, named_arrays, resolved, with_arrays

# On the stock path it gives nothing, and the layer is differentiated as separate matmuls.
_backward = Op("expert_mlp_gradient", lambda *_: [])

_PACK = 16


@dataclass(frozen=True)
class _Layer:
    """A call, less the arrays that a gradient is taken from."""

    # By the prefix of their arrays' names, in the order of the kernels' gradients.
    formats: dict[str, ExpertWeights]
    activation: tuple[int, float, float]
    fp8_activations: bool
    tile_rows: int

    def weights(self, inputs: Named) -> dict[str, ExpertWeights]:
        return {prefix: with_arrays(own, inputs, prefix) for prefix, own in self.formats.items()}

    def arguments(self, inputs: Named, own: dict[str, ExpertWeights], dtype: mx.Dtype) -> Arguments:
        return (
            # The hidden activation has x's type, and so has its gradient.
            stock.widened(inputs["x"]),
            inputs["ids"],
            inputs.get("weights"),
            *map(own.get, ("gate.", "up.", "down.")),
            self.activation,
            inputs.get("expert_map"),
            dtype,
            self.fp8_activations,
        )

    def suits_kernels(self, pullback: Pullback) -> bool:
        up, down = self.formats["up."].weight, self.formats["down."].weight
        widths = pullback.inputs["x"].shape[-1], up.shape[1], down.shape[1]
        is_empty = 0 in (pullback.inputs["ids"].size, up.size, down.size)
        return not (is_empty or self.fp8_activations or any(width % _PACK for width in widths))

    def gradients(self, pullback: Pullback) -> Named:
        found = self._from_kernels(pullback) if self.suits_kernels(pullback) else None
        if found is None:
            return self._from_matmuls(pullback)
        return _with_gradient_of(self._from_matmuls, found, pullback)

    def _from_matmuls(self, pullback: Pullback) -> Named:
        def project(slots: Slots, projection: ExpertWeights) -> mx.array:
            return matmul(slots.rows, projection, slots.experts, True, _graph.stream())

        def layer(inputs: Named) -> mx.array:
            arguments = self.arguments(inputs, self.weights(inputs), pullback.cotangents[0].dtype)
            return stock.expert_mlp(*arguments, matmul=project)[0]

        return _vjp(layer, pullback)

    def _from_kernels(self, pullback: Pullback) -> Named | None:
        inputs, (given,) = pullback.inputs, pullback.cotangents
        projections = self.weights(inputs)
        arguments = self.arguments(inputs, projections, given.dtype)
        x, cotangent = arguments[0], given.astype(arguments[0].dtype)
        outputs = _backward.run(
            _graph.stream(), (*arguments, cotangent, inputs.get("table"), self.tile_rows)
        )
        if not outputs:
            return None
        firsts = [prefix for prefix in self.formats if prefix != "down."]
        adapters = [f"{p}lora.{half}" for p, w in self.formats.items() if w.lora for half in "ab"]
        found = dict(zip(["x", "weights", "hidden", *firsts, *adapters], outputs, strict=True))

        weights, down = inputs.get("weights"), projections["down."]
        experts = checked(inputs["ids"], len(down.weight), inputs.get("expert_map"))
        if weights is not None:
            if down.bias is not None:
                biases, rows = ExpertWeights(down.bias[:, None]), given[..., None, None, :]
                dots = matmul(rows.astype(mx.float32), biases, experts, True, _graph.stream())
                found["weights"] = found["weights"] + dots[..., 0, 0]
            given = given[..., None, :] * weights[..., None].astype(mx.float32)
        found["down."] = given.astype(x.dtype)

        for prefix, own in projections.items():
            names = (name for name in named_arrays(own) if not name.startswith("lora."))
            if wanted := [name for name in names if prefix + name in pullback.wanted]:
                own = replace(own, lora=None)
                rows = found["hidden"] if prefix == "down." else x[..., None, :]
                arrays = named_arrays(own) | {"x": rows[..., None, :], "rhs_indices": experts}
                part = Pullback(arrays, [], [found[prefix][..., None, :]], wanted)
                made = matmul_gradients(part, resolved(own, rows.shape[-1]), True)
                found |= {prefix + name: made[name] for name in wanted}
        return found


def _vjp(function: Callable[[Named], mx.array], pullback: Pullback) -> Named:
    """`mx.vjp`, with the arrays by name."""
    inputs, _, cotangents, wanted = pullback

    def of_wanted(*varied: mx.array) -> mx.array:
        return function(inputs | dict(zip(wanted, varied, strict=True)))

    found = mx.vjp(of_wanted, [inputs[name] for name in wanted], cotangents)[1]
    return dict(zip(wanted, found, strict=True))


def _with_gradient_of(
    composed: Callable[[Pullback], Named], gradients: Named, first: Pullback
) -> Named:
    """Lets `gradients` be differentiated again, as the same ones of `composed` would be."""
    op, inputs = "expert_mlp's gradient", first.inputs | {"cotangent": first.cotangents[0]}
    give = gradient_giver(op, inputs, _graph.stream())

    def gradient_of(name: str, given: Named) -> mx.array:
        return composed(Pullback(given, [], [given["cotangent"]], [name]))[name]

    # A node for each, so that one which goes unused is never computed.
    def wrapped(name: str) -> mx.array:
        gradient = gradients[name].reshape(inputs[name].shape).astype(inputs[name].dtype)
        backward = composing(op, partial(_vjp, partial(gradient_of, name)))
        return give([gradient], backward)[0]

    return {name: wrapped(name) for name in first.wanted}


def _on_disk(_stream: Stream, _pullback: Pullback) -> Named:
    raise ValueError(
        "experts that stay on disk have no gradient. To train, load the model with"
        " expert_memory=None"
    )


def differentiable(outputs: list[mx.array], arguments: Arguments, stream: Stream) -> mx.array:
    """The layer's result, which comes first among the extension's `outputs`."""
    y, *sorting = outputs
    x, ids, weights, gate, up, down, activation, expert_map, _, fp8_activations = arguments
    # Copies, since the caller may change its own before the backward pass.
    given = {"up.": up, "gate.": gate, "down.": down}
    formats = {prefix: replace(own) for prefix, own in given.items() if own is not None}
    inputs = {"x": x, "ids": ids, "weights": weights, "expert_map": expert_map}
    is_on_disk = _ext.is_on_disk(up.weight)
    for prefix, own in formats.items():
        arrays = named_arrays(own, prefix).items()
        inputs |= {name: array for name, array in arrays if not _ext.is_on_disk(array)}
    if is_on_disk:
        return with_gradient("expert_mlp", [y], _on_disk, inputs, stream)[0]
    inputs["table"], tile_rows = (sorting[0], int(sorting[1])) if sorting else (None, 0)
    layer = _Layer(formats, activation, fp8_activations, tile_rows)
    backward = composing("expert_mlp", layer.gradients)
    return with_gradient("expert_mlp", [y], backward, inputs, stream)[0]
