import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.poison import poisoned
from support.problems import DTYPES, amid, evaluated

import mlx_moe
from mlx_moe import reference
from mlx_moe.reference import to_numpy
from mlx_moe.reference.formats import E4M3

FINITE = E4M3[:127].astype(np.float32)
TIES = (FINITE[:-1] + FINITE[1:]) / 2
# Every code, every tie, and the floats on either side of each, in both signs.
HARD = np.concatenate([np.nextafter(v, to) for v in (FINITE, TIES) for to in (v * 0, v, v + 1)])
HARD = np.concatenate([HARD, -HARD])


def varied(rng, *shape, dtype=mx.bfloat16):
    """Rows and columns of different sizes, so that no two blocks have the same scale."""
    sizes = 2 ** rng.uniform(-4, 4, (*shape[:-1], 1)) * 2 ** rng.uniform(-4, 4, shape[-1])
    return evaluated((rng.standard_normal(shape) * sizes).astype(np.float32), dtype)


def assert_same_bytes(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(got.view(f"u{got.itemsize}"), expected.view(f"u{got.itemsize}"))


def check(engine, name, x, **options):
    got = poisoned(lambda: getattr(mlx_moe, name)(x, **options), engine)
    for array, expected in zip(got, getattr(reference, name)(x, **options), strict=True):
        assert_same_bytes(array, expected)
    return got


def check_back(engine, codes, scales, **options):
    got = poisoned(lambda: mlx_moe.cast_back(codes, scales, **options), engine)
    expected = reference.cast_back(codes, scales, **options)
    assert_same_bytes(*(np.where(np.isnan(a), a.dtype.type("nan"), a) for a in (got, expected)))
    return got


def test_reference_agrees_with_ml_dtypes(rng):
    codes = np.arange(256, dtype=np.uint8)[None]
    values = reference.cast_back(
        codes, np.ones((1, 1), np.float32), block=(1, 256), dtype="float32"
    )
    np.testing.assert_array_equal(values, codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    np.testing.assert_array_equal(reference.to_e4m3(values), np.where(codes == 255, 127, codes))

    anything = rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    values = np.concatenate([HARD, anything[~np.isnan(anything)], np.float32([np.inf, -np.inf])])
    theirs = np.clip(values, -448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(reference.to_e4m3(values), theirs.view(np.uint8))


def test_known_values(engine):
    x = evaluated([[1.0, 0.0], [-2.0, 0.0], [3.0, 0.0]])
    codes, scales = check(engine, "per_channel_cast", x)
    assert codes.T.tolist() == [[0x71, 0xF9, 0x7E], [0, 0, 0]]
    assert scales.tolist() == [[np.float32(3) / np.float32(448), np.float32(2.2321429e-7)]]
    codes, scales = check(engine, "per_channel_cast", x, round_scales=True)
    assert (codes[:, 0].tolist(), scales[0, 0]) == ([0x70, 0xF8, 0x7C], 2.0**-7)


@pytest.mark.parametrize("width", [7, 8])
def test_every_code_and_tie(engine, width):
    """With 448 in each row, the multiplier is 1."""
    values = np.clip(HARD, -448, 448)
    x = np.full((len(values), width), 448, np.float32)
    x[np.arange(len(values)), np.arange(len(values)) % width] = values
    assert (check(engine, "per_token_cast", evaluated(x))[1] == 1).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_cast_in_each_type(engine, rng, dtype):
    x = varied(rng, 133, 264, dtype=dtype)
    for name in ("per_token_cast", "per_channel_cast", "per_block_cast"):
        for round_scales in (False, True):
            check(engine, name, x, round_scales=round_scales)


@pytest.mark.parametrize("width", [264, 131])
def test_any_block(engine, rng, width):
    x = varied(rng, 70, width)
    tiled = [(1, 8), (1, 32), (8, 1), (32, 1), (8, 128), (64, 16)]
    others = [(1, 1), (3, 5), (2, 8), (1, 24), (48, 1), (5, 200), (1, width), (70, 1), (999, 1)]
    for block in (*tiled, *others):
        codes, scales = check(engine, "per_block_cast", x, block=block)
        check_back(engine, evaluated(codes), evaluated(scales), block=block)


def test_large_blocks(engine, rng):
    x = varied(rng, 41, 4504)
    for block in ((1, 4504), (1, 2400), (30, 2400), (41, 4504), (2**40, 2**40), (128, 1), (2, 72)):
        codes, scales = check(engine, "per_block_cast", x, block=block)
        check_back(engine, evaluated(codes), evaluated(scales), block=block)


@pytest.mark.parametrize("rows", [1, *range(16, 145, 16), 17, 129])
def test_rows_past_the_end_are_not_token_zero(engine, rng, rows):
    x = varied(rng, 40, 136)
    x[0] = 30000
    mx.eval(x)
    table = evaluated(rng.integers(1, 40, rows, np.int32))
    scales = check(engine, "per_channel_cast", x, pos_to_token=table)[1]
    assert scales.max() < 30000 / 448 / 2


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_padding_rows_are_zero_and_unused_rows_stay_out(engine, rng, dtype):
    bad = [-1, 9, np.iinfo(dtype).max, np.iinfo(dtype).min, *[2**32 + 1] * (dtype == np.int64)]
    table = evaluated(np.array([1, *bad, 3, 3, 7], dtype))
    for width in (136, 13):
        x = amid(mx.where(mx.arange(9)[:, None] % 2, varied(rng, 9, width), 1e30), 1e30)
        for name in ("per_channel_cast", "per_token_cast"):
            codes, scales = check(engine, name, x, pos_to_token=table)
            assert not codes[1:-3].any() and scales.max() < 1e3


@pytest.mark.parametrize("width", [264, 131])
def test_fp8_input(engine, rng, width):
    codes, scales = problems.fp8(rng, (50, width), (1, 128))
    codes[3, 5], scales[4, 0] = 0xFF, mx.inf
    table = evaluated(rng.integers(-1, 51, 140))
    mx.eval(codes, scales)
    check(engine, "per_channel_cast", codes, x_scales=scales, pos_to_token=table)
    check(engine, "per_token_cast", codes, x_scales=scales, group_size=32, round_scales=True)


@pytest.mark.parametrize("width", [16, 13])
def test_zeros_subnormals_infinities_and_nan(engine, rng, width):
    x = np.zeros((9, width), np.float32)
    x[1, :4] = -0.0, 1e-40, -1e-40, 2e-38
    x[2, :4] = np.inf, -np.inf, np.nan, -np.nan
    x[3, :4] = np.inf, 1.5, np.nan, -3
    x[4, :3] = np.finfo(np.float32).max, -1e38, 1
    # Scales just under, at and just over a power of two.
    x[5:8, 4] = np.nextafter(np.float32(448 * 1024), np.float32([0, 448 * 1024, np.inf]))
    x[8] = rng.standard_normal(width) * 1e-5
    for round_scales in (False, True):
        codes, scales = check(engine, "per_token_cast", evaluated(x), round_scales=round_scales)
        assert codes[2, :4].tolist() == [0x7E, 0xFE, 0x7F, 0x7F] and np.isfinite(scales).all()
        check(engine, "per_channel_cast", evaluated(x), round_scales=round_scales)
    assert scales[5:8, 0].tolist() == [1024, 1024, 2048]


@pytest.mark.parametrize(
    ("name", "width", "is_fp8"),
    [
        ("per_token_cast", 136, False),
        ("per_channel_cast", 136, False),
        ("per_token_cast", 67, True),
    ],
)
def test_swiglu(engine, rng, name, width, is_fp8):
    """Devices round exp differently, so a value very near a tie may go either way."""
    x, x_scales = problems.fp8(rng, (60, 2 * width), (1, 128))
    if not is_fp8:
        x, x_scales = problems.normal(rng, 60, 2 * width), None
    options = {
        "pos_to_token": evaluated(rng.integers(-1, 60, 150)),
        "x_scales": x_scales,
        "swiglu": True,
    }
    codes, scales = poisoned(lambda: getattr(mlx_moe, name)(x, **options), engine)
    right_codes, right_scales = getattr(reference, name)(x, **options)
    np.testing.assert_allclose(scales, right_scales, rtol=2.0**-20)
    steps = np.abs(codes.astype(int) - right_codes)
    assert steps.max() <= 1 and steps.mean() < 1e-3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_cast_back_every_code(engine, dtype):
    codes = evaluated(np.tile(np.arange(256, dtype=np.uint8), (6, 1)))
    scales = evaluated([[1.0], [-0.3], [2.2321429e-7], [1e3], [0.0], [1.01]])
    values = check_back(engine, codes, scales, block=(1, 256), dtype=dtype)
    np.testing.assert_array_equal(values[0], E4M3)


def test_stacks_of_matrices(engine, rng):
    x = varied(rng, 2, 3, 20, 136)
    for block in ((8, 128), (128, 128), (1, 32)):
        codes, scales = check(engine, "per_block_cast", x, block=block)
        check_back(engine, evaluated(codes), evaluated(scales), block=block)
    codes, scales = problems.fp8(rng, (2, 20, 136), (1, 128))
    check(engine, "per_channel_cast", codes, x_scales=scales, block_rows=16)


def test_any_strides_and_alignment(engine, rng):
    codes, scales = problems.fp8(rng, (9, 136), (2, 8))
    for moved in (problems.misaligned, problems.transposed_in_memory):
        check(engine, "per_token_cast", moved(varied(rng, 9, 136)))
        check_back(engine, moved(codes), moved(scales), block=(2, 8))


@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (0, 3, 128)], ids=str)
def test_empty(engine, shape):
    x = evaluated(mx.zeros(shape, mx.bfloat16))
    check(engine, "per_channel_cast", x)
    codes, scales = check(engine, "per_token_cast", x)
    check_back(engine, evaluated(codes), evaluated(scales), block=(1, 128))
    if len(shape) == 2:
        check(engine, "per_channel_cast", x, pos_to_token=evaluated([0, -1, 9]))


@pytest.mark.long_if_stock
def test_under_compile(engine, rng):
    def round_trip(x):
        return mlx_moe.cast_back(*mlx_moe.per_token_cast(x), block=(1, 128))

    compiled = mx.compile(round_trip, shapeless=engine.kind != "stock")
    for rows in (3, 70):
        x = varied(rng, rows, 136)
        assert_same_bytes(to_numpy(compiled(x)), to_numpy(round_trip(x)))


X, CODES = mx.zeros((130, 200)), mx.zeros((130, 200), mx.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mlx_moe.per_token_cast(X[0]), r"x has shape \(200,\), but needs two axes"),
        (lambda: mlx_moe.per_token_cast([1.0]), "x is a list"),
        (lambda: mlx_moe.per_token_cast(X.astype(mx.int32)), "x has type int32"),
        (lambda: mlx_moe.per_token_cast(X, group_size=0), "group_size is 0"),
        (lambda: mlx_moe.per_channel_cast(X, block_rows=1.5), "block_rows is 1.5"),
        (lambda: mlx_moe.per_block_cast(X, block=128), "block is 128"),
        (lambda: mlx_moe.per_token_cast(CODES), r"need x_scales of shape \(130, 2\)"),
        (lambda: mlx_moe.per_token_cast(X, x_scales=X[:, :2]), "has type float32, but needs e4m3"),
        (lambda: mlx_moe.per_token_cast(CODES, x_scales=X[:, :1]), r"x_scales .* \(130, 2\)"),
        (lambda: mlx_moe.per_token_cast(X[:, 1:], swiglu=True), "needs an even width"),
        (lambda: mlx_moe.per_token_cast(X, pos_to_token=X[0]), "pos_to_token has type float32"),
        (lambda: mlx_moe.per_token_cast(X, pos_to_token=CODES), "pos_to_token has shape"),
        (lambda: mlx_moe.cast_back(X, X, block=(1, 1)), r"codes has type float32.*\(130, 200\)"),
        (lambda: mlx_moe.cast_back(CODES, X[:1], block=(128, 1)), r"scales .* \(2, 200\)"),
        (lambda: mlx_moe.cast_back(CODES, CODES, block=(1, 1)), "type uint8.* need float32"),
        (lambda: mlx_moe.cast_back(CODES[None], X, block=(1, 1)), r"needs \(1, 130, 200\)"),
        (lambda: mlx_moe.cast_back(CODES, X, block=(1, 1), dtype=mx.int8), "dtype has type int8"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.long
def test_past_31_bits(engine):
    if engine.is_simulated or engine.kind == "stock":
        pytest.skip("billions of elements take too long here, or overflow in MLX's own operations")
    engine.needs_memory(7)
    rows, width = 2**18 + 1, 8192
    x = evaluated(mx.broadcast_to(mx.arange(1, 252)[:, None], (251, width)), mx.bfloat16)
    table = evaluated(mx.arange(rows) % 251)
    ends = [0, rows - 2, rows - 1]

    def check_ends(cast, block, source, **options):
        codes, scales = cast(source, round_scales=True, **options)
        values = mlx_moe.cast_back(codes, scales, block=block)
        mx.eval(values)
        for row in ends:
            got = to_numpy(values[row])
            assert np.abs(got / (row % 251 + 1) - 1).max() <= 2**-4
        return codes, scales

    check_ends(mlx_moe.per_channel_cast, (128, 1), x, pos_to_token=table)
    check_ends(mlx_moe.per_token_cast, (1, width), x, pos_to_token=table, group_size=width)
    codes, scales = check_ends(mlx_moe.per_token_cast, (1, 128), x, pos_to_token=table)
    gathered = mlx_moe.per_token_cast(codes, x_scales=scales, pos_to_token=mx.array(ends))
    values = mlx_moe.cast_back(*gathered, block=(1, 128), dtype=mx.float32)
    np.testing.assert_allclose(values[:, -1], np.array(ends) % 251 + 1, rtol=2**-4)
