"""Floating point to FP8 and back."""

import math

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._blocks import Block, block_counts, checked_block, checked_size
from mlx_moe._dispatch import Op
from mlx_moe._engines import Stream
from mlx_moe._gradient import refusal, with_gradient
from mlx_moe._graph import composed
from mlx_moe._stock import casts as stock

_MOST_AXIS = 2**31 - 1

_encode = Op("cast", stock.cast)
_decode = Op("cast_back", stock.cast_back)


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
    op = "cast_back"
    block = checked_block(op, "block", block)

    def of_stack(codes: mx.array, scales: mx.array) -> list[mx.array]:
        _check_shape(op, "scales", scales, block_counts(codes.shape, block))
        matrix, height = _as_matrix(codes, block[0])
        values = _decode.run(stream, (matrix, scales.flatten(0, -2), (height, block[1]), dtype))[0]
        return [_as_stack(values, codes.shape, height)]

    if _is_stack(codes) and isinstance(scales, mx.array):
        outputs = composed(op, _engines.resolve(stream)[1], of_stack, codes, scales)
    else:
        outputs = _decode.run(stream, (codes, scales, block, dtype))
    if _ext.is_traced(outputs[0]):
        outputs = with_gradient(op, outputs, refusal, {"scales": scales}, stream)
    return outputs[0]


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
    def of_stack(x: mx.array, x_scales: mx.array | None) -> list[mx.array]:
        if isinstance(x_scales, mx.array):
            _check_shape(op, "x_scales", x_scales, block_counts(x.shape, (1, 128)))
            x_scales = _as_matrix(x_scales, block[0])[0]
        matrix, height = _as_matrix(x, block[0])
        arguments = op, matrix, (height, block[1]), None, x_scales, round_scales, swiglu
        codes, scales = _encode.run(stream, arguments)
        codes = _as_stack(codes, x.shape, height)
        return [codes, scales.reshape(block_counts(codes.shape, block))]

    if _is_stack(x) and table is None:
        codes, scales = composed(op, _engines.resolve(stream)[1], of_stack, x, x_scales)
    else:
        codes, scales = _encode.run(stream, (op, x, block, table, x_scales, round_scales, swiglu))
    if _ext.is_traced(codes):
        inputs = {"x": x, "x_scales": x_scales}
        codes, scales = with_gradient(op, [codes, scales], refusal, inputs, stream)
    return codes, scales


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
