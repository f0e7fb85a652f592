"""MLX's own shaders must behave in the simulator as they are known to on Apple GPUs."""

import mlx.core as mx
import numpy as np
import pytest
from metalsim import Options, ShaderFault, stock
from metalsim.wheels import mlx_for_macos

EPSILON = {mx.float16: 2.0**-10, mx.bfloat16: 2.0**-7, mx.float32: 2.0**-23}
TF32_EPSILON = 2.0**-10


def make_problem(experts, rows, n, k, dtype, group_size=64):
    rng = np.random.default_rng(rows)
    x = mx.array(rng.standard_normal((rows, k))).astype(dtype)
    values = mx.array(rng.standard_normal((experts, n, k))).astype(dtype)
    weights = mx.quantize(values, group_size, 4)
    ids = np.sort(rng.integers(0, experts, rows)).astype(np.uint32)
    return stock.Problem(x, *weights, ids, group_size=group_size, bits=4)


def to_numpy(array):
    return np.array(array.astype(mx.float32), np.float64)


def assert_matches_numpy(y, problem, epsilon):
    codes = np.array(problem.w)[..., None] >> np.arange(0, 32, 4, dtype=np.uint32) & 15
    scales, biases = (to_numpy(a).repeat(64, -1) for a in (problem.scales, problem.biases))
    w = codes.reshape(scales.shape) * scales + biases
    x, y = to_numpy(problem.x), to_numpy(y)
    # Each term errs by an operand's rounding, and by that of up to K float32 additions.
    error = 2 * epsilon + np.sqrt(x.shape[1]) * 2.0**-23
    for expert, matrix in enumerate(w):
        rows = problem.ids == expert
        bound = error * (np.abs(x[rows]) @ np.abs(matrix).T)
        assert (np.abs(y[rows] - x[rows] @ matrix.T) <= bound).all()


@pytest.mark.parametrize("kind", ["nax", "simdgroup"])
@pytest.mark.parametrize(
    ("dtype", "n"),
    [
        (mx.float16, 128),
        pytest.param(mx.bfloat16, 80, marks=pytest.mark.long),
        pytest.param(mx.float32, 97, marks=pytest.mark.long),
    ],
)
def test_sorted_gather_qmm_matches_numpy(kind, dtype, n):
    problem = make_problem(5, 150, n, 192, dtype)
    y, record = stock.sorted_matmul(problem, kind, Options())
    assert_matches_numpy(y, problem, max(EPSILON[dtype], TF32_EPSILON * (kind == "nax")))
    assert record.bytes_stored == y.nbytes
    products_per_instruction = {"nax": 16 * 32 * 16, "simdgroup": 8 * 8 * 8}[kind]
    assert record.matrix_instructions * products_per_instruction >= 150 * n * 192


@pytest.mark.long
@pytest.mark.parametrize("k", [512, 704])
def test_gather_qmv_matches_numpy(k):
    problem = make_problem(4, 6, 24, k, mx.float16)
    y, record = stock.matmul_per_row(problem, Options())
    assert_matches_numpy(y, problem, EPSILON[mx.float16])
    assert record.bytes_loaded >= 6 * problem.w[0].nbytes


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "version", "rows"),
    [
        ("nax", None, 32769),
        ("simdgroup", None, 32769),
        ("nax", "0.32.0", 32768),
        ("nax", "0.32.0", 32832),
        ("simdgroup", "0.32.0", 32769),
    ],
)
def test_rows_that_are_right_on_hardware_are_right(kind, version, rows):
    problem = make_problem(16, rows, 64, 64, mx.float16)
    package = mlx_for_macos(version) if version else stock.INSTALLED
    y, _ = stock.sorted_matmul(problem, kind, Options(), package)
    assert_matches_numpy(y, problem, EPSILON[mx.float16])


@pytest.mark.long
def test_nax_shader_of_mlx_0_32_0_leaves_rows_unwritten_at_32769():
    problem = make_problem(16, 32769, 64, 64, mx.float16)
    with pytest.raises(
        ShaderFault, match="unwritten output: no thread wrote byte 0 of buffer 5 `y`"
    ):
        stock.sorted_matmul(problem, "nax", Options(), mlx_for_macos("0.32.0"))


@pytest.mark.long
@pytest.mark.parametrize("k", [32, 96, 160])
def test_mlx_nax_shader_reads_past_its_scales_if_k_ends_inside_a_step(k):
    """So the stock path avoids it there, until this fails."""
    with pytest.raises(ShaderFault, match=r"out of bounds.*`(scales|biases)`"):
        stock.sorted_matmul(make_problem(2, 64, 64, k, mx.float16, 32), "nax", Options())
