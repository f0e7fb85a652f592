"""The drop-in for `mx.gather_qmm`."""

import math
from dataclasses import replace

import mlx.core as mx

from mlx_moe import _ext, _graph
from mlx_moe._dispatch import Op
from mlx_moe._engines import Stream
from mlx_moe._gradient import Named, Pullback, composing, with_gradient, zeros
from mlx_moe._stock import matmuls as stock
from mlx_moe._stock.ids import batch_ids
from mlx_moe._stock.sums import outer_sums, sums_by_id, unbroadcast
from mlx_moe._stock.weight_gradients import weight_gradients
from mlx_moe._weights import ExpertWeights, blank_weights, named_arrays, with_arrays

_matmul = Op("gather_qmm", stock.gather_qmm)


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
    if scales is None:
        raise ValueError("gather_qmm: scales is None, but only gather_mm takes unquantized weights")
    weights = blank_weights()
    weights.weight, weights.scales, weights.biases = w, scales, biases
    weights.group_size, weights.bits, weights.mode = group_size, bits, mode
    weights.bias = weights.block = weights.lora = None
    weights.global_scale = global_scale
    y = _matmul.run(stream, (x, weights, lhs_indices, rhs_indices, transpose))[0]
    if not _ext.is_traced(y):
        return y
    return _differentiable(y, x, weights, lhs_indices, rhs_indices, transpose, stream)


def matmul(
    x: mx.array,
    weights: ExpertWeights,
    experts: mx.array | None,
    transpose: bool,
    stream: Stream,
    sources: mx.array | None = None,
) -> mx.array:
    """`gather_qmm` for weights in any format, with their bias."""
    y = _matmul.run(stream, (x, weights, sources, experts, transpose))[0]
    if not _ext.is_traced(y):
        return y
    return _differentiable(y, x, weights, sources, experts, transpose, stream)


def _differentiable(
    y: mx.array,
    x: mx.array,
    weights: ExpertWeights,
    left: mx.array | None,
    right: mx.array | None,
    transpose: bool,
    stream: Stream,
) -> mx.array:
    def gradients(pullback: Pullback) -> Named:
        return matmul_gradients(pullback, with_arrays(weights, pullback.inputs), transpose)

    inputs = {"x": x, "lhs_indices": left, "rhs_indices": right, **named_arrays(weights)}
    return with_gradient("gather_qmm", [y], composing("gather_qmm", gradients), inputs, stream)[0]


def matmul_gradients(pullback: Pullback, weights: ExpertWeights, transpose: bool) -> Named:
    """For a `composed` function. Of the inputs it reads x, the indices and what is wanted."""
    inputs, _, (cotangent,), wanted = pullback
    x, lhs_indices = inputs["x"], inputs.get("lhs_indices")
    if 0 in (cotangent.size, x.size, weights.weight.size):
        return zeros(pullback)
    if x.ndim == 1:
        x, cotangent = x[None], cotangent[None]
    left, right = mx.broadcast_arrays(
        batch_ids(lhs_indices, x), batch_ids(inputs.get("rhs_indices"), weights.weight)
    )
    right = mx.where(left < 0, -1, right)
    experts, stream = math.prod(weights.weight.shape[:-2]), _graph.stream()
    unbiased = replace(weights, bias=None)

    found = {}
    if "x" in wanted:
        is_shared = lhs_indices is not None or right.size != math.prod(x.shape[:-2])
        given = stock.widened(cotangent) if is_shared else cotangent
        rows = matmul(given, unbiased, right, not transpose, stream)
        if lhs_indices is not None:
            rows = sums_by_id(rows, left, math.prod(x.shape[:-2]))
        elif is_shared:
            rows = unbroadcast(rows, x.shape)
        found["x"] = rows
    if "bias" in wanted:
        rows = cotangent if cotangent.shape[-2] == 1 else cotangent.astype(mx.float32).sum(-2)
        found["bias"] = sums_by_id(rows, right, experts)

    sources = x.reshape(-1, *x.shape[-2:])[mx.maximum(left, 0)]
    if "global_scale" in wanted:
        # The result is linear in the scale, which may itself be zero.
        unit = replace(unbiased, global_scale=mx.ones_like(inputs["global_scale"]))
        y = matmul(sources.astype(mx.float32), unit, right, transpose, stream)
        found["global_scale"] = sums_by_id((y * cotangent).sum((-2, -1)), right, experts)
    if {"weight", "scales", "biases"} & set(wanted):
        operands = (cotangent, sources) if transpose else (sources, cotangent)
        found |= weight_gradients(outer_sums(*operands, right, experts), weights)
    return found
