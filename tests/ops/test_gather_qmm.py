"""The signature of mx.gather_qmm, and every format."""

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import check_matmul, eps, rms
from support.problems import (
    AFFINE4,
    DECODERS,
    DTYPES,
    MXFP8,
    NVFP4,
    SIGNATURES,
    evaluated,
    indices,
    normal,
)

import mlx_moe
from mlx_moe import reference


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(("x_shape", "batch", "left", "right"), SIGNATURES, ids=str)
def test_signature(engine, rng, x_shape, batch, left, right, transpose):
    made = problems.weights(rng, (*batch, 37, 64))
    x = normal(rng, *x_shape, 64 if transpose else 37)
    left, right = indices(rng, left, x_shape[:-1]), indices(rng, right, batch)
    got = check_matmul(engine, x, made, left, right, transpose)
    if x.ndim > 1:
        assert (
            got.shape
            == mx.gather_qmm(x, *problems.quantized(made)[0], left, right, transpose).shape
        )


@pytest.mark.parametrize("transpose", [True, False])
def test_matrices_and_left_indices_on_every_tile(engine, tile, rng, transpose):
    made = problems.weights(rng, (4, 83, 192))
    x = normal(rng, 6, 5, 192 if transpose else 83)
    left, right = evaluated(rng.integers(-1, 8, 60)), problems.skewed_ids(rng, 60, 4)
    with tile(transpose=transpose):
        check_matmul(engine, x, made, left, right, transpose)


@pytest.mark.parametrize("format", DECODERS, ids=str)
@pytest.mark.parametrize("rows", [1, 100])
def test_every_decoder_at_ragged_lengths(engine, rng, format, rows):
    if format.bits == 1 and engine.kind == "stock" and mx.cuda.is_available():
        pytest.skip("MLX has no 1-bit matmul on CUDA")
    for k in (48, 1040) if format == NVFP4 else (32, 96, 160):
        made = problems.weights(rng, (3, 40, k), format)
        ids = problems.skewed_ids(rng, rows, 3) if rows > 1 else mx.array([2])
        check_matmul(engine, normal(rng, rows, 1, k), made, None, ids)


@pytest.mark.parametrize("rows", [1, 100])
def test_every_e4m3_code_and_scale_byte(engine, rng, rows):
    """One code or scale per column, picked out by a unit vector, so that NaN stays in its own."""
    x, ids = evaluated(np.eye(1, 32)[None].repeat(rows, 0), mx.bfloat16), mx.zeros(rows, mx.int32)
    every_byte = evaluated(np.arange(256, dtype=np.uint8).reshape(1, 256, 1))
    made = problems.weights(rng, (1, 256, 32), MXFP8)
    made.weight = evaluated(mx.pad(every_byte, [(0, 0), (0, 0), (0, 31)]).view(mx.uint32))
    made.scales = mx.full((1, 256, 1), 127, mx.uint8)
    if engine.kind == "stock":
        pytest.skip("MLX reads the NaN code as 480")
    got = check_matmul(engine, x, made, None, ids)
    np.testing.assert_array_equal(got[0, 0], reference.formats.E4M3)

    made.weight = mx.full((1, 256, 8), 0x38, mx.uint32)
    made.scales = evaluated(mx.maximum(every_byte, 1))
    got = check_matmul(engine, x, made, None, ids)
    np.testing.assert_array_equal(got[0, 0, 1:], reference.formats.E8M0[1:])


@pytest.mark.parametrize(
    ("x_type", "scale_type"),
    [
        (mx.float16, mx.bfloat16),
        (mx.bfloat16, mx.float32),
        (mx.float32, mx.float16),
        (mx.int32, mx.bfloat16),
    ],
    ids=str,
)
def test_type_promotion(engine, rng, x_type, scale_type):
    made = problems.weights(rng, (3, 32, 64), AFFINE4, scale_type)
    x = evaluated(4 * rng.standard_normal((1, 1, 64)), x_type)
    check_matmul(engine, x, made, None, mx.array([2, 0]))


@pytest.mark.parametrize("rows", [2, 90])
@pytest.mark.parametrize("name", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_any_integer_type(engine, rng, name, rows):
    made = problems.weights(rng, (5, 32, 64))
    left, right = (evaluated(rng.integers(-1, 6, rows).astype(name)) for _ in range(2))
    check_matmul(engine, normal(rng, 4, 1, 64), made, left, right)


def test_a_false_claim_of_order_is_harmless(engine, rng):
    made, ids = problems.weights(rng, (4, 32, 64)), evaluated(rng.integers(0, 4, 200))
    check_matmul(engine, normal(rng, 200, 1, 64), made, None, ids, sorted_indices=True)


@pytest.mark.parametrize("rows", [1, 50])
def test_strided_and_sliced_operands(engine, rng, rows):
    made = problems.weights(rng, (8, 48, 128))
    made.weight, made.scales = made.weight[1::2, ::-2], made.scales[1::2, ::-2]
    made.biases = problems.misaligned(made.biases[1::2, ::-2])
    x, ids = normal(rng, rows, 2, 259)[:, 1:, 3::2], evaluated(rng.integers(0, 4, (rows, 2)))[:, 1]
    check_matmul(engine, x, made, None, ids)
    check_matmul(engine, problems.misaligned(x), made, None, mx.broadcast_to(ids[0], (rows,)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1, 1, 1), (64, 1, 1)], ids=["one token", "many"])
def test_error_is_at_most_twice_stocks(engine, rng, dtype, shape):
    if engine.kind == "stock":
        pytest.skip("this is the yardstick")
    if eps(dtype, engine) > mx.finfo(dtype).eps and engine.is_simulated:
        pytest.skip("stock takes TF32 on this engine, but runs on the CPU here")
    values = normal(rng, 4, 2048 // shape[0], 1024, dtype=dtype)
    x, ids = normal(rng, *shape, 1024, dtype=dtype), evaluated(rng.integers(0, 4, (shape[0], 2)))
    arguments = (x, *mx.quantize(values), None, ids)
    exact = reference.gather_qmm(*arguments)
    ours = reference.to_numpy(mlx_moe.gather_qmm(*arguments))
    # The path that mlx-lm takes, with its rows sorted if they are many.
    with mlx_moe.engine("stock"), mx.stream(engine.stream):
        stock = mlx_moe.gather_qmm(*arguments) if engine.on_gpu else mx.gather_qmm(*arguments)
    assert rms(ours - exact) <= 2 * rms(reference.to_numpy(stock) - exact)


@pytest.mark.parametrize("k", [32, 64, 96, 160])
@pytest.mark.parametrize("has_nax", [False, True])
def test_the_stock_path_avoids_mlx_nax_shader_where_it_overreads(rng, monkeypatch, k, has_nax):
    """MLX takes that shader only for rows that it is told are sorted."""
    hints, gather_qmm = [], mx.gather_qmm

    def recording(*arguments, sorted_indices, **options):
        hints.append(sorted_indices)
        return gather_qmm(*arguments, **options)

    monkeypatch.setattr(mx, "gather_qmm", recording)
    monkeypatch.setattr(mlx_moe._ext, "is_on_gpu", lambda _: True)
    monkeypatch.setattr(mlx_moe._ext, "is_nax_available", lambda: has_nax)
    layer = problems.layer(rng, 2, k, k, (problems.Format("affine", 4, 32),) * 3)
    x, ids, _ = problems.routed(rng, 40, 2, 2, k)
    arrays, options = problems.quantized(layer["up"])
    with mlx_moe.engine("stock"):
        mlx_moe.expert_mlp(x, ids, None, **layer)
        mlx_moe.gather_qmm(x[:, None, None], *arrays, None, ids, **options)
    assert hints == [k == 64 or not has_nax] * 4
