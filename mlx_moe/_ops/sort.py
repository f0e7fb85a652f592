"""The routing table, in our layout and in vLLM's."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._dispatch import Op
from mlx_moe._engines import Stream
from mlx_moe._graph import composed
from mlx_moe._stock import sort as stock


class Routing(NamedTuple):
    """P rows in expert order. All arrays are int32, with -1 for padding and dropped slots."""

    row_to_token: mx.array  # [P]
    row_to_slot: mx.array  # [P]
    slot_to_row: mx.array  # [T, k]
    offsets: mx.array  # [E + 1]: where each expert's padded rows start
    counts: mx.array  # [E]: the slots that each expert keeps

    @property
    def row_to_expert(self) -> mx.array:
        """[P]: each row's expert. It is computed when asked for."""
        stream = _engines.resolve(None)[1]
        tables = self.row_to_slot, self.offsets
        return composed("row_to_expert", stream, stock.row_to_expert, *tables)[0]


_sort = Op("sort_experts", stock.sort_experts)


def _table(stream: Stream, op: str, ids: mx.array, *options: Any) -> list[mx.array]:
    table = _sort.run(stream, (op, ids, *options))
    if not _ext.is_traced(table[0]):
        return table
    return [mx.stop_gradient(array, stream=stream) for array in table]


def sort_experts(
    ids: mx.array,
    num_experts: int,
    *,
    block_size: int = 1,
    capacity: int | None = None,
    max_rows: int | None = None,
    expert_map: mx.array | None = None,
    stream: Stream = None,
) -> Routing:
    """Sorts the slots of `ids` [T, k] by expert, keeping their order within each expert.

    `expert_map` turns each id into a local one first, and an id outside [0, num_experts) is then
    dropped. `capacity` keeps each expert's first so many slots, and `max_rows` the first so many of
    the whole sorted list. Each expert's rows are padded to a multiple of `block_size`.
    """
    options = (num_experts, block_size, capacity, max_rows, expert_map, False)
    return Routing(*_table(stream, "sort_experts", ids, *options)[:5])


def align_block_size(
    ids: mx.array,
    block_size: int,
    num_experts: int,
    *,
    expert_map: mx.array | None = None,
    stream: Stream = None,
) -> tuple[mx.array, mx.array, mx.array]:
    """The table of `sort_experts` in the convention of vLLM and TensorRT-LLM.

    Returns `sorted_ids` [P], with `ids.size` where there is no slot; `expert_ids` [P / block_size],
    with -1 for an unused block; and `total` [1], the count of padded rows.
    """
    options = (num_experts, block_size, None, None, expert_map, True)
    _, sorted_ids, _, offsets, _, expert_ids = _table(stream, "align_block_size", ids, *options)
    return sorted_ids, expert_ids, mx.split(offsets, [num_experts], stream=stream)[1]


def sort_mask(
    mask: mx.array,
    *,
    block_size: int = 1,
    capacity: int | None = None,
    max_rows: int | None = None,
    stream: Stream = None,
) -> Routing:
    """`sort_experts` for a 0/1 mask [T, E]. A token's slot e is expert e, so weights are [T, E].

    Give the number of ones as `max_rows`, or the table has room for all T * E slots.
    """
    if not isinstance(mask, mx.array) or mask.ndim < 2:
        raise ValueError(f"sort_mask: mask is {_described(mask)}, but needs axes [tokens, experts]")
    own = _engines.resolve(stream)[1]
    experts = mx.arange(mask.shape[-1], stream=own)
    ids = mx.where(mx.stop_gradient(mask, stream=own), experts, -1, stream=own)
    options = (mask.shape[-1], block_size, capacity, max_rows, None, False)
    return Routing(*_table(stream, "sort_mask", ids, *options)[:5])


def sort_chunks(sizes: mx.array, order: mx.array, rows: int, *, stream: Stream = None) -> Routing:
    """The table that reorders `rows` rows in whole chunks: new chunk i is old chunk `order[i]`.

    `sizes` has the old chunks' lengths. Rows that no chunk in `order` covers are dropped.
    """
    for name, array in (("sizes", sizes), ("order", order)):
        if not isinstance(array, mx.array) or array.ndim != 1 or not array.size:
            raise ValueError(
                f"sort_chunks: {name} is {_described(array)}, but needs to be [chunks]"
            )
        if not mx.issubdtype(array.dtype, mx.integer):
            raise ValueError(f"sort_chunks: {name} has type {array.dtype}, but needs integers")
    if not isinstance(rows, int) or not 0 <= rows <= 2**30:
        raise ValueError(f"sort_chunks: rows is {rows!r}, but needs to be from 0 to {2**30}")
    own = _engines.resolve(stream)[1]
    ids, places = composed("sort_chunks", own, stock.chunk_ids, sizes, order, rows)
    return Routing(
        *_table(stream, "sort_chunks", ids, order.size, 1, None, None, places, False)[:5]
    )


def _described(value: object) -> str:
    return f"of shape {value.shape}" if isinstance(value, mx.array) else f"a {type(value).__name__}"
