"""Rows to expert order and back."""

import math
from typing import Any

import numpy as np

from mlx_moe.reference.arrays import Array, checked_ids, to_numpy, wide


def _take(rows: Array, table: Any) -> Array:
    with_zero = np.concatenate([rows, np.zeros((1, *rows.shape[1:]), rows.dtype)])
    taken: Array = with_zero[checked_ids(table, len(rows))]
    return taken


def permute(x: Any, routing: Any, *, per_slot: bool = False) -> Array:
    slots = tuple(routing.slot_to_row.shape)
    leading = slots if per_slot or len(slots) == 1 else slots[:-1]
    rows = to_numpy(x).reshape(math.prod(leading), *x.shape[len(leading) :])
    return _take(rows, routing.row_to_slot if per_slot else routing.row_to_token)


def unpermute(rows: Any, routing: Any, weights: Any = None) -> Array:
    by_slot = _take(wide(rows), routing.slot_to_row)
    if weights is not None:
        kept = checked_ids(routing.slot_to_row, len(rows)) >= 0
        by_slot = by_slot * np.where(kept, wide(weights), 0)[..., None]
    summed: Array = by_slot if by_slot.ndim == 2 else by_slot.sum(-2)
    return summed
