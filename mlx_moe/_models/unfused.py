"""An expert layer as separate projections, so that whatever wraps one of them takes effect."""

from functools import partial
from typing import Any

import mlx.core as mx

from mlx_moe._models import activations
from mlx_moe._models.swap import Module, class_name, with_children
from mlx_moe._ops.gather_qmm import gather_qmm
from mlx_moe._stock.by_expert import Slots, by_expert
from mlx_moe._weights import ExpertWeights, packing

QUANTIZED = {"switch_layers.QuantizedSwitchLinear", "mlx_moe._models.leaves.QuantizedSwitchLinear"}
LORA = "mlx_lm.tuner.lora.LoRASwitchLinear"


def outputs(leaves: list[Module], activation: Any, x: mx.array, ids: mx.array) -> mx.array:
    """[..., k, H]. Every id needs to be in range."""

    def layer(slots: Slots) -> mx.array:
        *firsts, down = leaves
        rows, experts, tokens = slots
        if tokens is not None:
            flat = x.reshape(-1, x.shape[-1])
            firsts = [_reducing_first(leaf, flat, tokens, experts) for leaf in firsts]
        *gate, up = (_project(leaf, rows, experts, slots.is_sorted) for leaf in firsts)
        hidden = activations.apply(activation, up, gate[0] if gate else None)
        return _project(down, hidden, experts, slots.is_sorted)

    return by_expert(layer, x[..., None, None, :], mx.stop_gradient(ids)).squeeze(-2)


def _reducing_first(leaf: Module, x: mx.array, tokens: mx.array, experts: mx.array) -> Module:
    """Applies every expert's LoRA A to x in one product, and then picks each row's result.

    Picking rows first, as stock does, keeps k float32 copies of x until the backward pass.
    """
    if class_name(leaf) != LORA or experts.size < len(leaf["lora_a"]):
        return leaf
    # Dropout draws a mask for each row.
    if leaf["dropout"].training and vars(leaf["dropout"]).get("_p_1") != 1:
        return leaf
    count, rank, width = leaf["lora_a"].shape
    every = (x @ leaf["lora_a"].reshape(-1, width).T).reshape(-1, count, 1, rank)
    identities = mx.tile(mx.eye(rank, dtype=every.dtype), (count, 1, 1))
    return with_children(leaf, dropout=lambda _: every[tokens, experts], lora_a=identities)


def _project(leaf: Module, rows: mx.array, ids: mx.array, sorted_indices: bool) -> mx.array:
    if class_name(leaf) == LORA:
        # The adapter's own code adds the low-rank term to our product.
        leaf = with_children(leaf, linear=partial(_project, leaf["linear"]))
    if class_name(leaf) not in QUANTIZED:
        result: mx.array = leaf(rows, ids, sorted_indices=sorted_indices)
        return result
    w = ExpertWeights.from_module(leaf)
    group_size, bits = packing(w, rows.shape[-1])
    arrays = (rows, w.weight, w.scales, w.biases, None, ids)
    y = gather_qmm(*arrays, True, group_size, bits, w.mode, w.global_scale)
    return y if w.bias is None else y + w.bias[ids][..., None, :]
