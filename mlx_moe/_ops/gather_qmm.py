"""The drop-in for `mx.gather_qmm`."""

import math

import mlx.core as mx

from mlx_moe import _ext, _samples
from mlx_moe._dispatch import Arguments, MaybeArrays, Op, with_gradient
from mlx_moe._engines import Stream
from mlx_moe._ops.sort import sort_experts
from mlx_moe._stock import products as stock
from mlx_moe._stock.ids import batch_ids
from mlx_moe._weights import Fields, resolved_format


def _sample(
    x: mx.array, fields: Fields, left: mx.array | None, right: mx.array | None, transpose: bool
) -> Arguments:
    length = _samples.ragged_length(resolved_format(fields, None))
    weights = _samples.weights_like(fields, None, 77, length, 2)
    rows = _samples.normal(0, _samples.TOKENS, 1, 1, length if transpose else 77, dtype=x.dtype)
    return rows, weights, None, _samples.ids(_samples.TOKENS, _samples.TOP_K), transpose


_product = Op(_ext.gather_qmm, stock.gather_qmm, _sample)


def gather_qmm(
    x: mx.array,
    w: mx.array,
    /,
    scales: mx.array,
    biases: mx.array | None = None,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    stream: Stream = None,
) -> mx.array:
    """Multiplies matrices of `x` by quantized matrices of `w`, as `mx.gather_qmm` does.

    An index outside its operand's batch gives zeros. `sorted_indices` is never trusted: the rows
    are grouped on the device whenever that pays.
    """
    fields = (w, scales, biases, group_size, bits, mode, None, global_scale, None, False)
    return multiply(x, fields, lhs_indices, rhs_indices, transpose, stream)


def multiply(
    x: mx.array,
    fields: Fields,
    left: mx.array | None,
    right: mx.array | None,
    transpose: bool = True,
    stream: Stream = None,
) -> mx.array:
    y = _product.run(stream, (x, fields, left, right, transpose))[0]
    if not _ext.is_traced(y):
        return y

    def split(x: mx.array, *arrays: mx.array) -> Arguments:
        w, scales, biases, global_scale, left, right = arrays
        return (
            x,
            (w, scales, biases, *fields[3:7], global_scale, *fields[8:]),
            left,
            right,
            transpose,
        )

    result: mx.array = with_gradient(
        y,
        lambda cotangent, _, *inputs: _gradients(cotangent, *split(*inputs)),
        (x, *fields[:3], fields[7], left, right),
        stream,
        [fields],
    )
    return result


def _gradients(
    cotangent: mx.array,
    x: mx.array,
    fields: Fields,
    lhs_indices: mx.array | None,
    rhs_indices: mx.array | None,
    transpose: bool,
) -> MaybeArrays:
    """MLX is lazy, so a gradient that nobody asks for costs nothing."""
    if 0 in (cotangent.size, x.size, fields[0].size):
        return [None] * 7
    if x.ndim == 1:
        x, cotangent = x[None], cotangent[None]
    left, right = mx.broadcast_arrays(batch_ids(lhs_indices, x), batch_ids(rhs_indices, fields[0]))
    right = mx.where(left < 0, -1, right)
    left = mx.maximum(left, 0)

    rows = multiply(cotangent, fields, None, right, not transpose)
    if lhs_indices is None:
        extra = rows.ndim - x.ndim
        repeated = [a for a in range(rows.ndim) if a < extra or x.shape[a - extra] != rows.shape[a]]
        for_x = rows.astype(mx.float32).sum(repeated) if repeated else rows
    else:
        for_x = mx.zeros((math.prod(x.shape[:-2]), *x.shape[-2:])).at[left].add(rows)
    if fields[2] is None and fields[8] is None:
        return [for_x, *[None] * 6]

    sources = x.reshape(-1, *x.shape[-2:])[left]
    along_lines, across_lines = (sources, cotangent) if transpose else (cotangent, sources)
    for_weights = _weight_gradient(across_lines, along_lines, fields[0], right)
    if fields[8] is not None:
        return [for_x, None, stock.fp8_scale_gradient(for_weights, fields), *[None] * 4]
    for_scales, for_biases = _affine_gradients(for_weights, fields)
    return [for_x, None, for_scales, for_biases, None, None, None]


def _weight_gradient(
    across_lines: mx.array, along_lines: mx.array, w: mx.array, ids: mx.array
) -> mx.array:
    """A weight's gradient is the sum of across[line] * along[position] over its expert's rows."""
    routing = sort_experts(ids.flatten(), math.prod(w.shape[:-2]))
    order = mx.maximum(routing.row_to_slot, 0)
    bounds = routing.offsets * along_lines.shape[-2]
    segments = mx.stack([bounds[:-1], bounds[1:]], axis=1).astype(mx.uint32)

    def in_order(array: mx.array) -> mx.array:
        return array.reshape(-1, *array.shape[-2:])[order].flatten(0, 1).astype(mx.float32)

    return mx.segmented_mm(in_order(across_lines).T, in_order(along_lines), segments)


def _affine_gradients(for_weights: mx.array, fields: Fields) -> tuple[mx.array, mx.array]:
    w, scales = fields[:2]
    group_size, bits = resolved_format(fields, None)
    codes = stock.integer_codes(w, bits)
    for_weights = for_weights.reshape(*scales.shape, group_size)
    return (for_weights * codes.reshape(for_weights.shape)).sum(-1), for_weights.sum(-1)
