"""The matmuls, and the expert layer."""

import math
from collections.abc import Callable
from dataclasses import replace

import mlx.core as mx

from mlx_moe import _ext, _graph
from mlx_moe._blocks import unwrapped
from mlx_moe._stock.activations import activate
from mlx_moe._stock.by_expert import Slots, by_expert
from mlx_moe._stock.casts import cast_back, rounded_to_fp8
from mlx_moe._stock.ids import batch_ids, checked
from mlx_moe._weights import (
    GLOBAL_SCALE_UNIT,
    ExpertWeights,
    named_arrays,
    packing,
    resolved,
    row_length,
    with_arrays,
)

# Gives [..., M, N], with the bias, in a type of float32's range. An id of -1 may give anything.
Matmul = Callable[[Slots, ExpertWeights], mx.array]

# The step along K of MLX's NAX kernel for sorted rows.
_NAX_BK = 64


def widened(array: mx.array) -> mx.array:
    """In a type of float32's range, so that nothing overflows on the way to a result that fits."""
    return array.astype(mx.float32) if array.dtype == mx.float16 else array


def promoted(x: mx.array, weights: ExpertWeights) -> mx.array:
    """As in MLX, only unquantized and affine weights have a say in the result's type."""
    if weights.scales is None:
        return x.astype(mx.result_type(x, weights.weight))
    if weights.biases is None:
        return x
    return x.astype(mx.result_type(x, weights.scales, weights.biases))


def dequantized_fp8(weights: ExpertWeights, dtype: mx.Dtype) -> mx.array:
    assert weights.block is not None
    scales, preshuffled = unwrapped(weights.scales)
    scales = scales.swapaxes(-1, -2) if preshuffled else scales
    block = int(weights.block[0]), int(weights.block[1])
    return cast_back(weights.weight, scales, block, dtype)[0]


def _dense_matmul(slots: Slots, weights: ExpertWeights, transpose: bool) -> mx.array:
    """For unquantized weights, and FP8, which MLX lacks. If few are used, only those convert."""
    x, experts, is_fp8 = slots.rows, slots.experts, weights.scales is not None
    if not _graph.is_on_gpu():
        # There, gather_mm takes only float32.
        x = x.astype(mx.float32)
    elif is_fp8:
        x = widened(x)
    is_converted = weights.weight.dtype != x.dtype
    if is_converted and weights.weight.ndim == 3 and experts.size < len(weights.weight):
        used = {name: array[experts.flatten()] for name, array in named_arrays(weights).items()}
        weights = with_arrays(weights, used)
        experts = mx.arange(experts.size).reshape(experts.shape)
    w = dequantized_fp8(weights, x.dtype) if is_fp8 else weights.weight.astype(x.dtype)
    # On CUDA, it assumes that experts lie back to back, and takes at most 1024 of them sorted.
    w = _ext.aligned(w, _graph.stream()) if mx.cuda.is_available() else w
    is_sorted = slots.is_sorted and math.prod(w.shape[:-2]) <= 1024
    w = w.swapaxes(-1, -2) if transpose else w
    # On CUDA, gather_mm faults on rows that are not whole 16-byte vectors.
    k, n = w.shape[-2:]
    if k % 8 or n % 8:
        w = mx.pad(w, [*[(0, 0)] * (w.ndim - 2), (0, -k % 8), (0, -n % 8)])
        x = mx.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -k % 8)])
    x = _ext.aligned(x, _graph.stream())
    y = mx.gather_mm(x, w, None, experts, sorted_indices=is_sorted, stream=_graph.stream())
    return y[..., :n]


def _quantized_matmul(slots: Slots, weights: ExpertWeights, transpose: bool) -> mx.array:
    stream, x, global_scale = _graph.stream(), slots.rows, weights.global_scale
    w, scales, biases = weights.weight, weights.scales, weights.biases
    options = None, slots.experts, transpose, *packing(weights), weights.mode
    if not _graph.is_on_gpu():
        if x.size > 2**31:
            raise ValueError("on the CPU, the stock path needs x to have at most 2^31 elements")
        # On the CPU, MLX sums in x's type and has no global scale.
        y = mx.gather_qmm(x.astype(mx.float32), w, scales, biases, *options, stream=stream)
        if global_scale is None:
            return y
        return y * (global_scale.flatten()[slots.experts] / GLOBAL_SCALE_UNIT)[..., None, None]
    if packing(weights).bits == 1 and mx.cuda.is_available():
        raise ValueError(
            "the stock path needs more than 1 bit on CUDA, where MLX has no such matmul"
        )
    # MLX's CUDA kernels load whole vectors from wherever a slice starts.
    x, w, scales = (_ext.aligned(array, stream) for array in (widened(x), w, scales))
    biases = None if biases is None else _ext.aligned(biases, stream)
    # Its NAX kernel for sorted rows reads past the scales if K ends inside a step.
    is_safe = x.shape[-1] % _NAX_BK == 0 or not transpose or not _ext.is_nax_available()
    is_sorted = slots.is_sorted and is_safe
    return mx.gather_qmm(
        x, w, scales, biases, *options, global_scale, sorted_indices=is_sorted, stream=stream
    )


def _matmul(slots: Slots, weights: ExpertWeights, transpose: bool = True) -> mx.array:
    slots = slots._replace(experts=mx.maximum(slots.experts, 0))
    is_dense = weights.scales is None or weights.mode == "fp8"
    y = (_dense_matmul if is_dense else _quantized_matmul)(slots, weights, transpose)
    if weights.bias is None:
        return y
    return y.astype(mx.float32) + weights.bias.reshape(-1, 1, y.shape[-1])[slots.experts]


def gather_qmm(
    x: mx.array,
    weights: ExpertWeights,
    lhs_indices: mx.array | None,
    rhs_indices: mx.array | None,
    transpose: bool,
) -> list[mx.array]:
    if x.ndim == 1:
        return [gather_qmm(x[None], weights, None, None, transpose)[0][0]]
    x, w = promoted(x, weights), weights.weight
    left, right = mx.broadcast_arrays(batch_ids(lhs_indices, x), batch_ids(rhs_indices, w))
    if 0 in (right.size, x.size, w.size):
        n = w.shape[-2] if transpose else row_length(weights)
        return [mx.zeros((*right.shape, x.shape[-2], n), x.dtype)]
    if lhs_indices is not None:
        x = x.reshape(-1, *x.shape[-2:])[mx.maximum(left, 0)]
    y = by_expert(lambda slots: _matmul(slots, weights, transpose).astype(x.dtype), x, right)
    return [mx.where(((left >= 0) & (right >= 0))[..., None, None], y, 0)]


def expert_mlp(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    gate: ExpertWeights | None,
    up: ExpertWeights,
    down: ExpertWeights,
    activation: tuple[int, float, float],
    expert_map: mx.array | None,
    dtype: mx.Dtype | None,
    fp8_activations: bool = False,
    *,
    matmul: Matmul | None = None,
) -> list[mx.array]:
    """With `matmul`, which then needs no sort, this is also what the gradient is taken of."""
    dtype = dtype or x.dtype
    if 0 in (ids.size, down.weight.size):
        tokens = ids.shape if weights is None else ids.shape[:-1]
        return [mx.zeros((*tokens, down.weight.shape[1]), dtype)]

    def project(slots: Slots, rows: mx.array, projection: ExpertWeights) -> mx.array:
        rows = rounded_to_fp8(rows) if fp8_activations else rows
        slots, product = slots._replace(rows=widened(promoted(rows, projection))), matmul or _matmul
        y = product(slots, resolved(replace(projection, lora=None), rows.shape[-1]))
        if projection.lora is None:
            return y
        for stack in projection.lora[:2]:
            rows = product(slots._replace(rows=rows.astype(mx.float32)), ExpertWeights(stack))
        return y + float(projection.lora.scale) * rows

    def layer(slots: Slots) -> mx.array:
        first = project(slots, slots.rows, up).astype(mx.float32)
        if gate is None:
            hidden = activate(first, 1.0, activation)
        else:
            hidden = activate(
                project(slots, slots.rows, gate).astype(mx.float32), first, activation
            )
        return project(slots, hidden.astype(x.dtype), down)

    rows, experts = x[..., None, None, :], checked(ids, len(up.weight), expert_map)
    y = layer(Slots(rows, experts)) if matmul else by_expert(layer, rows, experts)
    kept = (experts >= 0)[..., None]
    y = mx.where(kept, y.squeeze(-2), 0)
    if weights is not None:
        y = (y * mx.where(kept, weights[..., None].astype(mx.float32), 0)).sum(-2)
    return [y.astype(dtype)]
