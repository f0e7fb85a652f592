"""Runs a module that has the parameters of mlx-lm's SwitchGLU or SwitchMLP."""

from dataclasses import dataclass
from functools import partial

import mlx.core as mx
from mlx.nn.layers.distributed import sum_gradients

from mlx_moe._activation import Activation
from mlx_moe._models import activations, unfused
from mlx_moe._models.swap import Module, Swapped, class_name
from mlx_moe._models.unfused import LORA, QUANTIZED
from mlx_moe._ops.expert_mlp import run_layer
from mlx_moe._stock.ids import checked
from mlx_moe._tuning.winners import Winners
from mlx_moe._weights import weights_of

STOCK_CLASSES = ("switch_layers.SwitchGLU", "switch_layers.SwitchMLP")


@dataclass(frozen=True)
class Share:
    """The experts that one rank holds."""

    group: mx.distributed.Group
    expert_map: mx.array


class Experts:
    """Reads the projections anew on every call, since LoRA and sharding change them in place."""

    _share: Share | None = None
    _winners: Winners | None = None
    # Why the block around this layer runs its stock router.
    _router_note: str | None = None

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        return mix(self, x, indices, None)


class PatchedExperts(Experts, Swapped):
    pass


def is_expert_layer(module: Module) -> bool:
    """True of subclasses too."""
    return any(kind.__name__ in ("SwitchGLU", "SwitchMLP") for kind in type(module).__mro__)


def projection_names(layer: Module) -> tuple[str, ...]:
    return ("gate_proj", "up_proj", "down_proj") if "gate_proj" in layer else ("fc1", "fc2")


def projections(layer: Module) -> list[Module]:
    if "gate_proj" in layer:
        return [layer["gate_proj"], layer["up_proj"], layer["down_proj"]]
    return [layer["fc1"], layer["fc2"]]


def without_lora(leaf: Module) -> Module:
    return leaf["linear"] if class_name(leaf) == LORA else leaf


def mix(
    layer: Module,
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    dtype: mx.Dtype | None = None,
) -> mx.array:
    """The experts' outputs, summed if there are weights."""
    if not isinstance(layer, Experts):
        return _summed(layer(x, ids), weights, dtype)
    if layer._share is None:
        return _local(layer, x, ids, weights, dtype)
    group = layer._share.group
    x = sum_gradients(group)(x)
    if weights is None:
        return mx.distributed.all_sum(_local(layer, x, ids, None, dtype), group=group)
    part = _local(layer, x, ids, sum_gradients(group)(weights), mx.float32)
    return mx.distributed.all_sum(part, group=group).astype(dtype or x.dtype)


def _local(
    layer: Module, x: mx.array, ids: mx.array, weights: mx.array | None, dtype: mx.Dtype | None
) -> mx.array:
    if x.shape[:-1] != ids.shape[:-1]:
        tokens = mx.broadcast_shapes(x.shape[:-1], ids.shape[:-1])
        x, ids = (mx.broadcast_to(a, (*tokens, a.shape[-1])) for a in (x, ids))
    leaves = projections(layer)
    if layer._share is not None and not without_lora(leaves[0])["weight"].size:
        # A rank with no experts must still depend on x, to join the sum of its gradients.
        return _summed(mx.repeat(0 * x[..., None, :], ids.shape[-1], -2), weights, dtype)
    # A module finds its children as attributes only after a costly failure.
    own = layer.get("activation")
    activation = activations.recognised(layer.activation if own is None else own, len(leaves) == 3)
    if activation is not None and QUANTIZED.issuperset(map(class_name, leaves)):
        if layer._winners is None:
            return fused(layer, leaves, activation, x, ids, weights, dtype)
        call = partial(fused, layer, leaves, activation, x, ids, weights, dtype)
        winners: Winners = layer._winners
        return winners.run(call, leaves, x, ids)
    return _summed(_unfused(layer, leaves, x, ids), weights, dtype)


def fused(
    layer: Module,
    leaves: list[Module],
    activation: Activation,
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    dtype: mx.Dtype | None = None,
) -> mx.array:
    gate = weights_of(leaves[0]) if len(leaves) == 3 else None
    up, down = weights_of(leaves[-2]), weights_of(leaves[-1])
    if up.biases is not None and up.scales.dtype != x.dtype:
        # Stock promotes too.
        x = x.astype(mx.result_type(x, up.scales))
    share = getattr(layer, "_share", None)
    return run_layer(x, ids, weights, gate, up, down, activation, share and share.expert_map, dtype)


def _summed(rows: mx.array, weights: mx.array | None, dtype: mx.Dtype | None) -> mx.array:
    if weights is None:
        return rows
    wide = mx.result_type(rows.dtype, dtype or rows.dtype)
    return (rows * weights[..., None].astype(wide)).sum(-2).astype(dtype or rows.dtype)


def _unfused(layer: Module, leaves: list[Module], x: mx.array, ids: mx.array) -> mx.array:
    share, activation = layer._share, layer.activation
    if share is None and isinstance(layer, Swapped):
        # Ids that were made for mlx-lm's layer are in range.
        return unfused.outputs(leaves, activation, x, ids)
    ids = checked(ids, len(without_lora(leaves[0])["weight"]), share and share.expert_map)
    y = unfused.outputs(leaves, activation, x, mx.maximum(ids, 0))
    return mx.where(ids[..., None] >= 0, y, 0)
