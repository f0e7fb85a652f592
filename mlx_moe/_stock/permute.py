"""Rows to expert order and back."""

import math
from collections.abc import Sequence

import mlx.core as mx

from mlx_moe._stock.ids import checked


def permute(x: mx.array, table: mx.array, sources: Sequence[int]) -> list[mx.array]:
    row_shape = x.shape[len(sources) :]
    if not x.size:
        return [mx.zeros((*table.shape, *row_shape), x.dtype)]
    table = checked(table, math.prod(sources))
    rows = x.reshape(-1, *row_shape)[mx.maximum(table, 0)]
    kept = (table >= 0).reshape(*table.shape, *[1] * len(row_shape))
    return [mx.where(kept, rows, mx.array(0, x.dtype))]


def unpermute(
    rows: mx.array, row_to_slot: mx.array, slot_to_row: mx.array, weights: mx.array | None
) -> list[mx.array]:
    by_slot = permute(rows, slot_to_row, rows.shape[:1])[0].astype(mx.float32)
    if weights is not None:
        kept = checked(slot_to_row, rows.shape[0]) >= 0
        by_slot = by_slot * mx.where(kept, weights, 0)[..., None]
    return [by_slot.sum(-2).astype(rows.dtype)]


def unpermute_gradient(
    rows: mx.array, row_to_slot: mx.array, weights: mx.array, cotangent: mx.array
) -> list[mx.array]:
    slots = checked(row_to_slot, weights.size)
    tokens = mx.where(slots < 0, -1, slots // weights.shape[-1])
    given = permute(cotangent, tokens, cotangent.shape[:-1])[0].astype(mx.float32)
    own_weights = permute(weights, slots, weights.shape)[0]
    dots = mx.where(slots < 0, 0, (given * rows).sum(-1))
    return [(given * own_weights[:, None]).astype(rows.dtype), dots]
