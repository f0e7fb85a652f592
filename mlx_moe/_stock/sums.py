"""Sums over the rows that share an id.

A scatter would add in the array's own type, and on a GPU in any order. These are float32 matmuls.
"""

import mlx.core as mx

from mlx_moe import _graph


def outer_sums(left: mx.array, right: mx.array, ids: mx.array, count: int) -> mx.array:
    """For each id in [0, count), the sum of left.T @ right over its matrices: [count, N, K].

    `left` is [..., M, N] and `right` [..., M, K], with the batch axes of the int32 `ids`.
    """
    order = mx.argsort(ids.flatten())
    firsts = mx.searchsorted(ids.flatten()[order], mx.arange(count + 1)).astype(mx.uint32)
    segments = mx.stack([firsts[:-1], firsts[1:]], axis=1) * left.shape[-2]

    def in_order(array: mx.array) -> mx.array:
        return array.reshape(-1, *array.shape[-2:])[order].flatten(0, 1).astype(mx.float32)

    return mx.segmented_mm(in_order(left).T, in_order(right), segments, stream=_graph.stream())


def sums_by_id(values: mx.array, ids: mx.array, count: int) -> mx.array:
    """For each id in [0, count), the sum of its `values`, whose first axes are those of `ids`."""
    rows = values.reshape(ids.size, 1, -1)
    sums = outer_sums(mx.ones((ids.size, 1, 1)), rows, ids, count)
    return sums.reshape(count, *values.shape[ids.ndim :])
