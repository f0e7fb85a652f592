"""Against MLX's own gradients of the same formula on dequantized weights."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import problems
from support.accuracy import assert_close, assert_within, eps, rms
from support.problems import AFFINE4, MXFP4, NVFP4, evaluated, normal

import mlx_moe
from mlx_moe import reference


def dense(made):
    """Differentiable in the scales and biases."""
    experts = range(made.weight.shape[0])
    if made.biases is None:
        return mx.array(np.stack([reference.dequantize(made, e) for e in experts]), mx.float32)
    ones, zeros = mx.ones(made.scales.shape), mx.zeros(made.scales.shape)
    codes = mx.dequantize(made.weight, ones, zeros, made.group_size, made.bits)
    grouped = (
        codes.reshape(*made.scales.shape, -1) * made.scales[..., None] + made.biases[..., None]
    )
    return grouped.reshape(codes.shape)


def picked(stack, ids):
    kept = (ids >= 0) & (ids < stack.shape[0])
    return stack[mx.where(kept, ids, 0)] * kept.reshape(*ids.shape, *[1] * (stack.ndim - 1))


def check_gradients(engine, rng, ours, plain, primals, dtype=mx.float32):
    cotangent = normal(rng, *ours(*primals).shape, dtype=dtype)
    got = mx.vjp(ours, primals, [cotangent])[1]
    with mx.stream(mx.cpu):
        wide = [primal.astype(mx.float32) for primal in primals]
        expected = mx.vjp(plain, wide, [cotangent.astype(mx.float32)])[1]
    for primal, gradient, right in zip(primals, got, expected, strict=True):
        assert gradient.dtype == primal.dtype
        right = reference.to_numpy(right)
        # The yardstick is float32 too, and on a GPU MLX's own matmuls may take TF32.
        step = max(eps(dtype, engine), 2.0**-10 if mx.default_device() == mx.gpu else 2.0**-19)
        assert_within(reference.to_numpy(gradient), right, 16 * step * (np.abs(right) + rms(right)))


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("has_left", [False, True])
@pytest.mark.parametrize("tokens", [2, 40])
def test_gather_qmm(engine, rng, transpose, has_left, tokens):
    made = problems.weights(rng, (4, 24, 128), AFFINE4, mx.float32)
    x = normal(rng, tokens, 1, 2, 128 if transpose else 24, dtype=mx.float32)
    right = problems.skewed_ids(rng, (tokens, 3), 4)
    left = problems.skewed_ids(rng, (tokens, 3), tokens) if has_left else None

    def ours(x, scales, biases):
        return mlx_moe.gather_qmm(x, made.weight, scales, biases, left, right, transpose)

    def plain(x, scales, biases):
        matrices = picked(dense(replace(made, scales=scales, biases=biases)), right)
        rows = picked(x[:, 0], left) if has_left else x
        return rows @ (matrices.swapaxes(-1, -2) if transpose else matrices)

    check_gradients(engine, rng, ours, plain, [x, made.scales, made.biases])


@pytest.mark.parametrize("bits", [1, 3])
def test_a_scales_gradient_sums_its_codes(engine, rng, bits):
    if bits == 1 and engine.kind == "stock" and mx.cuda.is_available():
        pytest.skip("MLX has no 1-bit matmul on CUDA")
    made = problems.weights(rng, (1, 8, 64), problems.Format("affine", bits, 32))
    x, ids = mx.ones((1, 1, 64), mx.bfloat16), mx.array([0])

    def total(scales):
        return mlx_moe.gather_qmm(
            x, made.weight, scales, made.biases, None, ids, True, 32, bits
        ).sum()

    unit = replace(made, scales=mx.ones((1, 8, 2)), biases=mx.zeros((1, 8, 2)))
    sums = reference.dequantize(unit, 0).reshape(1, 8, 2, 32).sum(-1)
    np.testing.assert_array_equal(reference.to_numpy(mx.grad(total)(made.scales)), sums)


@pytest.mark.parametrize("format", [MXFP4, NVFP4], ids=str)
def test_one_matrix_in_a_float_format(engine, rng, format):
    made = problems.weights(rng, (1, 48, 64), format)
    scale = None if made.global_scale is None else made.global_scale[0]

    def ours(x):
        return mlx_moe.gather_qmm(
            x, made.weight[0], made.scales[0], mode=made.mode, global_scale=scale
        )

    primals = [normal(rng, 2, 9, 64)]
    check_gradients(engine, rng, ours, lambda x: x @ dense(made)[0].T, primals, mx.bfloat16)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_expert_mlp(engine, rng, dtype):
    layer = problems.layer(rng, 4, 128, 64, dtype=dtype, bias=True)
    x, ids, weights = problems.routed(rng, 30, 3, 4, 128, dtype)
    names = [(name, field) for name in layer for field in ("scales", "biases", "bias")]

    def varied(arrays):
        made = {name: replace(projection) for name, projection in layer.items()}
        for (name, field), array in zip(names, arrays, strict=True):
            setattr(made[name], field, array)
        return made

    def ours(x, weights, *arrays):
        return mlx_moe.expert_mlp(x, ids, weights, **varied(arrays))

    def plain(x, weights, *arrays):
        def project(rows, made):
            return (picked(dense(made), ids) * rows[..., None, :]).sum(-1) + picked(made.bias, ids)

        made = varied(arrays)
        hidden = nn.silu(project(x[:, None], made["gate"])) * project(x[:, None], made["up"])
        return (project(hidden, made["down"]) * weights[..., None]).sum(-2)

    primals = [x, weights, *(getattr(layer[name], field) for name, field in names)]
    check_gradients(engine, rng, ours, plain, primals, dtype)


def test_packed_arrays_refuse_a_gradient(engine, rng):
    layer, (x, ids, _) = (
        problems.layer(rng, 4, 64, 64, (MXFP4,) * 3),
        problems.routed(rng, 2, 2, 4, 64),
    )
    up = layer["up"]

    def through_layer(scales):
        return mlx_moe.expert_mlp(x, ids, None, **layer | {"up": replace(up, scales=scales)}).sum()

    def through_matmul(w):
        return mlx_moe.gather_qmm(x, w, up.scales, mode="mxfp4").sum()

    for loss, array in ((through_layer, up.scales), (through_matmul, up.weight)):
        with pytest.raises(ValueError, match="no gradient"):
            mx.grad(loss)(array)


@pytest.mark.long_if_stock
def test_ids_that_come_from_a_differentiated_router(engine, rng):
    layer, x = problems.layer(rng, 4, 128, 64), normal(rng, 3, 128)

    def loss(x, ids=None):
        ids = mx.argpartition(x[:, :4], 2)[:, 2:] if ids is None else ids
        return mlx_moe.expert_mlp(x, ids, None, **layer).astype(mx.float32).sum()

    ids = evaluated(mx.argpartition(x[:, :4], 2)[:, 2:])
    expected = mx.grad(loss)(x, ids)
    assert mx.abs(expected).max() > 0
    assert mx.array_equal(mx.grad(loss)(x), expected)
    compiled = reference.to_numpy(mx.compile(mx.grad(loss))(x))
    assert_close(compiled, reference.to_numpy(expected), mx.bfloat16, engine)
