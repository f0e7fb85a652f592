"""Rows to expert order and back."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_moe import _ext, _samples
from mlx_moe._dispatch import Arguments, MaybeArrays, Op, with_gradient
from mlx_moe._engines import Stream
from mlx_moe._ops.sort import Routing
from mlx_moe._stock import permute as stock

_SAMPLE_ROWS = 90


def _sample_copy(x: mx.array, table: mx.array, sources: Sequence[int]) -> Arguments:
    # The kernel depends only on the widest word that divides a row.
    row_bytes = 48 + math.prod(x.shape[len(sources) :]) * x.itemsize % 16
    values = mx.arange(_samples.TOKENS * row_bytes).reshape(-1, row_bytes) % 251
    table = _samples.ids(_SAMPLE_ROWS, experts=_samples.TOKENS)
    return values.astype(mx.uint8), table, (_samples.TOKENS,)


def _sample_sum(rows: mx.array, *_: Any) -> Arguments:
    slots = (_samples.TOKENS, 5)
    return (
        _samples.normal(0, _SAMPLE_ROWS, 264 + rows.shape[1] % 8, dtype=rows.dtype),
        _samples.ids(_SAMPLE_ROWS, experts=math.prod(slots)),
        _samples.ids(*slots, experts=_SAMPLE_ROWS),
        _samples.normal(1, *slots, dtype=mx.float32),
    )


def _sample_gradient(rows: mx.array, *_: Any) -> Arguments:
    rows, row_to_slot, _table, weights = _sample_sum(rows)
    cotangent = _samples.normal(2, _samples.TOKENS, rows.shape[1], dtype=rows.dtype)
    return rows, row_to_slot, weights, cotangent


_copy = Op(_ext.permute, stock.permute, _sample_copy)
_sum = Op(_ext.unpermute, stock.unpermute, _sample_sum)
_sum_gradient = Op(_ext.unpermute_gradient, stock.unpermute_gradient, _sample_gradient)


def _check_routing(op: str, routing: Routing) -> None:
    if not isinstance(routing, Routing) or not all(isinstance(a, mx.array) for a in routing[:3]):
        raise ValueError(
            f"{op}: routing is a {type(routing).__name__}, but needs to be a Routing of MLX arrays"
        )


def permute(
    x: mx.array, routing: Routing, *, per_slot: bool = False, stream: Stream = None
) -> mx.array:
    """Copies the tokens' rows `x` [T, ...], of any type, to expert order [P, ...].

    Padding rows are zero. With `per_slot`, `x` is [T, k, ...], as routing weights are.
    """
    _check_routing("permute", routing)
    slots = routing.slot_to_row.shape
    per_slot = per_slot or len(slots) == 1
    sources = slots if per_slot else slots[:-1]
    table = routing.row_to_slot if per_slot else routing.row_to_token
    rows = _copy.run(stream, (x, table, sources))[0]
    if not _ext.is_traced(rows):
        return rows

    def backward(cotangent: mx.array, _: Any, x: Any, table: Any, inverse: mx.array) -> MaybeArrays:
        if not cotangent.size or not mx.issubdtype(x.dtype, mx.floating):
            return None, None, None
        if per_slot:
            return _copy.run(None, (cotangent, inverse, table.shape))[0], None, None
        flat = cotangent.reshape(table.size, -1)
        return _sum.run(None, (flat, table, inverse, None))[0], None, None

    result: mx.array = with_gradient(
        rows,
        backward,
        (x, table, routing.slot_to_row),
        stream,
    )
    return result


def unpermute(
    rows: mx.array, routing: Routing, weights: mx.array | None = None, *, stream: Stream = None
) -> mx.array:
    """Sums each token's `rows` [P, H], times `weights` [T, k] if given, into [T, H].

    Dropped slots add nothing, and the other weights are not renormalised.
    """
    _check_routing("unpermute", routing)
    slot_to_row = routing.slot_to_row
    if slot_to_row.ndim == 1:
        slot_to_row = mx.expand_dims(slot_to_row, 1, stream=stream)
        if isinstance(weights, mx.array) and weights.ndim == 1:
            weights = mx.expand_dims(weights, 1, stream=stream)
    inputs = (rows, routing.row_to_slot, slot_to_row, weights)
    y = _sum.run(stream, inputs)[0]
    if not _ext.is_traced(y):
        return y
    result: mx.array = with_gradient(
        y,
        _unpermute_gradients,
        (*inputs, routing.row_to_token),
        stream,
    )
    return result


def _unpermute_gradients(
    cotangent: mx.array,
    _: mx.array,
    rows: mx.array,
    row_to_slot: mx.array,
    slot_to_row: mx.array,
    weights: mx.array | None,
    row_to_token: mx.array,
) -> MaybeArrays:
    if not rows.size or not slot_to_row.size:
        return [None] * 5
    if weights is None:
        return _copy.run(None, (cotangent, row_to_token, cotangent.shape[:-1]))[0], *[None] * 4
    for_rows, dots = _sum_gradient.run(None, (rows, row_to_slot, weights, cotangent))
    return for_rows, None, None, _copy.run(None, (dots, slot_to_row, dots.shape))[0], None
