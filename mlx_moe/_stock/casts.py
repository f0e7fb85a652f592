"""The FP8 casts."""

import mlx.core as mx

from mlx_moe._blocks import Block, block_counts
from mlx_moe._stock.permute import permute


def _in_blocks(matrix: mx.array, block: Block) -> mx.array:
    """[..., blocks down, rows, blocks across, columns], padded with zeros."""
    *batch, rows, columns = matrix.shape
    height, width = min(block[0], rows), min(block[1], columns)
    if rows % height or columns % width:
        matrix = mx.pad(
            matrix, [*[(0, 0)] * len(batch), (0, -rows % height), (0, -columns % width)]
        )
    down, across = block_counts(matrix.shape, (height, width))[-2:]
    return matrix.reshape(*batch, down, height, across, width)


def _from_blocks(blocks: mx.array, shape: tuple[int, ...]) -> mx.array:
    return blocks.flatten(-2).flatten(-3, -2)[..., : shape[-2], : shape[-1]]


def cast(
    _op: str,
    x: mx.array,
    block: Block,
    pos_to_token: mx.array | None,
    x_scales: mx.array | None,
    round_scales: bool,
    swiglu: bool,
) -> list[mx.array]:
    if pos_to_token is not None:
        x = permute(x, pos_to_token, x.shape[:1])[0]
        if x_scales is not None:
            x_scales = permute(x_scales, pos_to_token, x_scales.shape[:1])[0]
    if x_scales is None:
        values = x.astype(mx.float32)
    else:
        values = cast_back(x, x_scales, (1, 128), mx.float32)[0]
    if swiglu:
        half = values.shape[1] // 2
        values = values[:, :half] / (1 + mx.exp(-values[:, :half])) * values[:, half:]
    if not values.size:
        return [mx.zeros(values.shape, mx.uint8), mx.zeros(block_counts(values.shape, block))]

    blocks = _in_blocks(values, block)
    sizes = mx.abs(blocks)
    largest = mx.maximum(mx.where(sizes < mx.inf, sizes, 0).max((1, 3), keepdims=True), 1e-4)
    scales, multipliers = largest / 448, 448 / largest
    if round_scales:
        scales = ((scales.view(mx.uint32) + 0x007FFFFF) & 0x7F800000).view(mx.float32)
        multipliers = 1 / scales
    codes = mx.where(mx.isnan(blocks), 0x7F, mx.to_fp8(blocks * multipliers))
    return [_from_blocks(codes, values.shape), scales.squeeze((1, 3))]


def e4m3_values(codes: mx.array) -> mx.array:
    """In float32. MLX alone would read the two NaN codes as numbers."""
    return mx.where((codes & 0x7F) == 0x7F, mx.nan, mx.from_fp8(codes, mx.float32))


def cast_back(codes: mx.array, scales: mx.array, block: Block, dtype: mx.Dtype) -> list[mx.array]:
    """Also takes stacks of matrices."""
    if not codes.size:
        return [mx.zeros(codes.shape, dtype)]
    values = e4m3_values(_in_blocks(codes, block))
    return [_from_blocks((values * scales[..., None, :, None]).astype(dtype), codes.shape)]


def block_sums(matrix: mx.array, block: Block) -> mx.array:
    return _in_blocks(matrix, block).sum((-3, -1))


def rounded_to_fp8(rows: mx.array) -> mx.array:
    """The values that `per_token_cast` leaves. A gradient passes straight through."""
    given = mx.stop_gradient(rows)
    codes, scales = cast("", given.reshape(-1, rows.shape[-1]), (1, 128), None, None, False, False)
    rounded = cast_back(codes, scales, (1, 128), rows.dtype)[0].reshape(rows.shape)
    return rounded + mx.where(mx.isfinite(given), rows - given, 0)
