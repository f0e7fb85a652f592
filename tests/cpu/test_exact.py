"""Weights that pick single elements must give x back bit for bit, whichever loop takes it."""

import mlx.core as mx
import numpy as np
import pytest
from support import targets
from support.problems import DECODERS, MXFP8, Format, evaluated

import mlx_moe

LENGTH = 384
# Each side of every change of loop.
ROWS = (1, 2, 3, 4, 5, 9, 50)
# The code and the scale of a weight of one.
ONES = {"affine": (1, 1.0), "mxfp4": (2, 127), "nvfp4": (2, 0x38), "mxfp8": (0x38, 127)}


@pytest.fixture(autouse=True, params=[name for name in targets.names() if name.startswith("cpu:")])
def instruction_set(request):
    with mlx_moe.engine(request.param), mx.stream(mx.cpu):
        yield


def multiply(x, codes, format, transpose=True):
    bits = codes[..., None].astype(np.uint8) >> np.arange(format.bits, dtype=np.uint8) & 1
    packed = np.packbits(bits.reshape(1, len(codes), -1), -1, "little").view(np.uint32)
    affine = format.mode == "affine"
    shape = (1, len(codes), codes.shape[1] // format.group)
    scales = mx.full(shape, ONES[format.mode][1], x.dtype if affine else mx.uint8)
    weights = (mx.array(packed), scales, mx.zeros_like(scales) if affine else None)
    y = mlx_moe.gather_qmm(
        x, *weights, None, None, transpose, format.group, format.bits, format.mode
    )
    return as_numpy(y).reshape(len(x), -1)


def identity(format):
    return np.eye(LENGTH, dtype=np.uint8) * ONES[format.mode][0]


def as_numpy(array):
    return np.array(array.astype(mx.float32))


def with_outliers(rng, rows, share, exponents):
    """Values from 1 to 2 with either sign, of which `share` are scaled by a power of two."""
    shape = (rows, LENGTH)
    powers = np.where(rng.random(shape) < share, rng.integers(*exponents, shape), 0)
    return np.ldexp(rng.uniform(1, 1.99, shape) * rng.choice([-1, 1], shape), powers)


@pytest.mark.parametrize("format", [*DECODERS, Format("affine", 4, 128)], ids=str)
@pytest.mark.parametrize(
    ("dtype", "exponents"),
    [(mx.bfloat16, (-24, 9)), (mx.bfloat16, (-110, 120)), (mx.float16, (-24, 12))],
    ids=["bfloat16", "bfloat16-extremes", "float16"],
)
def test_outliers_cost_their_neighbours_nothing(rng, format, dtype, exponents):
    """From shares that integers take in their stride to ones that are left to float32."""
    for share in (0.003, 0.04, 1):
        for rows in ROWS:
            x = evaluated(with_outliers(rng, rows, share, exponents), dtype)
            for transpose in (True, False):
                y = multiply(x, identity(format), format, transpose)
                np.testing.assert_array_equal(y, as_numpy(x))


@pytest.mark.parametrize("exponent", [-108, -101, -100, 100, 101, 120])
def test_whole_rows_that_are_tiny_or_huge(rng, exponent):
    format = Format("affine", 4, 64)
    for rows in ROWS:
        x = evaluated(np.ldexp(with_outliers(rng, rows, 1, (-2, 2)), exponent), mx.bfloat16)
        np.testing.assert_array_equal(multiply(x, identity(format), format), as_numpy(x))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow(bits):
    largest = 2**bits - 1
    for rows in ROWS:
        x = mx.full((rows, 128), -255 / 128, mx.bfloat16)
        y = multiply(x, np.full((8, 128), largest), Format("affine", bits, 128))
        assert (y == mx.array(-255.0 * largest).astype(mx.bfloat16).item()).all()


@pytest.mark.parametrize("format", DECODERS, ids=str)
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_stays_in_its_row(rng, format, value):
    for rows in ROWS:
        x = with_outliers(rng, rows, 0.01, (-24, 0))
        x[-1, rng.integers(LENGTH)] = value
        x = evaluated(x, mx.bfloat16)
        y = multiply(x, identity(format), format)
        np.testing.assert_array_equal(y[:-1], as_numpy(x)[:-1])
        assert not np.isfinite(y[-1]).any()


@pytest.mark.parametrize("rows", [1, 9])
def test_every_e4m3_code(rows):
    codes = np.zeros((256, 32), np.uint8)
    codes[np.arange(256), np.arange(256) % 32] = np.arange(256)
    y = multiply(mx.ones((rows, 32), mx.bfloat16), codes, MXFP8)
    expected = as_numpy(mx.from_fp8(mx.arange(256).astype(mx.uint8), mx.float32))
    expected[[0x7F, 0xFF]] = np.nan
    np.testing.assert_array_equal(y, np.broadcast_to(expected, y.shape))
