"""The weight formats."""

from typing import Any

import numpy as np

from mlx_moe._blocks import Block, PreshuffledScales
from mlx_moe._weights import MODES, ExpertWeights
from mlx_moe.reference.arrays import Array, floats, to_numpy, wide

E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)
E4M3 = np.array(
    [
        sign
        * (np.nan if code == 127 else (code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10))
        for sign in (1.0, -1.0)
        for code in range(128)
    ]
)


# What each code and each scale's byte stands for.
_TABLES = {"mxfp4": (E2M1, E8M0), "mxfp8": (E4M3, E8M0), "nvfp4": (E2M1, E4M3)}


def _unpack(words: Array, bits: int) -> Array:
    """Eight codes fill `bits` bytes of the little-endian stream."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    eights = np.zeros((*stream.shape[:-1], stream.shape[-1] // bits, 8), np.uint8)
    eights[..., :bits] = stream.reshape(*eights.shape[:-1], bits)
    shifted = eights.view("<u8") >> (np.arange(8, dtype=np.uint64) * np.uint64(bits))
    codes: Array = shifted.astype(np.uint8) & np.uint8(2**bits - 1)
    return codes.reshape(*stream.shape[:-1], eights.shape[-2] * 8)


def for_each_element(scales: Any, block: Block, shape: tuple[int, ...]) -> Array:
    """Each block's scale at all of its places in the last two axes of `shape`."""
    rows, columns = np.arange(shape[-2]) // block[0], np.arange(shape[-1]) // block[1]
    spread: Array = floats(scales, "scales")[..., rows[:, None], columns]
    return spread


def dequantize(weights: ExpertWeights, expert: int, length: int | None = None) -> Array:
    """One expert's matrix in float64. `expert` is a flat position in the batch axes.

    `length`, the codes in a row of weights, settles a group size and bit width that are None.
    """

    def own(array: Any) -> Any:
        return array[tuple(int(i) for i in np.unravel_index(expert, array.shape[:-2]))]

    if weights.scales is None:
        return wide(floats(own(weights.weight), "weight, which has no scales,"))
    if weights.block is not None:
        bare = E4M3[to_numpy(own(weights.weight))]
        if isinstance(weights.scales, PreshuffledScales):
            by_block = to_numpy(own(weights.scales.by_group)).T
        else:
            by_block = to_numpy(own(weights.scales))
        scaled: Array = bare * for_each_element(by_block, weights.block, bare.shape)
        return scaled
    words = to_numpy(own(weights.weight))
    bits = words.shape[-1] * 32 // length if length else weights.bits or MODES[weights.mode].bits
    codes, groups = _unpack(words, bits), weights.scales.shape[-1]
    group_size = codes.shape[1] // max(groups, 1)
    codes = codes.reshape(len(codes), groups, group_size)
    scales = to_numpy(own(weights.scales))[..., None]
    if weights.mode == "affine":
        values = codes * wide(scales) + wide(own(weights.biases))[..., None]
    else:
        code_values, scale_values = _TABLES[weights.mode]
        values = code_values[codes] * scale_values[scales]
    if weights.global_scale is not None:
        values = values * wide(weights.global_scale).flat[expert] / 2688
    matrix: Array = values.reshape(len(values), values.shape[1] * group_size)
    return matrix
