"""The routing table."""

from typing import Any, NamedTuple

import numpy as np

from mlx_moe.reference.arrays import Array, checked_ids, to_numpy


class Routing(NamedTuple):
    row_to_token: Array
    row_to_slot: Array
    slot_to_row: Array
    offsets: Array
    counts: Array

    @property
    def row_to_expert(self) -> Array:
        experts = np.full(len(self.row_to_slot), -1, np.int32)
        for expert, count in enumerate(self.counts):
            experts[self.offsets[expert] :][:count] = expert
        return experts


def sort_experts(
    ids: Any,
    num_experts: int,
    *,
    block_size: int = 1,
    capacity: int | None = None,
    max_rows: int | None = None,
    expert_map: Any = None,
) -> Routing:
    experts = checked_ids(ids, num_experts, expert_map)
    flat = experts.ravel()
    room = flat.size if max_rows is None else max_rows
    rows = (room + min(num_experts, room) * (block_size - 1)) // block_size * block_size
    order = np.argsort(flat, kind="stable")
    bounds = np.searchsorted(flat[order], np.arange(num_experts + 1))

    row_to_slot, slot_to_row = np.full(rows, -1), np.full(flat.size, -1)
    offsets, counts = [0], []
    for expert in range(num_experts):
        slots = order[bounds[expert] : bounds[expert + 1]][:capacity][:room]
        slot_to_row[slots] = offsets[-1] + np.arange(len(slots))
        row_to_slot[slot_to_row[slots]] = slots
        room -= len(slots)
        counts.append(len(slots))
        offsets.append(offsets[-1] + -(-len(slots) // block_size) * block_size)

    per_token = max(1, experts.shape[-1]) if experts.ndim > 1 else 1
    table = (
        row_to_slot // per_token,
        row_to_slot,
        slot_to_row.reshape(experts.shape),
        offsets,
        counts,
    )
    return Routing(*(np.asarray(array, np.int32) for array in table))


def align_block_size(
    ids: Any, block_size: int, num_experts: int, *, expert_map: Any = None
) -> tuple[Array, Array, Array]:
    table = sort_experts(ids, num_experts, block_size=block_size, expert_map=expert_map)
    sorted_ids = np.where(
        table.row_to_slot < 0, np.int32(table.slot_to_row.size), table.row_to_slot
    )
    expert_ids = np.full(len(sorted_ids) // block_size, -1, np.int32)
    used = np.repeat(np.arange(num_experts), np.diff(table.offsets) // block_size)
    expert_ids[: len(used)] = used
    return sorted_ids, expert_ids, table.offsets[-1:]


def sort_mask(
    mask: Any, *, block_size: int = 1, capacity: int | None = None, max_rows: int | None = None
) -> Routing:
    experts = mask.shape[-1]
    ids = np.where(to_numpy(mask), np.arange(experts), -1)
    return sort_experts(ids, experts, block_size=block_size, capacity=capacity, max_rows=max_rows)


def sort_chunks(sizes: Any, order: Any, rows: int) -> Routing:
    bounds = np.cumsum([0, *np.clip(to_numpy(sizes).astype(np.int64), 0, rows)])
    ids = np.full((rows, 1), -1)
    for place, chunk in enumerate(checked_ids(order, len(sizes))):
        if chunk >= 0:
            ids[bounds[chunk] : bounds[chunk + 1]] = place
    return sort_experts(ids, len(order))
