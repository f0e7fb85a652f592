"""Sums for gradients, in float32 and in a fixed order.

A scatter would add in the array's own type, and on a GPU in any order.
"""

import mlx.core as mx

from mlx_moe import _engines, _ext, _graph
from mlx_moe._gradient import Named, Pullback, composing, with_gradient


def outer_sums(left: mx.array, right: mx.array, ids: mx.array, count: int) -> mx.array:
    """For each id in [0, count), the sum of left.T @ right over its matrices: [count, N, K].

    `left` is [..., M, N] and `right` [..., M, K], with the batch axes of the int32 `ids`.
    """
    (path, *_), stream = _engines.resolve(_graph.stream())
    if path.name != "cpu" or 0 in (left.size, right.size):
        return _segmented_sums(left, right, ids, count)
    sums = _ext.outer_sums(path.engine, stream, left, right, ids, count)

    def gradients(pullback: Pullback) -> Named:
        left, right, ids = pullback.inputs.values()
        own = mx.where((ids >= 0)[..., None, None], pullback.cotangents[0][mx.maximum(ids, 0)], 0)
        return {"left": right @ own.swapaxes(-1, -2), "right": left @ own}

    inputs = {"left": left, "right": right, "ids": ids}
    return with_gradient("a sum", [sums], composing("a sum", gradients), inputs, stream)[0]


def _segmented_sums(left: mx.array, right: mx.array, ids: mx.array, count: int) -> mx.array:
    order = mx.argsort(ids.flatten())
    firsts = mx.searchsorted(ids.flatten()[order], mx.arange(count + 1)).astype(mx.uint32)
    segments = mx.stack([firsts[:-1], firsts[1:]], axis=1) * left.shape[-2]

    def in_order(array: mx.array) -> mx.array:
        return array.reshape(-1, *array.shape[-2:])[order].flatten(0, 1).astype(mx.float32)

    left, right, stream = in_order(left), in_order(right), _graph.stream()
    if not (mx.cuda.is_available() and _ext.is_on_gpu(stream)):
        return mx.segmented_mm(left.T, right, segments, stream=stream)
    # On CUDA, segmented_mm takes float32 operands as float16.
    owners = mx.clip(mx.repeat(ids.flatten()[order], len(left) // ids.size), -1, count) + 1
    left_units, right_units = (_units(array, owners, count + 2) for array in (left, right))
    left, right = left / left_units[owners], right / right_units[owners]
    sums = mx.segmented_mm(left.T, right, segments, stream=stream)
    return sums * left_units[1:-1, :, None] * right_units[1:-1, None, :]


def _units(rows: mx.array, owners: mx.array, count: int) -> mx.array:
    """For each owner and column, the power of two that takes its largest value to 2^14."""
    sizes = mx.where(mx.isfinite(rows), mx.abs(rows), 0)
    largest = mx.zeros((count, rows.shape[1])).at[owners].maximum(mx.stop_gradient(sizes))
    exponents = mx.maximum(largest.view(mx.int32) >> 23, 15) - 14
    units: mx.array = (exponents << 23).view(mx.float32)
    return units


def sums_by_id(values: mx.array, ids: mx.array, count: int) -> mx.array:
    """For each id in [0, count), the sum of its `values`, whose first axes are those of `ids`."""
    rows = values.reshape(ids.size, 1, -1)
    if rows.dtype == mx.float32:
        # A GPU may cut a matmul's operands to TF32, so the lower bits go in a second row.
        high = (mx.stop_gradient(rows).view(mx.uint32) & 0xFFFFE000).view(mx.float32)
        is_finite = mx.isfinite(rows)
        parts = [mx.where(is_finite, high, rows), mx.where(is_finite, rows - high, 0)]
        rows = mx.concatenate(parts, axis=1)
    sums = outer_sums(mx.ones((*rows.shape[:2], 1)), rows, ids.flatten(), count)
    return sums.reshape(count, *values.shape[ids.ndim :])


def unbroadcast(values: mx.array, shape: tuple[int, ...]) -> mx.array:
    """The sum over the axes along which an array of this shape was broadcast."""
    sizes = (*[1] * (values.ndim - len(shape)), *shape)
    return values.astype(mx.float32).sum([axis for axis, size in enumerate(sizes) if size == 1])
