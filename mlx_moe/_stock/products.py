"""The quantized products."""

import math
from collections.abc import Callable

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._activation import KINDS
from mlx_moe._stock.casts import block_sums, cast_back, rounded_to_fp8
from mlx_moe._stock.ids import batch_ids, checked
from mlx_moe._weights import Fields, resolved_format

# MLX has a tiled kernel only for sorted rows. mlx-lm sorts from this many, too.
_SORT_FROM = 64

# (x, weights, right ids, are they sorted) -> [..., M, N], with zeros or anything for an id of -1
Multiply = Callable[[mx.array, Fields, mx.array, bool], mx.array]


def integer_codes(w: mx.array, bits: int) -> mx.array:
    """The codes of affine weights, in float32."""
    if 32 % bits == 0:
        # On CUDA, MLX dequantizes 1-bit codes wrongly.
        codes: mx.array = (w[..., None] >> mx.arange(0, 32, bits, dtype=mx.uint32)) & (2**bits - 1)
        return codes.flatten(-2).astype(mx.float32)
    groups = (*w.shape[:-1], w.shape[-1] // bits)
    return mx.dequantize(w, mx.ones(groups), mx.zeros(groups), 32, bits)


def dequantized_fp8(fields: Fields, dtype: mx.Dtype) -> mx.array:
    codes, scales, *_, block, preshuffled = fields
    assert block is not None
    return cast_back(codes, scales.swapaxes(-1, -2) if preshuffled else scales, block, dtype)[0]


def fp8_scale_gradient(for_weights: mx.array, fields: Fields) -> mx.array:
    codes, *_, block, preshuffled = fields
    assert block is not None
    sums = block_sums(for_weights.reshape(codes.shape) * mx.from_fp8(codes, mx.float32), block)
    return sums.swapaxes(-1, -2) if preshuffled else sums


def _multiply_fp8(
    x: mx.array,
    fields: Fields,
    right: mx.array,
    is_sorted: bool,
    left: mx.array | None,
    transpose: bool,
) -> mx.array:
    """MLX has no such format, so the experts are dequantized: only those in use, if few."""
    if right.size < fields[0].shape[0]:
        used = right.flatten()
        fields = (fields[0][used], fields[1][used], *fields[2:])
        right = mx.arange(right.size).reshape(right.shape)
    # On the CPU, gather_mm takes only float32.
    dtype = x.dtype if mx.default_device() == mx.gpu else mx.float32
    # On CUDA, it assumes that experts lie back to back, and takes at most 1024 of them sorted.
    w = mx.contiguous(dequantized_fp8(fields, dtype))
    is_sorted = is_sorted and w.shape[0] <= 1024
    w = w.swapaxes(-1, -2) if transpose else w
    # On CUDA, gather_mm faults on rows that are not whole 16-byte vectors.
    inner, columns = w.shape[-2:]
    rows = x.astype(dtype)
    if inner % 8 or columns % 8:
        w = mx.pad(w, [*[(0, 0)] * (w.ndim - 2), (0, -inner % 8), (0, -columns % 8)])
        rows = mx.pad(rows, [*[(0, 0)] * (x.ndim - 1), (0, -inner % 8)])
    y = mx.gather_mm(_ext.aligned(rows), w, left, right, sorted_indices=is_sorted)
    return y[..., :columns].astype(x.dtype)


def _multiply(
    x: mx.array,
    fields: Fields,
    right: mx.array,
    is_sorted: bool,
    left: mx.array | None = None,
    transpose: bool = True,
) -> mx.array:
    w, scales, biases, group_size, bits, mode, _, global_scale, *_ = fields
    right = mx.maximum(right, 0)
    if mode == "fp8":
        return _multiply_fp8(x, fields, right, is_sorted, left, transpose)
    if mx.default_device() == mx.gpu:
        if bits == 1 and mx.cuda.is_available():
            raise ValueError(
                "the stock path needs more than 1 bit on CUDA, where MLX has no such product"
            )
        # MLX's CUDA kernels load whole vectors from wherever a slice starts.
        x, w, scales = _ext.aligned(x), _ext.aligned(w), _ext.aligned(scales)
        biases = None if biases is None else _ext.aligned(biases)
        return mx.gather_qmm(
            *(x, w, scales, biases, left, right, transpose, group_size, bits, mode, global_scale),
            sorted_indices=is_sorted,
        )
    if x.size > 2**31:
        raise ValueError("on the CPU, the stock path needs x to have at most 2^31 elements")
    # On the CPU, MLX sums in x's type and has no global scale.
    wide = x.astype(mx.float32)
    y = mx.gather_qmm(wide, w, scales, biases, left, right, transpose, group_size, bits, mode)
    if global_scale is not None:
        y = y * (global_scale.flatten()[right] / 2688)[..., None, None]
    return y.astype(x.dtype)


def gather_qmm(
    x: mx.array,
    fields: Fields,
    lhs_indices: mx.array | None,
    rhs_indices: mx.array | None,
    transpose: bool,
) -> list[mx.array]:
    w, scales, biases = fields[:3]
    if x.ndim == 1:
        return [gather_qmm(x[None], fields, None, None, transpose)[0][0]]
    x = x if biases is None else x.astype(mx.result_type(x, scales, biases))
    left, right = mx.broadcast_arrays(batch_ids(lhs_indices, x), batch_ids(rhs_indices, w))
    length = w.shape[-1] * w.itemsize * 8 // resolved_format(fields, None)[1]
    columns = w.shape[-2] if transpose else length
    if 0 in (right.size, x.size, w.size):
        return [mx.zeros((*right.shape, x.shape[-2], columns), x.dtype)]

    kept = ((left >= 0) & (right >= 0))[..., None, None]
    left = mx.maximum(left, 0)
    if right.size < _SORT_FROM or x.shape[-2] > 1:
        return [mx.where(kept, _multiply(x, fields, right, False, left, transpose), 0)]
    order = mx.argsort(right.flatten())
    rows = x.reshape(-1, 1, x.shape[-1])[left.flatten()[order]]
    y = _multiply(rows, fields, right.flatten()[order], True, None, transpose)
    return [mx.where(kept, y[mx.argsort(order)].reshape(*right.shape, 1, columns), 0)]


def activate(
    gate: mx.array, up: mx.array | float, activation: tuple[int, float, float]
) -> mx.array:
    index, alpha, limit = activation
    kind = KINDS[index]
    if kind == "geglu":
        return gate * mx.sigmoid(math.sqrt(8 / math.pi) * (gate + 0.044715 * gate**3)) * up
    if kind == "relu2":
        return mx.square(mx.maximum(gate, 0)) * up
    if kind == "situ":
        up = up if limit == math.inf else limit * mx.tanh(mx.array(up) / limit)
        return alpha * mx.tanh(gate / alpha) * mx.sigmoid(gate) * up
    if limit < math.inf:
        up = mx.clip(mx.array(up), -limit, limit)
        if kind == "swiglu_capped":
            return mx.minimum(gate * mx.sigmoid(gate), limit) * up
        gate = mx.minimum(gate, limit)
    if kind == "swiglu_oai":
        return gate * mx.sigmoid(alpha * gate) * (up + 1)
    return gate * mx.sigmoid(gate) * up


def expert_mlp(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    gate: Fields | None,
    up: Fields,
    down: Fields,
    activation: tuple[int, float, float],
    expert_map: mx.array | None,
    dtype: mx.Dtype | None,
    fp8_activations: bool = False,
    *,
    multiply: Multiply | None = None,
) -> list[mx.array]:
    """With `multiply`, which then needs no sort, this is also what the gradient is taken of."""
    dtype = dtype or x.dtype
    columns = down[0].shape[1]
    if 0 in (ids.size, down[0].size):
        return [mx.zeros((*(ids.shape if weights is None else ids.shape[:-1]), columns), dtype)]
    experts = checked(ids, up[0].shape[0], expert_map)
    kept = (experts >= 0)[..., None]
    rows = x[..., None, None, :]
    sorts = multiply is None and ids.size >= _SORT_FROM
    if sorts:
        order = mx.argsort(experts.flatten())
        rows = x.reshape(-1, 1, x.shape[-1])[order // ids.shape[-1]]
        experts = experts.flatten()[order]

    def project(rows: mx.array, fields: Fields) -> mx.array:
        w, scales, biases, _, _, mode, bias, global_scale, block, preshuffled = fields
        if fp8_activations:
            rows = rounded_to_fp8(rows)
        group_size, bits = resolved_format(fields, rows.shape[-1])
        if biases is not None:
            rows = rows.astype(mx.result_type(rows, scales, biases))
        size = None if block else group_size
        resolved = (w, scales, biases, size, bits, mode, None, global_scale, block, preshuffled)
        y = (multiply or _multiply)(rows, resolved, experts, sorts)
        return y if bias is None else y + bias[mx.maximum(experts, 0)][..., None, :]

    first = project(rows, up).astype(mx.float32)
    if gate is None:
        hidden = activate(first, 1.0, activation)
    else:
        hidden = activate(project(rows, gate).astype(mx.float32), first, activation)
    y = project(hidden.astype(x.dtype), down)
    y = (y[mx.argsort(order)] if sorts else y).reshape(*ids.shape, columns)
    y = mx.where(kept, y, 0)
    if weights is not None:
        y = (y * mx.where(kept, weights[..., None].astype(mx.float32), 0)).sum(-2)
    return [y.astype(dtype)]
