"""The FP8 casts, in float32 and in the order that fixes their every bit."""

from typing import Any

import numpy as np

from mlx_moe._blocks import Block
from mlx_moe.reference.arrays import Array, checked_ids, floats, to_numpy
from mlx_moe.reference.formats import E4M3, for_each_element

_MIDPOINTS = (E4M3[:126] + E4M3[1:127]) / 2


def to_e4m3(values: Array) -> Array:
    """The nearest codes, ties to even. Overflow saturates, and NaN gives 0x7F."""
    below, above = (np.searchsorted(_MIDPOINTS, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(below % 2 == 0, below, above) | np.signbit(values) << 7
    return np.where(np.isnan(values), 0x7F, codes).astype(np.uint8)


def _scaled(codes: Any, scales: Any, block: Block) -> Array:
    values = E4M3.astype(np.float32)[to_numpy(codes)]
    with np.errstate(all="ignore"):
        result: Array = values * for_each_element(scales, block, values.shape)
    return result


def _cast(
    x: Any, block: Block, pos_to_token: Any, x_scales: Any, round_scales: bool, swiglu: bool
) -> tuple[Array, Array]:
    values = (
        floats(x, "x").astype(np.float32) if x_scales is None else _scaled(x, x_scales, (1, 128))
    )
    if pos_to_token is not None:
        zeros = np.zeros((1, values.shape[1]), np.float32)
        values = np.concatenate([values, zeros])[checked_ids(pos_to_token, len(values))]
    with np.errstate(all="ignore"):
        if swiglu:
            gate, up = np.split(values, 2, axis=-1)
            values = gate / (1 + np.exp(-gate)) * up
        largest = np.where(np.isfinite(values), np.abs(values), 0)
        for axis, size in zip((-2, -1), block, strict=True):
            largest = np.maximum.reduceat(largest, np.arange(0, values.shape[axis], size), axis)
        largest = np.maximum(largest, np.float32(1e-4))
        scales, multipliers = largest / np.float32(448), np.float32(448) / largest
        if round_scales:
            fraction, exponent = np.frexp(scales)
            scales = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
            multipliers = 1 / scales
        return to_e4m3(values * for_each_element(multipliers, block, values.shape)), scales


def per_channel_cast(
    x: Any,
    *,
    block_rows: int = 128,
    pos_to_token: Any = None,
    x_scales: Any = None,
    round_scales: bool = False,
    swiglu: bool = False,
) -> tuple[Array, Array]:
    return _cast(x, (block_rows, 1), pos_to_token, x_scales, round_scales, swiglu)


def per_token_cast(
    x: Any,
    *,
    group_size: int = 128,
    pos_to_token: Any = None,
    x_scales: Any = None,
    round_scales: bool = False,
    swiglu: bool = False,
) -> tuple[Array, Array]:
    return _cast(x, (1, group_size), pos_to_token, x_scales, round_scales, swiglu)


def per_block_cast(
    x: Any, *, block: Block = (128, 128), round_scales: bool = False
) -> tuple[Array, Array]:
    return _cast(x, block, None, None, round_scales, False)


def cast_back(codes: Any, scales: Any, *, block: Block, dtype: Any = "bfloat16") -> Array:
    """bfloat16 values come in float32."""
    values, name = _scaled(codes, scales, block), str(dtype).rpartition(".")[2]
    if name != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(name)
    bits = values.view(np.uint32)
    nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
    return np.where(np.isnan(values), values, nearest)
