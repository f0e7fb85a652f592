"""Ids that MLX's gathers can be trusted with."""

import math

import mlx.core as mx


def checked(ids: mx.array, bound: int, expert_map: mx.array | None = None) -> mx.array:
    """The ids as int32, mapped, with -1 for each one outside [0, bound)."""
    if expert_map is not None:
        table = mx.concatenate([checked(expert_map, bound), mx.array([-1])])
        return table[checked(ids, expert_map.size)]
    wide = ids.astype(mx.int64 if ids.itemsize == 8 else mx.int32)
    return mx.where((wide >= 0) & (wide < bound), wide, -1).astype(mx.int32)


def batch_ids(ids: mx.array | None, operand: mx.array) -> mx.array:
    """Checked positions in the operand's batch axes. Without ids, each position in turn."""
    batch = operand.shape[:-2]
    if ids is None:
        return mx.arange(math.prod(batch)).reshape(batch)
    return checked(ids, math.prod(batch))
