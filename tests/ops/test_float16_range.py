"""A result that fits float16 is right, even if a step on the way to it does not fit."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.problems import constant_weights

import mlx_moe
from mlx_moe.reference.arrays import wide

HALF = mx.float16


def values(array):
    assert array.dtype == HALF
    return np.unique(wide(array)).tolist()


def layer_of(gate, up, down):
    constants = {"gate": gate, "up": up, "down": down}
    return {name: constant_weights((2, 64, 64), value, HALF) for name, value in constants.items()}


def routed(tokens, weight):
    ids = mx.tile(mx.array([0, 1]), (tokens, 1))
    return mx.ones((tokens, 64), HALF), ids, mx.full((tokens, 2), weight, HALF)


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("tokens", [1, 2, 70])
def test_rows_of_down_overflow_before_they_are_weighted(engine, tokens):
    layer, (x, ids, weights) = layer_of(0.5, 0.5, 1.5), routed(tokens, 0.125)

    def call(x, weights):
        return mlx_moe.expert_mlp(x, ids, weights, **layer)

    cotangent = mx.full((tokens, 64), 2.0**-10, HALF)
    (y,), (for_x, for_weights) = mx.vjp(call, [x, weights], [cotangent])
    assert (values(y), values(for_x), values(for_weights)) == ([24576], [48], [6144])


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.long_if_simulated
def test_a_gate_overflows_before_it_is_multiplied(engine, tokens):
    layer, (x, ids, weights) = layer_of(2048, 2.0**-14, 2.0**-6), routed(tokens, 0.5)
    cotangent = mx.full((tokens, 64), 1, HALF)
    (y,), (for_x,) = mx.vjp(
        lambda x: mlx_moe.expert_mlp(x, ids, weights, **layer), [x], [cotangent]
    )
    assert (values(y), values(for_x)) == ([512], [1024])


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.long_if_simulated
def test_a_projection_overflows_before_its_bias(engine, tokens):
    layer, (x, ids, _) = layer_of(0.5, 0.5, 1.5), routed(tokens, 1)
    layer["down"] = replace(layer["down"], bias=mx.full((2, 64), -49152, HALF))
    assert values(mlx_moe.expert_mlp(x, ids, None, **layer)) == [49152]


@pytest.mark.parametrize("has_left", [False, True])
@pytest.mark.long_if_simulated
def test_the_experts_shares_of_a_gradient_overflow_and_cancel(engine, has_left):
    made = constant_weights((2, 64, 64), 1, HALF)
    made.biases = made.biases * mx.array([2048, -2047], HALF)[:, None, None]
    arrays, options = problems.quantized(made)
    indices = mx.zeros((1, 2), mx.int32) if has_left else None, mx.array([[0, 1]])
    gradient = mx.grad(lambda x: mlx_moe.gather_qmm(x, *arrays, *indices, **options).sum())
    assert values(gradient(mx.zeros((1, 1, 1, 64), HALF))) == [64]


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_sum_of_x_overflows_before_it_is_scaled(engine, tokens):
    arrays, options = problems.quantized(constant_weights((2, 8, 64), 2.0**-8, HALF))
    x, ids = mx.full((tokens, 1, 64), 32768, HALF), mx.arange(tokens) % 2
    assert values(mlx_moe.gather_qmm(x, *arrays, None, ids, **options)) == [8192]


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("mode", ["affine", "mxfp4", "nvfp4", "fp8"])
@pytest.mark.long_if_simulated
def test_a_dequantized_weight_overflows_before_it_is_multiplied(engine, tokens, mode):
    """Each weight is 6 * 2^15."""
    if engine.kind in ("nax", "cuda") and tokens > 1:
        pytest.skip("these matrix units' tiles round each weight to x's type, as the manual says")
    x, ids = mx.full((tokens, 64), 2.0**-10, HALF), mx.arange(tokens) % 2
    sixes = mx.full((2, 8, 8), 0x77777777 if mode != "affine" else 0x66666666, mx.uint32)
    if mode == "fp8":
        codes, scales = mx.full((2, 8, 64), 0x4C, mx.uint8), mx.full((2, 1, 2), 2.0**15)
        options = {"a_block": None, "b_block": (8, 32), "indices": ids, "dtype": HALF}
        assert values(mlx_moe.scaled_mm(x, None, codes, scales, **options)) == [12288]
        return
    arrays = {
        "affine": (mx.full((2, 8, 1), 2.0**15, HALF), mx.zeros((2, 8, 1), HALF)),
        "mxfp4": (mx.full((2, 8, 2), 127 + 15, mx.uint8), None),
        "nvfp4": (mx.full((2, 8, 4), 0x38, mx.uint8), None),
    }
    scale = mx.full(2, 2688 * 2.0**15) if mode == "nvfp4" else None
    y = mlx_moe.gather_qmm(
        x[:, None], sixes, *arrays[mode], None, ids, mode=mode, global_scale=scale
    )
    assert values(y) == [12288]


def test_weighted_rows_overflow_and_cancel(engine):
    routing = mlx_moe.sort_experts(mx.array([[0, 1]]), 2)
    rows, weights = mx.full((2, 8), 32768, HALF), mx.array([[8, -7]], HALF)
    cotangent = mx.array([[8, -8, 8, -8, 8, -8, 8, -7]], HALF)
    (y,), (for_weights,) = mx.vjp(
        lambda weights: mlx_moe.unpermute(rows, routing, weights), [weights], [cotangent]
    )
    assert (values(y), values(for_weights)) == ([32768], [32768])
