"""Floating point to FP8 and back."""

import math

import mlx.core as mx

from mlx_moe import _ext, _samples
from mlx_moe._blocks import Block, block_counts, checked_block, checked_size
from mlx_moe._dispatch import Arguments, Op
from mlx_moe._engines import Stream, on_stream
from mlx_moe._stock import casts as stock

_SAMPLE_ROWS = 141
_MOST_AXIS = 2**31 - 1


def _sample_cast(
    op: str,
    x: mx.array,
    block: Block,
    _table: mx.array | None,
    x_scales: mx.array | None,
    round_scales: bool,
    swiglu: bool,
) -> Arguments:
    # One kernel takes widths that are a multiple of 8, and another the rest.
    columns = 264 + x.shape[1] // (1 + swiglu) % 8
    values = _samples.normal(0, _samples.TOKENS, columns, dtype=mx.float32)
    values[1, 2], values[1, 20], values[2] = mx.inf, mx.nan, 1e-6
    if swiglu:
        # exp differs between devices, but no longer matters with a gate this large.
        gate = 32 + mx.abs(_samples.normal(1, *values.shape, dtype=mx.float32)) * 8
        values = mx.concatenate([gate, values], axis=1)
    if x_scales is None:
        values = values.astype(x.dtype)
    else:
        values, x_scales = stock.cast(op, values, (1, 128), None, None, False, False)
    table = mx.arange(_SAMPLE_ROWS) * 7 % (_samples.TOKENS + 2) - 1
    return op, values, block, table, x_scales, round_scales, swiglu


def _sample_cast_back(codes: mx.array, _: mx.array, block: Block, dtype: mx.Dtype) -> Arguments:
    return *_samples.fp8(0, (_SAMPLE_ROWS, 264 + codes.shape[1] % 8), block), block, dtype


_encode = Op(_ext.cast, stock.cast, _sample_cast)
_decode = Op(_ext.cast_back, stock.cast_back, _sample_cast_back)


def per_channel_cast(
    x: mx.array,
    *,
    block_rows: int = 128,
    pos_to_token: mx.array | None = None,
    x_scales: mx.array | None = None,
    round_scales: bool = False,
    swiglu: bool = False,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """e4m3 codes [P, H], and a scale for each `block_rows` rows of a column: [ceil(P / rows), H].

    The other arguments are those of `per_token_cast`.
    """
    op = "per_channel_cast"
    block = checked_size(op, "block_rows", block_rows), 1
    return _cast(op, x, block, pos_to_token, x_scales, round_scales, swiglu, stream)


def per_token_cast(
    x: mx.array,
    *,
    group_size: int = 128,
    pos_to_token: mx.array | None = None,
    x_scales: mx.array | None = None,
    round_scales: bool = False,
    swiglu: bool = False,
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """e4m3 codes [P, H], and a scale for each `group_size` columns of a row: [P, ceil(H / size)].

    Row p is `x[pos_to_token[p]]`, or zeros where that is outside x. With `x_scales`, x is itself
    codes with a scale for each 128 columns. `round_scales` rounds scales up to powers of two.
    With `swiglu`, x is [T, 2H], and `silu(x[:, :H]) * x[:, H:]` is cast.
    """
    op = "per_token_cast"
    block = 1, checked_size(op, "group_size", group_size)
    return _cast(op, x, block, pos_to_token, x_scales, round_scales, swiglu, stream)


def per_block_cast(
    x: mx.array, *, block: Block = (128, 128), round_scales: bool = False, stream: Stream = None
) -> tuple[mx.array, mx.array]:
    """e4m3 codes [..., N, K], and a scale for each block of the last two axes."""
    op = "per_block_cast"
    return _cast(op, x, checked_block(op, "block", block), None, None, round_scales, False, stream)


def cast_back(
    codes: mx.array,
    scales: mx.array,
    *,
    block: Block,
    dtype: mx.Dtype = mx.bfloat16,
    stream: Stream = None,
) -> mx.array:
    """Each of the `codes` [..., N, K] times its block's scale, rounded once to `dtype`."""
    block = checked_block("cast_back", "block", block)
    if not _is_stack(codes) or not isinstance(scales, mx.array):
        return _decode.run(stream, (codes, scales, block, dtype))[0]
    _check_shape("cast_back", "scales", scales, block_counts(codes.shape, block))
    with on_stream(stream):
        matrix, height = _as_matrix(codes, block[0])
        values = _decode.run(stream, (matrix, scales.flatten(0, -2), (height, block[1]), dtype))[0]
        return _as_stack(values, codes.shape, height)


def _cast(
    op: str,
    x: mx.array,
    block: Block,
    table: mx.array | None,
    x_scales: mx.array | None,
    round_scales: bool,
    swiglu: bool,
    stream: Stream,
) -> tuple[mx.array, mx.array]:
    if not _is_stack(x) or table is not None:
        codes, scales = _encode.run(stream, (op, x, block, table, x_scales, round_scales, swiglu))
        return codes, scales
    with on_stream(stream):
        if isinstance(x_scales, mx.array):
            _check_shape(op, "x_scales", x_scales, block_counts(x.shape, (1, 128)))
            x_scales = _as_matrix(x_scales, block[0])[0]
        matrix, height = _as_matrix(x, block[0])
        codes, scales = _cast(
            op, matrix, (height, block[1]), None, x_scales, round_scales, swiglu, stream
        )
        codes = _as_stack(codes, x.shape, height)
        return codes, scales.reshape(block_counts(codes.shape, block))


def _is_stack(array: mx.array) -> bool:
    return isinstance(array, mx.array) and array.ndim > 2


def _check_shape(op: str, name: str, array: mx.array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise ValueError(f"{op}: {name} has shape {array.shape}, but needs {shape}")


def _as_matrix(stack: mx.array, block_rows: int) -> tuple[mx.array, int]:
    """All rows, and a block's height. Rows of zeros keep a block from spanning two matrices."""
    height = max(1, min(block_rows, stack.shape[-2]))
    if missing := -stack.shape[-2] % height:
        stack = mx.pad(stack, [*[(0, 0)] * (stack.ndim - 2), (0, missing), (0, 0)])
    rows = math.prod(stack.shape[:-1])
    if rows > _MOST_AXIS:
        raise ValueError(
            f"the count of rows in a stack is {rows}, but needs to be from 0 to {_MOST_AXIS}"
        )
    return stack.reshape(rows, stack.shape[-1]), height


def _as_stack(matrix: mx.array, like: tuple[int, ...], height: int) -> mx.array:
    rows = like[-2]
    stack = matrix.reshape(*like[:-2], rows + -rows % height, matrix.shape[1])
    return mx.contiguous(stack[..., :rows, :]) if rows % height else stack
