"""The routing table."""

import mlx.core as mx

from mlx_moe._stock.ids import checked


def sort_experts(
    op: str,
    ids: mx.array,
    num_experts: int,
    block_size: int,
    capacity: int | None,
    max_rows: int | None,
    expert_map: mx.array | None,
    fills_with_slot_count: bool,
) -> list[mx.array]:
    slots = ids.size
    most = slots if max_rows is None else max_rows
    rows = (most + min(num_experts, most) * (block_size - 1)) // block_size * block_size
    # Dropped slots go last, as an expert of their own that keeps nothing.
    experts = checked(ids, num_experts, expert_map).flatten()
    experts = mx.where(experts < 0, num_experts, experts)
    totals = mx.zeros(num_experts + 1, mx.int32).at[experts].add(1)

    counts = totals * (mx.arange(num_experts + 1) < num_experts)
    if capacity is not None:
        counts = mx.minimum(counts, min(capacity, slots))
    if max_rows is not None:
        counts = mx.clip(max_rows - mx.cumsum(counts, inclusive=False), 0, counts)
    padded = counts if block_size == 1 else (counts + block_size - 1) // block_size * block_size
    offsets = mx.cumsum(padded, inclusive=False)

    order = mx.argsort(experts).astype(mx.int32)
    in_order = experts[order]
    rank = mx.arange(slots) - mx.cumsum(totals, inclusive=False)[in_order]
    row = mx.where(rank < counts[in_order], offsets[in_order] + rank, -1)

    def scattered(size: int, at: mx.array, values: mx.array) -> mx.array:
        # A position of -1 lands in a spare last element.
        table = mx.full(size + 1, -1, mx.int32)
        table[at] = values
        return table[:size]

    row_to_slot = scattered(rows, row, order)
    per_token = max(1, ids.shape[-1]) if ids.ndim > 1 else 1
    return [
        mx.where(row_to_slot < 0, -1, row_to_slot // per_token),
        mx.where(row_to_slot < 0, slots, row_to_slot) if fills_with_slot_count else row_to_slot,
        scattered(slots, order, row).reshape(ids.shape),
        offsets,
        counts[:num_experts],
        scattered(rows // block_size, mx.where(row < 0, -1, row // block_size), in_order),
    ]


def row_to_expert(row_to_slot: mx.array, offsets: mx.array) -> list[mx.array]:
    experts = mx.searchsorted(offsets[1:], mx.arange(row_to_slot.size), side="right")
    return [mx.where(row_to_slot < 0, -1, experts.astype(mx.int32))]


def chunk_ids(sizes: mx.array, order: mx.array, rows: int) -> list[mx.array]:
    """Each row's old chunk as its id, and each old chunk's new place as the expert map."""
    ends = mx.cumsum(mx.clip(sizes.astype(mx.int64), 0, rows))
    chunks = mx.searchsorted(ends, mx.arange(rows, dtype=mx.int64), side="right")
    # A chunk that is named twice goes to the later place, and a bad name to a spare one.
    places = mx.full(sizes.size + 1, -1).at[checked(order, sizes.size)]
    return [chunks[:, None], places.maximum(mx.arange(order.size))[:-1]]
