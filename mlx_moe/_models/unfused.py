"""An expert layer as separate projections, so that whatever wraps one of them takes effect."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_moe._models import projections
from mlx_moe._models.formula import Formula
from mlx_moe._models.swap import Module, stock_class, with_children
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
        (*firsts, down), (rows, experts, tokens) = leaves, slots
        if tokens is not None and experts.size >= (share.expert_map.size if share else count):
            flat = x.reshape(-1, x.shape[-1])
            firsts = [_reducing_first(leaf, flat, tokens, experts) for leaf in firsts]
        results = [_project(leaf, rows, experts, slots.is_sorted) for leaf in firsts]
        return _project(down, formula.hidden(layer, results), experts, slots.is_sorted)

    y = by_expert(projected, x[..., None, None, :], ids).squeeze(-2)
    return mx.where(is_kept[..., None], y, 0), is_kept


def _result_type(dtype: mx.Dtype, leaf: Module) -> mx.Dtype:
    return projections.result_type(projections.base_of(leaf), dtype)


def _reducing_first(leaf: Module, x: mx.array, tokens: mx.array, experts: mx.array) -> Module:
    """Applies every expert's LoRA A to x in one product, and then picks each row's result.

    Picking rows first, as stock does, keeps k float32 copies of x until the backward pass.
    """
    if not projections.is_lora(leaf) or not _is_plain_lora(leaf):
        return leaf
    # Dropout draws a mask for each row.
    if leaf["dropout"].training and vars(leaf["dropout"]).get("_p_1") != 1:
        return leaf
    return _reduced(leaf, x, tokens, experts)


def _reduced(leaf: Module, x: mx.array, tokens: mx.array, experts: mx.array) -> Module:
    count, rank, width = leaf["lora_a"].shape
    every = (x @ leaf["lora_a"].reshape(-1, width).T).reshape(-1, count, 1, rank)
    identities = mx.tile(mx.eye(rank, dtype=every.dtype), (count, 1, 1))
    return with_children(leaf, dropout=lambda _: every[tokens, experts], lora_a=identities)


_verdicts: dict[Callable[..., Any], bool] = {}


def _is_plain_lora(leaf: Module) -> bool:
    """Whether the adapter's code gives the same when A is applied beforehand."""
    code = stock_class(leaf).__call__
    if code not in _verdicts:
        a, b, x = mx.random.normal((3, 2, 8, 8), key=mx.random.key(0))
        rows, ids = x[:, :1], mx.arange(2)
        copy = with_children(
            leaf, lora_a=a, lora_b=b, dropout=lambda x: x, linear=lambda x, *_, **__: 0 * x
        )
        try:
            results = [each(rows, ids) for each in (copy, _reduced(copy, x[:, 0], ids, ids))]
            error = mx.linalg.norm(results[0] - results[1]) / mx.linalg.norm(results[0])
            _verdicts[code] = bool(error < 5e-3)
        except Exception:  # Someone else's code can raise anything.
            _verdicts[code] = False
    return _verdicts[code] and "dropout" in leaf


def _project(leaf: Module, rows: mx.array, ids: mx.array, sorted_indices: bool) -> mx.array:
    if projections.is_plain(leaf):
        return projections.product(leaf, rows, ids)
    if projections.is_lora(leaf):
        # The adapter's own code adds the low-rank term to our product.
        leaf = with_children(leaf, linear=functools.partial(_project, leaf["linear"]))
    result: mx.array = leaf(rows, ids, sorted_indices=sorted_indices)
    return result
