"""The sizes and ids at which other libraries' matmuls went wrong."""

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import check_matmul
from support.problems import AFFINE4, MXFP4, NVFP4, Format, amid, evaluated, normal


def seam(engine, rng, rows, experts):
    made = problems.weights(rng, (experts, 64, 64), AFFINE4, mx.float16)
    ids = evaluated(np.sort(rng.integers(0, experts, rows, np.int32)))
    check_matmul(
        engine, normal(rng, rows, 1, 64, dtype=mx.float16), made, None, ids, sorted_indices=True
    )


@pytest.mark.parametrize("experts", [1, 512])
def test_rows_past_the_32k_seam(engine, rng, experts):
    """With one expert the rows that remain for it pass 2^15, and with many the row numbers do."""
    seam(engine, rng, 32769, experts)


@pytest.mark.long
@pytest.mark.parametrize(
    ("rows", "experts"),
    [(32767, 16), (32768, 64), (32769, 1), (32769, 256), (32832, 512), (65536, 1), (65537, 16)],
)
def test_row_seams_on_every_tile(engine, tile, rng, rows, experts):
    with tile(mx.float16, counts_first=True):
        seam(engine, rng, rows, experts)


@pytest.mark.parametrize("columns", [32769, pytest.param(65537, marks=pytest.mark.long)])
def test_columns_past_the_seam(engine, tile, rng, columns):
    made = problems.weights(rng, (1, columns, 64), AFFINE4, mx.float16)
    with tile(mx.float16):
        check_matmul(engine, normal(rng, 2, 1, 64, dtype=mx.float16), made, None, mx.array([0, 0]))


def test_ragged_columns(engine, tile, rng):
    x, ids = normal(rng, 21, 1, 64), problems.skewed_ids(rng, 21, 3)
    with tile():
        for columns in (1, 65, 80, 95, 97, 127):
            check_matmul(engine, x, problems.weights(rng, (3, columns, 64)), None, ids)


@pytest.mark.parametrize(
    ("format", "k"), [(Format("affine", 4, 32), 96), (MXFP4, 160), (NVFP4, 48)], ids=str
)
@pytest.mark.long_if_simulated
def test_nan_beside_the_data_stays_out(engine, tile, rng, format, k):
    """A last step along K that ran past its row would meet NaN in x, the scales or the biases."""
    made = problems.weights(rng, (3, 33, k), format)
    nan = mx.nan if format.mode == "affine" else 0xFF
    made.scales = amid(mx.where(mx.arange(3)[:, None, None] == 1, nan, made.scales), nan)
    made.biases = None if made.biases is None else amid(made.biases, nan)
    is_used = mx.arange(41) % 2 == 0
    x = amid(mx.where(is_used[:, None, None], normal(rng, 41, 1, k), mx.nan), mx.nan)
    ids = evaluated(mx.where(is_used, mx.array(2 * rng.integers(0, 2, 41)), -1))
    with tile():
        assert np.isfinite(check_matmul(engine, x, made, None, ids)).all()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_ids_out_of_range_give_zeros(engine, tile, rng, dtype):
    bad = [-1, 5, 6, 2**31 - 1, -(2**31), *([2**32, 2**32 + 1, -(2**32)] * (dtype == np.int64))]
    ids = evaluated(np.array([3, *bad, 4], dtype))
    with tile():
        y = check_matmul(
            engine, normal(rng, ids.size, 1, 64), problems.weights(rng, (5, 40, 64)), None, ids
        )
    assert not y[1:-1].any() and y[0].any() and y[-1].any()


@pytest.mark.parametrize("experts", [1, 60, 72, 288, 1025])
def test_any_count_of_experts(engine, rng, experts):
    ids = evaluated(rng.integers(0, experts, 600))
    check_matmul(
        engine, normal(rng, 600, 1, 64), problems.weights(rng, (experts, 8, 64)), None, ids
    )


@pytest.mark.parametrize("k", [512, 608])
def test_mxfp4_scales_of_every_size(engine, tile, rng, k):
    """Hopper's loop has a shortcut for steps whose scales are all under 2."""
    made = problems.weights(rng, (1, 200, k), MXFP4)
    exponents = rng.integers(120, 128, (1, 200, k // 32))
    exponents[0, :60] -= np.arange(0, 120, 2)[:, None] * 5 // 6
    exponents[0, 130:, 9] = np.arange(128, 198)
    made.scales = evaluated(exponents.astype(np.uint8))
    with tile():
        check_matmul(engine, normal(rng, 3, 1, k), made, None, mx.zeros(3, mx.int32))


@pytest.mark.parametrize("bits", [4, pytest.param(3, marks=pytest.mark.long)])
@pytest.mark.long_if_simulated
def test_affine_scales_of_every_size(engine, tile, rng, bits):
    """Hopper's loop has a shortcut for steps whose scales all lie between 2^-63 and 2."""
    made = problems.weights(rng, (1, 200, 1088), Format("affine", bits, 64))
    factors = np.ones(made.scales.shape)
    factors[0, :50] = 2.0 ** -np.arange(0, 100, 2)[:, None]
    factors[0, 130:, 5] = 2.0 ** np.arange(70)
    factors[0, 70, 3] = 0
    made.scales, made.biases = (
        evaluated(array * mx.array(factors), mx.bfloat16) for array in (made.scales, made.biases)
    )
    with tile():
        check_matmul(engine, normal(rng, 3, 1, 1088), made, None, mx.zeros(3, mx.int32))


@pytest.mark.parametrize("format", [Format("affine", 3, 32), NVFP4], ids=str)
@pytest.mark.long_if_simulated
def test_nan_beside_untransposed_weights_stays_out(engine, tile, rng, format):
    made = problems.weights(rng, (3, 75, 288), format)
    nan = mx.nan if format.mode == "affine" else 0xFF
    made.scales = amid(mx.where(mx.arange(3)[:, None, None] == 1, nan, made.scales), nan)
    x, ids = normal(rng, 300, 1, 75), evaluated(2 * (np.arange(300) % 9 == 0).astype(np.int32))
    with tile(transpose=False):
        assert np.isfinite(check_matmul(engine, x, made, None, ids, transpose=False)).all()
