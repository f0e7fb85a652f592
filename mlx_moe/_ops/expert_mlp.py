"""The whole expert layer."""

from dataclasses import replace

import mlx.core as mx

from mlx_moe import _ext, _graph
from mlx_moe._activation import Activation, as_activation
from mlx_moe._dispatch import Arguments, Op
from mlx_moe._engines import Stream
from mlx_moe._gradient import Named, Pullback, composing, with_gradient
from mlx_moe._ops.gather_qmm import matmul
from mlx_moe._stock import matmuls as stock
from mlx_moe._stock.by_expert import Slots
from mlx_moe._weights import ExpertWeights, named_arrays, with_arrays

_layer = Op("expert_mlp", stock.expert_mlp)


def expert_mlp(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    *,
    gate: ExpertWeights | None,
    up: ExpertWeights,
    down: ExpertWeights,
    activation: str | Activation = "swiglu",
    expert_map: mx.array | None = None,
    dtype: mx.Dtype | None = None,
    fp8_activations: bool = False,
    stream: Stream = None,
) -> mx.array:
    """The sum over j of `weights[j] * down(activation(gate(x), up(x)))`, with the experts `ids[j]`.

    `x` is [..., H], and `ids` and `weights` are [..., k]. With `weights=None` the result is the
    unsummed [..., k, H]. An id outside [0, E), after `expert_map` if there is one, adds nothing.
    `fp8_activations` rounds each projection's input as `per_token_cast` does.
    """
    activation = as_activation(activation)
    if not (gate is None or isinstance(gate, ExpertWeights)):
        raise _not_weights("gate", gate)
    if not isinstance(up, ExpertWeights):
        raise _not_weights("up", up)
    if not isinstance(down, ExpertWeights):
        raise _not_weights("down", down)
    return run_layer(
        x, ids, weights, gate, up, down, activation, expert_map, dtype, fp8_activations, stream
    )


def run_layer(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    gate: ExpertWeights | None,
    up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    expert_map: mx.array | None,
    dtype: mx.Dtype | None,
    fp8_activations: bool = False,
    stream: Stream = None,
) -> mx.array:
    """`expert_mlp` for a model's layers, whose arguments are known to be of these types."""
    if gate is None and activation.needs_gate:
        raise ValueError(f"expert_mlp: gate is None, but {activation} needs one")
    formula = activation.fields
    arguments = x, ids, weights, gate, up, down, formula, expert_map, dtype, fp8_activations
    y = _layer.run(stream, arguments)[0]
    return _differentiable(y, arguments, stream) if _ext.is_traced(y) else y


def _not_weights(name: str, given: object) -> ValueError:
    return ValueError(
        f"expert_mlp: {name} is a {type(given).__name__}, but needs to be an ExpertWeights"
    )


def _on_disk(_stream: Stream, _pullback: Pullback) -> Named:
    raise ValueError(
        "experts that stay on disk have no gradient. To train, load the model with"
        " expert_memory=None"
    )


def _differentiable(y: mx.array, arguments: Arguments, stream: Stream) -> mx.array:
    """The gradient is that of the same layer made of separate matmuls."""
    x, ids, weights, *projections, activation, expert_map, _, fp8_activations = arguments
    if _ext.is_on_disk(projections[1].weight):
        return with_gradient("expert_mlp", [y], _on_disk, {"x": x, "weights": weights}, stream)[0]
    # Copies, since the caller may change its own before the backward pass.
    formats = {
        prefix: replace(projection)
        for prefix, projection in zip(("gate.", "up.", "down."), projections, strict=True)
        if projection is not None
    }
    inputs = {"x": x, "ids": ids, "weights": weights, "expert_map": expert_map}
    for prefix, projection in formats.items():
        inputs |= named_arrays(projection, prefix)

    def project(slots: Slots, projection: ExpertWeights) -> mx.array:
        return matmul(slots.rows, projection, slots.experts, True, _graph.stream())

    def gradients(pullback: Pullback) -> Named:
        def layer(*varied: mx.array) -> list[mx.array]:
            given = pullback.inputs | dict(zip(pullback.wanted, varied, strict=True))
            own = {prefix: with_arrays(w, given, prefix) for prefix, w in formats.items()}
            return stock.expert_mlp(
                # The hidden activation has x's type, and so has its gradient.
                stock.widened(given["x"]),
                given["ids"],
                given.get("weights"),
                own.get("gate."),
                own["up."],
                own["down."],
                activation,
                given.get("expert_map"),
                pullback.outputs[0].dtype,
                fp8_activations,
                matmul=project,
            )

        primals = [pullback.inputs[name] for name in pullback.wanted]
        found = mx.vjp(layer, primals, pullback.cotangents)[1]
        return dict(zip(pullback.wanted, found, strict=True))

    return with_gradient("expert_mlp", [y], composing("expert_mlp", gradients), inputs, stream)[0]
