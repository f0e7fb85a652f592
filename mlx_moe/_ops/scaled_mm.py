"""The product of block-scaled FP8 matrices."""

import mlx.core as mx

from mlx_moe import _ext, _samples
from mlx_moe._blocks import Block, PreshuffledScales, checked_block, unwrapped
from mlx_moe._dispatch import Arguments, Op
from mlx_moe._engines import Stream
from mlx_moe._stock import scaled_mm as stock
from mlx_moe._weights import fp8_group


def _sample(
    a: mx.array,
    _a_scales: mx.array | None,
    a_block: Block | None,
    _b: mx.array,
    _b_scales: mx.array,
    b_block: Block,
    preshuffled: bool,
    indices: mx.array | None,
    dtype: mx.Dtype,
) -> Arguments:
    given = a.shape[1]
    group = fp8_group(b_block, given)
    rows, length = _samples.TOKENS * _samples.TOP_K, _samples.ragged_length((group, 8)) + given % 8
    b_block = 2, length if b_block[1] >= given else group
    batch = () if indices is None else (_samples.EXPERTS,)
    b, b_scales = _samples.fp8(1, (*batch, 77, length), b_block, preshuffled)
    if a_block is None:
        a, a_scales = _samples.normal(0, rows, length, dtype=a.dtype), None
    else:
        # The width's remainder by 8 picks the kernel that widens a.
        width = a_block[1] if a_block[1] < 8 else 32 + a_block[1] % 8
        a_block = 1, length if a_block[1] >= given else width
        a, a_scales = _samples.fp8(0, (rows, length), a_block)
    indices = None if indices is None else _samples.ids(rows)
    return a, a_scales, a_block, b, b_scales, b_block, preshuffled, indices, dtype


_product = Op(_ext.scaled_mm, stock.scaled_mm, _sample)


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
    return _product.run(stream, arguments)[0]
