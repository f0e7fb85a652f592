"""The matmul of block-scaled FP8 matrices."""

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._blocks import Block, PreshuffledScales, checked_block, unwrapped
from mlx_moe._dispatch import Op
from mlx_moe._engines import Stream
from mlx_moe._gradient import refusal, with_gradient
from mlx_moe._stock import scaled_mm as stock

_matmul = Op("scaled_mm", stock.scaled_mm)


def scaled_mm(
    a: mx.array,
    a_scales: mx.array | None,
    b: mx.array,
    b_scales: mx.array | PreshuffledScales,
    *,
    a_block: Block | None,
    b_block: Block,
    indices: mx.array | None = None,
    dtype: mx.Dtype = mx.bfloat16,
    stream: Stream = None,
) -> mx.array:
    """`a` [M, K] times the transpose of `b` [N, K]: e4m3 codes, with a scale for each block.

    With `a_scales` and `a_block` None, `a` is floating point. With `indices` [M], `b` is [E, N, K]
    and each row takes its own expert; one outside [0, E) gives a row of zeros.
    """
    if a_block is not None:
        a_block = checked_block("scaled_mm", "a_block", a_block)
    b_block = checked_block("scaled_mm", "b_block", b_block)
    scales, preshuffled = unwrapped(b_scales)
    arguments = a, a_scales, a_block, b, scales, b_block, preshuffled, indices, dtype
    y = _matmul.run(stream, arguments)[0]
    if not _ext.is_traced(y):
        return y
    inputs = {"a": a, "a_scales": a_scales, "b_scales": scales}
    return with_gradient("scaled_mm", [y], refusal, inputs, stream)[0]
