"""Samples for the FP8 casts."""

from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlx_moe._blocks import Block, block_counts
from mlx_moe._self_check.sample import Draws, Sample, array
from mlx_moe.reference.casts import to_e4m3

_ROWS = 141
# A block for each way in which threads share one. Only those of the call's kernel are run.
_BLOCKS = ((1, 128), (1, 8), (128, 1), (128, 128), (8, 16), (3, 5), (3, 24), (300, 256))


def cast(call: Sample, _: bool) -> Iterator[Sample]:
    _op, x, block, _table, x_scales, _rounds, swiglu = call.arguments
    dtype = x.dtype if x_scales is None else None
    return encodings(dtype, x.shape[1] // (1 + swiglu), block, swiglu)


def encodings(dtype: mx.Dtype | None, width: int, block: Block, swiglu: bool) -> Iterator[Sample]:
    """Without a type, x is itself codes."""
    draws = Draws()
    # One kernel takes widths that are a multiple of 8, and another the rest.
    values = draws.random.standard_normal((_ROWS, 264 + width % 8))
    values[1, 2], values[1, 20], values[2] = np.inf, np.nan, 1e-6
    if swiglu:
        # exp differs between devices, but no longer matters with a gate this far from zero.
        signs = np.where(draws.random.randint(0, 4, values.shape) == 0, -1, 1)
        signs[:, ::2] = 1
        values = np.hstack([draws.random.uniform(32, 40, values.shape) * signs, values])
    if dtype is None:
        scales = draws.random.randint(1, 3, block_counts(values.shape, (1, 128)))
        x, x_scales = mx.array(to_e4m3(values)), array(scales, mx.float32)
    else:
        x, x_scales = array(values, dtype), None
    table = array(np.arange(_ROWS) * 7 % (_ROWS + 2) - 1)
    yield Sample("cast", ("cast", x, block, table, x_scales, True, swiglu))
    for own in dict.fromkeys((block, *_BLOCKS)):
        yield Sample("cast", ("cast", x, own, None, x_scales, False, swiglu))


def cast_back(call: Sample, _: bool) -> Iterator[Sample]:
    codes, _scales, block, dtype = call.arguments
    return decodings(dtype, codes.shape[1], block)


def decodings(dtype: mx.Dtype, width: int, block: Block) -> Iterator[Sample]:
    draws = Draws()
    for own in dict.fromkeys((block, (1, 128), (128, 1), (3, 5))):
        codes, scales = draws.fp8((_ROWS, 264 + width % 8), own, 1)
        yield Sample("cast_back", (codes, mx.array(scales), own, dtype))
