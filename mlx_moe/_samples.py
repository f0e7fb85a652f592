"""Random problems that leave the caller's random state alone."""

import mlx.core as mx

from mlx_moe._blocks import Block, block_counts
from mlx_moe._weights import Fields, resolved_format

EXPERTS = 3
TOKENS = 53
TOP_K = 2


def normal(seed: int, *shape: int, dtype: mx.Dtype) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed)).astype(dtype)


def ids(*shape: int, experts: int = EXPERTS) -> mx.array:
    """Ids out of range at both ends, and enough on one expert to fill a tile."""
    drawn = mx.random.randint(-1, 2 * experts + 2, shape, key=mx.random.key(1))
    return mx.where(drawn > experts, 1, drawn)


def fp8(
    seed: int, shape: tuple[int, ...], block: Block, preshuffled: bool = False
) -> tuple[mx.array, mx.array]:
    """Codes, and unrelated powers of two as scales, that give a row a norm near 1."""
    codes = mx.to_fp8(64 * normal(seed, *shape, dtype=mx.float32))
    shifts = mx.random.randint(0, 3, block_counts(shape, block), key=mx.random.key(seed + 100))
    scales = mx.left_shift(1, shifts) / (128 << shape[-1].bit_length() // 2)
    return codes, scales.swapaxes(-1, -2) if preshuffled else scales


def weights_like(
    fields: Fields, given_length: int | None, lines: int, length: int, seed: int
) -> Fields:
    """Weights of another size in the same format, scaled so that products stay near 1."""
    _, scales, biases, _, _, mode, bias, global_scale, block, preshuffled = fields
    group_size, bits = resolved_format(fields, given_length)
    if bias is not None:
        bias = normal(seed, EXPERTS, lines, dtype=bias.dtype)
    if block is not None:
        block = 2, group_size
        codes, scales = fp8(seed, (EXPERTS, lines, length), block, preshuffled)
        return codes, scales, None, None, None, mode, bias, None, block, preshuffled
    # On the CPU, MLX cannot quantize an odd number of nvfp4 groups, so make an even one.
    values = normal(seed, EXPERTS + EXPERTS % 2, lines, length, dtype=mx.float32) * length**-0.5
    quantized = mx.quantize(values, group_size, bits, mode=mode)
    codes, new_scales, *new_biases = (array[:EXPERTS] for array in quantized)
    if biases is not None:
        dtype = mx.result_type(scales, biases)
        new_scales, biases = new_scales.astype(dtype), new_biases[0].astype(dtype)
    if global_scale is not None:
        global_scale = 1000.0 * mx.arange(1, EXPERTS + 1)
    return codes, new_scales, biases, group_size, bits, mode, bias, global_scale, None, False


def ragged_length(*formats: tuple[int, int]) -> int:
    """An odd number of the largest group, which ends inside a step along K."""
    group_size = max(group for group, _ in formats)
    return 256 + group_size
