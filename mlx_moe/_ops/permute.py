"""Rows to expert order and back."""

import mlx.core as mx

from mlx_moe import _ext, _graph
from mlx_moe._dispatch import Op
from mlx_moe._engines import Stream
from mlx_moe._gradient import Named, Pullback, composing, with_gradient, zeros
from mlx_moe._ops.sort import Routing
from mlx_moe._stock import permute as stock
from mlx_moe._weights import FLOAT_TYPES

_copy = Op("permute", stock.permute)
_sum = Op("unpermute", stock.unpermute)
_sum_gradient = Op("unpermute_gradient", stock.unpermute_gradient)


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
    inputs = {"x": x, "table": table, "slot_to_row": routing.slot_to_row}
    backward = _copy_gradient if per_slot else _permute_gradient
    return with_gradient("permute", [rows], backward, inputs, stream)[0]


def _copy_gradient(stream: Stream, pullback: Pullback) -> Named:
    """Gives each slot its row of the cotangent."""
    table, slot_to_row = pullback.inputs["table"], pullback.inputs["slot_to_row"]
    return {"x": _copy.run(stream, (pullback.cotangents[0], slot_to_row, table.shape))[0]}


def _permute_gradient(stream: Stream, pullback: Pullback) -> Named:
    (cotangent,), inputs = pullback.cotangents, pullback.inputs
    if cotangent.ndim == 2 and cotangent.dtype in FLOAT_TYPES:
        arguments = cotangent, inputs["table"], inputs["slot_to_row"], None
        return {"x": _sum.run(stream, arguments)[0]}
    return composing("permute", _permute_gradient_of_any_rows)(stream, pullback)


def _permute_gradient_of_any_rows(pullback: Pullback) -> Named:
    (cotangent,), inputs = pullback.cotangents, pullback.inputs
    if not cotangent.size:
        return zeros(pullback)
    if cotangent.dtype not in FLOAT_TYPES:
        by_slot = _copy_gradient(_graph.stream(), pullback)["x"]
        return {"x": by_slot.sum(inputs["slot_to_row"].ndim - 1, stream=_graph.stream())}
    rows = cotangent.reshape(len(cotangent), -1)
    return _permute_gradient(_graph.stream(), pullback._replace(cotangents=[rows]))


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
    y = _sum.run(stream, (rows, routing.row_to_slot, slot_to_row, weights))[0]
    if not _ext.is_traced(y):
        return y
    inputs = {
        "rows": rows,
        "weights": weights,
        "row_to_token": routing.row_to_token,
        "row_to_slot": routing.row_to_slot,
        "slot_to_row": slot_to_row,
    }
    return with_gradient("unpermute", [y], _unpermute_gradients, inputs, stream)[0]


def _unpermute_gradients(stream: Stream, pullback: Pullback) -> Named:
    (cotangent,), inputs = pullback.cotangents, pullback.inputs
    rows, slot_to_row = inputs["rows"], inputs["slot_to_row"]
    if not rows.size or not slot_to_row.size:
        return composing("unpermute", zeros)(stream, pullback)
    if "weights" not in inputs:
        tokens = cotangent.shape[:-1]
        return {"rows": _copy.run(stream, (cotangent, inputs["row_to_token"], tokens))[0]}
    arguments = rows, inputs["row_to_slot"], inputs["weights"], cotangent
    for_rows, dots = _sum_gradient.run(stream, arguments)
    return {"rows": for_rows, "weights": _copy.run(stream, (dots, slot_to_row, dots.shape))[0]}
