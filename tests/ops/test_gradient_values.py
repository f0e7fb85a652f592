"""Each floating input gets the float64 gradient, at real sizes and extreme values, or a refusal."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import assert_close, assert_within, eps, rms
from support.problems import NVFP4, constant_weights, evaluated, normal

import mlx_moe
from mlx_moe import Activation, reference
from mlx_moe._activation import KINDS
from mlx_moe._ops.gather_qmm import matmul
from mlx_moe._stock.by_expert import by_expert
from mlx_moe.reference.arrays import wide

TOKENS = 4096


def values(array):
    return np.unique(wide(array)).tolist()


def total(array):
    return array.astype(mx.float32).sum()


def slopes(function, point, step=1e-6):
    """The gradient of a float64 function, by central differences."""
    point, found = wide(point), np.zeros(point.shape)
    for index in np.ndindex(point.shape):
        move = np.zeros(point.shape)
        move[index] = step * max(abs(point[index]), 1)
        found[index] = (function(point + move) - function(point - move)) / (2 * move[index])
    return found


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
@pytest.mark.long_if_simulated
def test_a_bias_sums_over_all_of_its_tokens(engine, dtype):
    up, down = constant_weights((2, 32, 32), 0, dtype), constant_weights((2, 1, 32), 0, dtype)
    x, ids = mx.zeros((TOKENS, 32), dtype), mx.arange(TOKENS)[:, None] % 2

    def loss(bias):
        layer = {"gate": None, "up": up, "down": replace(down, bias=bias)}
        return total(mlx_moe.expert_mlp(x, ids, None, **layer))

    assert values(mx.grad(loss)(mx.zeros((2, 1), dtype))) == [TOKENS / 2]


def test_routes_scale_is_refused_a_gradient(engine):
    def loss(scale):
        return mlx_moe.route(mx.zeros((3, 4)), 2, scale=scale)[1].sum()

    assert loss(mx.array(2.0)).item() == 6
    for through in loss, lambda scale: loss(2 * scale):
        with pytest.raises(ValueError, match="route: scale needs to be a constant"):
            mx.grad(through)(mx.array(2.0))


def test_an_experts_scale_sums_over_all_of_its_tokens(engine):
    logits = mx.tile(mx.array([[1, 0], [0, 1]], mx.bfloat16), (TOKENS // 2, 1))
    gradient = mx.grad(lambda scale: mlx_moe.route(logits, 1, expert_scale=scale)[1].sum())
    assert values(gradient(mx.ones(2, mx.bfloat16))) == [TOKENS / 2]


@pytest.mark.long_if_simulated
def test_a_gathered_row_sums_over_all_of_its_uses(engine):
    arrays, options = problems.quantized(constant_weights((1, 1, 32), 1, mx.bfloat16))
    left, right = mx.arange(TOKENS) % 3 - 1, mx.zeros(TOKENS, mx.int32)
    gradient = mx.grad(lambda x: total(mlx_moe.gather_qmm(x, *arrays, left, right, **options)))
    assert values(gradient(mx.ones((2, 1, 32), mx.bfloat16))) == [1368]  # 1365, rounded once


def test_a_token_that_was_sorted_sums_over_all_of_its_slots():
    """Layers that run their projections one by one are differentiated through this."""
    experts = mx.arange(2 * 512).reshape(2, 512) % 7
    gradient = mx.grad(lambda x: total(by_expert(lambda slots: slots.rows, x, experts)))
    assert values(gradient(mx.ones((2, 1, 1, 8), mx.bfloat16))) == [512]


@pytest.mark.long_if_simulated
def test_a_dense_layers_bias(engine, rng):
    made = problems.weights(rng, (8, 64), dtype=mx.float32, bias=True)
    x, cotangent = normal(rng, 3, 5, 64, dtype=mx.float32), normal(rng, 3, 5, 8, dtype=mx.float32)
    (y,), (got,) = mx.vjp(
        lambda bias: matmul(x, replace(made, bias=bias), None, True, None), [made.bias], [cotangent]
    )
    expected = wide(x) @ reference.dequantize(made, 0).T + wide(made.bias)
    assert_close(wide(y), expected, mx.float32, engine)
    assert_within(wide(got), wide(cotangent).sum((0, 1)), 2.0**-18)


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("transpose", [True, False])
def test_global_scale(engine, rng, transpose):
    made = problems.weights(rng, (3, 24, 32), NVFP4)
    made.global_scale = evaluated(made.global_scale * mx.array([1, 0, -1]))
    x, ids = normal(rng, 9, 1, 2, 32 if transpose else 24), problems.skewed_ids(rng, (9, 2), 3)
    cotangent = normal(rng, 9, 2, 2, 24 if transpose else 32)

    def call(module, scale):
        arrays = made.weight, made.scales, None, None, ids, transpose
        return module.gather_qmm(x, *arrays, mode="nvfp4", global_scale=scale)

    (got,) = mx.vjp(lambda scale: call(mlx_moe, scale), [made.global_scale], [cotangent])[1]
    expected = slopes(lambda s: (call(reference, s) * wide(cotangent)).sum(), made.global_scale)
    assert_within(wide(got), expected, 16 * 2.0**-10 * rms(expected))


@pytest.mark.long_if_simulated
def test_global_scales_in_a_layer(engine, rng):
    layer = problems.layer(rng, 2, 32, 32, (NVFP4,) * 3)
    x, ids, weights = problems.routed(rng, 6, 2, 2, 32, mx.float32)

    def loss(module, x, scales):
        own = zip(layer.items(), scales, strict=True)
        scaled = {name: replace(w, global_scale=scale) for (name, w), scale in own}
        return (module.expert_mlp(x, ids, weights, **scaled) ** 2).sum()

    scales = mx.stack([w.global_scale for w in layer.values()])
    got = mx.grad(lambda scales: loss(mlx_moe, x, scales))(scales)
    expected = slopes(lambda scales: loss(reference, wide(x), scales), scales)
    assert_within(wide(got), expected, 16 * 2.0**-10 * rms(expected))


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("normalize", [True, False])
def test_logits_far_from_zero(engine, rng, score, normalize):
    logits = evaluated(rng.standard_normal((4, 6)) + np.array([[0], [-60], [-30], [9]]), mx.float32)
    cotangent, factors = normal(rng, 4, 3, dtype=mx.float32), normal(rng, 6, dtype=mx.float32)
    options = {"score": score, "normalize": normalize, "scale": 2.5, "rank": "logit"}
    ids = reference.route(logits, 3, **options)[0]

    def loss(logits):
        """Without the reference's rounding of scores to float32."""
        scores = {
            "softmax": np.exp(logits) / np.exp(logits).sum(-1, keepdims=True),
            "sigmoid": 1 / (1 + np.exp(-logits)),
            "sqrt_softplus": np.logaddexp(logits, 0) ** 0.5,
        }
        weights = np.take_along_axis(scores[score], ids, -1)
        weights = weights / weights.sum(-1, keepdims=True) if normalize else weights
        return (2.5 * weights * wide(factors)[ids] * wide(cotangent)).sum()

    def ours(logits):
        return mlx_moe.route(logits, 3, expert_scale=factors, **options)[1]

    expected = slopes(loss, logits)
    assert_within(wide(mx.vjp(ours, [logits], [cotangent])[1][0]), expected, 1e-5 * rms(expected))


def test_rounded_scores_pass_back_more_than_float16_holds(engine):
    def loss(logits):
        return 2.0**17 * mlx_moe.route(logits, 1, rank="rounded", normalize=False)[1].sum()

    assert mx.grad(loss)(mx.zeros((1, 2), mx.float16)).tolist() == [[2**15, -(2**15)]]


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.long_if_simulated
def test_gates_far_from_zero(engine, kind):
    """Each token's gate is its first input, and up is a constant."""
    gates = np.array([-1e20, -300, -3, 0.5, 3, 300, 1e15 if kind == "relu2" else 1e20])
    first = np.zeros((1, 32, 32))
    first[0, 0, 0] = 1
    picker = mlx_moe.ExpertWeights(*mx.quantize(mx.array(15 * first, mx.float32), 32, 4))
    up = replace(constant_weights((1, 32, 32), 0, mx.float32), bias=mx.full((1, 32), 2.0))
    x = evaluated(np.pad(gates[:, None] / 15, ((0, 0), (0, 31))), mx.float32)
    layer = {"gate": picker, "up": up, "down": picker, "activation": Activation(kind)}
    ids = mx.zeros((len(gates), 1), mx.int32)

    got = wide(mx.grad(lambda x: mlx_moe.expert_mlp(x, ids, None, **layer).sum())(x))[:, 0]
    step = 1e-6 * np.abs(gates)
    above, below = (reference.activate(gates + side * step, 2.0, kind) for side in (1, -1))
    expected = 15 * 15 * (above - below) / (2 * step)
    assert_within(got, expected, 64 * max(eps(mx.float32, engine), 2.0**-20) * (abs(expected) + 15))


@pytest.mark.parametrize("dtype", [mx.float64, mx.complex64], ids=str)
def test_permute_passes_back_any_floating_type(engine, dtype):
    if dtype == mx.float64 and mx.default_device() == mx.gpu:
        pytest.skip("MLX has float64 only on the CPU")
    routing = mlx_moe.sort_experts(mx.array([[0, 1], [1, -1]]), 2)
    x, cotangent = mx.ones((2, 1), dtype), mx.array([[1], [2], [4], [8]]).astype(dtype)
    assert mx.vjp(lambda x: mlx_moe.permute(x, routing), [x], [cotangent])[1][0].tolist() == [
        [3],
        [4],
    ]


def test_the_fp8_ops_refuse_by_name(engine, rng):
    x, (codes, scales) = normal(rng, 4, 128), problems.fp8(rng, (4, 128), (1, 128))
    block = 1, 128

    def matmul(a=codes, a_scales=scales, b_scales=scales):
        a_block = None if a_scales is None else block
        return mlx_moe.scaled_mm(a, a_scales, codes, b_scales, a_block=a_block, b_block=block)

    cases = [
        ("per_token_cast", "x", x, lambda x: mlx_moe.per_token_cast(x)[1]),
        ("per_block_cast", "x", x, lambda x: mlx_moe.per_block_cast(x[None])[1]),
        (
            "per_channel_cast",
            "x_scales",
            scales,
            lambda s: mlx_moe.per_channel_cast(codes, x_scales=s)[1],
        ),
        ("cast_back", "scales", scales, lambda s: mlx_moe.cast_back(codes, s, block=block)),
        ("scaled_mm", "a", x, lambda a: matmul(a, None)),
        ("scaled_mm", "a_scales", scales, lambda s: matmul(a_scales=s)),
        ("scaled_mm", "b_scales", scales, lambda s: matmul(b_scales=s)),
    ]
    for op, name, primal, function in cases:
        with pytest.raises(ValueError, match=f"^{op} has no gradient for {name}$"):
            mx.grad(lambda array, function=function: total(function(array)))(primal)


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_the_weights_gradients_keep_float32s_range(engine, rng, size):
    """One expert's cotangent is far from the other's, and from float16's range."""
    made, ids = problems.weights(rng, (2, 32, 64)), mx.array([0, 1, -1, 0, 1, 2])
    x, cotangent = problems.normal(rng, 6, 1, 64), problems.normal(rng, 6, 1, 32)

    def gradient(factors):
        def call(biases):
            return mlx_moe.gather_qmm(x, made.weight, made.scales, biases, None, ids)

        own = cotangent * factors[ids % 2][:, None, None]
        return mx.vjp(call, [made.biases], [own])[1][0] / factors[:, None, None]

    plain = gradient(mx.ones(2, mx.bfloat16))
    assert plain.any() and mx.array_equal(gradient(mx.array([size, 1], mx.bfloat16)), plain)
