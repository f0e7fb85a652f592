"""An expert layer as separate projections, so that whatever wraps one of them takes effect."""

import functools

import mlx.core as mx

from mlx_moe._models import lora, projections
from mlx_moe._models.formula import Formula
from mlx_moe._models.swap import Module, with_children
from mlx_moe._stock.by_expert import Slots, by_expert
from mlx_moe._stock.ids import checked


def outputs(
    layer: Module, formula: Formula, leaves: list[Module], x: mx.array, ids: mx.array
) -> tuple[mx.array, mx.array]:
    """[..., k, H], with zeros for each dropped slot; and which slots are kept."""
    base: Module = projections.base_of(leaves[-1])
    count, share = len(base["weight"]), layer._share
    ids = checked(mx.stop_gradient(ids), count, share and share.expert_map)
    is_kept = ids >= 0
    if not ids.size:
        dtype = functools.reduce(_result_type, leaves, x.dtype)
        return mx.zeros((*ids.shape, base["weight"].shape[1]), dtype), is_kept
    # An adapter cannot take a dropped slot, so that goes to expert 0, as a row of zeros.
    ids = mx.maximum(ids, 0)
    x = mx.where(is_kept.any(-1, keepdims=True), x, 0)

    def projected(slots: Slots) -> mx.array:
        (*firsts, down), (rows, experts, is_sorted) = leaves, slots
        results = [_project(leaf, rows, experts, is_sorted) for leaf in firsts]
        return _project(down, formula.hidden(layer, results), experts, is_sorted)

    y = by_expert(projected, x[..., None, None, :], ids).squeeze(-2)
    return mx.where(is_kept[..., None], y, 0), is_kept


def _result_type(dtype: mx.Dtype, leaf: Module) -> mx.Dtype:
    return projections.result_type(projections.base_of(leaf), dtype)


def _project(leaf: Module, rows: mx.array, ids: mx.array, sorted_indices: bool) -> mx.array:
    if projections.is_plain(leaf):
        return projections.product(leaf, rows, ids)
    if projections.is_lora(leaf):
        # Our matmul pads every expert's B, which pays only if most of them are used.
        if lora.is_plain(leaf) and ids.size >= len(leaf["lora_b"]):
            return _project(leaf["linear"], rows, ids, sorted_indices) + lora.term(leaf, rows, ids)
        leaf = with_children(leaf, linear=functools.partial(_project, leaf["linear"]))
    result: mx.array = leaf(rows, ids, sorted_indices=sorted_indices)
    return result
