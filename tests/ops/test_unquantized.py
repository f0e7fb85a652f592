"""Weights with no scales, in `gather_mm` and `expert_mlp`."""

from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import problems
from support.accuracy import C, assert_close, assert_within, check_layer, eps, rms
from support.poison import poisoned
from support.problems import (
    AFFINE4,
    DTYPES,
    MXFP4,
    SIGNATURES,
    UNQUANTIZED,
    evaluated,
    indices,
    normal,
)

import mlx_moe
from mlx_moe import ExpertWeights, reference
from mlx_moe.reference.arrays import wide


def check(engine, a, b, left=None, right=None):
    dtype = mx.result_type(a, b)
    assert mlx_moe.gather_mm(a, b, left, right).dtype == dtype
    got = poisoned(lambda: mlx_moe.gather_mm(a, b, left, right), engine)
    magnitudes = reference.gather_mm(a, b, left, right, absolute=True)
    assert_within(
        got, reference.gather_mm(a, b, left, right), C * eps(dtype, engine, True) * magnitudes
    )
    return got


def stack(rng, *shape, dtype=mx.bfloat16, swapped=True):
    """[..., K, N], and if `swapped` a view of [..., N, K], as a model has it."""
    if not swapped:
        return normal(rng, *shape, dtype=dtype)
    return evaluated(normal(rng, *shape[:-2], shape[-1], shape[-2], dtype=dtype).swapaxes(-1, -2))


@pytest.mark.parametrize("swapped", [True, False])
@pytest.mark.long_if_simulated
def test_signatures(engine, rng, swapped):
    for a_shape, batch, left, right in SIGNATURES:
        a, b = normal(rng, *a_shape, 48), stack(rng, *batch, 48, 37, swapped=swapped)
        left, right = indices(rng, left, a_shape[:-1]), indices(rng, right, batch)
        got = check(engine, a, b, left, right)
        assert got.shape == mx.gather_mm(a, b, left, right).shape


@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((16,), (3, 16, 5)), ((3, 2, 16), (16,)), ((16,), (16,))]
)
@pytest.mark.long_if_simulated
def test_vectors(engine, rng, a_shape, b_shape):
    a, b = normal(rng, *a_shape), normal(rng, *b_shape)
    for right in (None, evaluated([0, 0, 0])):
        assert check(engine, a, b, None, right).shape == mx.gather_mm(a, b, None, right).shape


@pytest.mark.parametrize("swapped", [True, False])
@pytest.mark.long_if_simulated
def test_every_tile_at_ragged_sizes(engine, tile, rng, swapped):
    if not tile.exists(transpose=swapped):
        pytest.skip("this engine has fewer tiles for this layout")
    for k, n in ((144, 80), (67, 35)):
        ids = problems.skewed_ids(rng, (41, 2), 3)
        with tile(transpose=swapped):
            got = check(
                engine, normal(rng, 41, 1, 1, k), stack(rng, 3, k, n, swapped=swapped), None, ids
            )
        assert not got[np.isin(ids, (-1, 3))].any()


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    [(mx.float16, mx.float16), (mx.float32, mx.float32), (mx.bfloat16, mx.float16)],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.long_if_simulated
def test_types(engine, rng, a_type, b_type, tokens):
    a, b = normal(rng, tokens, 1, 32, dtype=a_type), stack(rng, 3, 32, 24, dtype=b_type)
    check(engine, a, b, None, evaluated(np.arange(tokens) % 3))


LAYERS = {
    "bfloat16": ((UNQUANTIZED,) * 3, mx.bfloat16),
    "float16": ((UNQUANTIZED,) * 3, mx.float16),
    "float32, no gate": ((None, UNQUANTIZED, UNQUANTIZED), mx.float32),
    "only down": ((AFFINE4, AFFINE4, UNQUANTIZED), mx.bfloat16),
    "only gate": ((UNQUANTIZED, MXFP4, AFFINE4), mx.bfloat16),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.long_if_simulated
def test_layers(engine, rng, name, tokens):
    formats, dtype = LAYERS[name]
    layer = problems.layer(rng, 4, 128, 64, formats, dtype, bias=True)
    check_layer(engine, *problems.routed(rng, tokens, 3, 4, 128, dtype), **layer)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.long_if_simulated
def test_weights_of_another_type_and_of_any_size(engine, rng, tokens):
    layer = problems.layer(rng, 4, 67, 35, (UNQUANTIZED,) * 3, mx.float32)
    check_layer(engine, *problems.routed(rng, tokens, 3, 4, 67), **layer)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.long_if_simulated
def test_the_halves_of_a_joined_gate_and_up(engine, rng, tokens):
    joined = problems.weights(rng, (4, 128, 128), UNQUANTIZED).weight
    down = problems.weights(rng, (4, 128, 64), UNQUANTIZED)
    for gate, up in (mx.split(joined, 2, axis=1), (joined[:, ::2], joined[:, 1::2])):
        mx.eval(gate, up)
        halves = {"gate": ExpertWeights(gate), "up": ExpertWeights(up)}
        check_layer(engine, *problems.routed(rng, tokens, 3, 4, 128), **halves, down=down)


def test_from_a_module():
    layer = mlx_moe.nn.SwitchMLP(8, 4, 2, bias=True).fc1
    made = ExpertWeights.from_module(layer)
    assert made.weight is layer.weight and made.bias is layer.bias
    assert (made.scales, made.bits, made.group_size) == (None, None, None)
    with pytest.raises(ValueError, match="layer is a ReLU with no weight"):
        ExpertWeights.from_module(nn.ReLU())


@pytest.mark.parametrize("swapped", [True, False])
@pytest.mark.long_if_simulated
def test_gradients_of_gather_mm(engine, rng, swapped):
    a, w = normal(rng, 9, 2, 32), normal(rng, 3, 32, 32)
    left, right = problems.skewed_ids(rng, 20, 9), problems.skewed_ids(rng, 20, 3)
    cotangent = normal(rng, 20, 2, 32)

    def oriented(w):
        return w.swapaxes(-1, -2) if swapped else w

    got = mx.vjp(lambda a, w: mlx_moe.gather_mm(a, oriented(w), left, right), [a, w], [cotangent])[
        1
    ]
    for_a, for_w = np.zeros(a.shape), np.zeros(w.shape)
    for i, e, given in zip(left.tolist(), right.tolist(), wide(cotangent), strict=True):
        if 0 <= i < 9 and 0 <= e < 3:
            for_a[i] += given @ oriented(wide(w[e])).T
            for_w[e] += oriented(wide(a[i]).T @ given)
    for gradient, expected in zip(got, (for_a, for_w), strict=True):
        assert gradient.dtype == mx.bfloat16
        assert_close(wide(gradient), expected, mx.bfloat16, engine)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.long_if_simulated
def test_gradients_of_a_layers_weights(engine, rng, dtype):
    layer = problems.layer(rng, 3, 64, 64, (UNQUANTIZED, AFFINE4, UNQUANTIZED), dtype)
    x, ids, weights = problems.routed(rng, 20, 2, 3, 64, dtype)
    cotangent = normal(rng, 20, 64, dtype=dtype)

    def call(module, x, gate, down):
        own = {"gate": ExpertWeights(gate), "down": ExpertWeights(down)}
        return module.expert_mlp(x, ids, weights, **layer | own)

    primals = [x, layer["gate"].weight, layer["down"].weight]
    gradients = mx.vjp(lambda *arrays: call(mlx_moe, *arrays), primals, [cotangent])[1]
    for place, gradient in enumerate(map(wide, gradients)):
        # Along a random direction, an error in each element adds up like a random walk.
        for direction in (rng.standard_normal(gradient.shape), np.sign(gradient)):
            ends = []
            for step in (1e-6, -1e-6):
                moved = [wide(array) for array in primals]
                moved[place] += step * direction
                ends.append((call(reference, *moved) * wide(cotangent)).sum())
            got, expected = (gradient * direction).sum(), (ends[0] - ends[1]) / 2e-6
            walk = rms(gradient) * gradient.size**0.5
            assert abs(got - expected) <= 4 * eps(dtype, engine) * (walk + abs(expected))


@pytest.mark.long_if_simulated
def test_a_weight_sums_over_all_of_its_tokens(engine):
    a, ids = mx.ones((4096, 1, 16), mx.bfloat16), mx.arange(4096) % 2
    gradient = mx.grad(lambda w: mlx_moe.gather_mm(a, w.swapaxes(-1, -2), None, ids).sum())
    assert np.unique(wide(gradient(mx.ones((2, 1, 16), mx.bfloat16)))).tolist() == [2048]


A, B = mx.ones((3, 1, 8)), mx.ones((2, 8, 4))
WEIGHTS = ExpertWeights(mx.ones((2, 8, 8)))


def layer_with(up):
    return mlx_moe.expert_mlp(
        A[:, 0], mx.zeros((3, 1), mx.int32), None, gate=None, up=up, down=WEIGHTS
    )


REFUSALS = [
    (lambda: mlx_moe.gather_mm(A, [1.0]), "gather_mm: b is a list"),
    (lambda: mlx_moe.gather_mm(A, B.astype(mx.uint32)), "gather_mm: b has type .*uint32"),
    (lambda: mlx_moe.gather_mm(A[0, 0, 0], B), r"gather_mm: a has type .* shape \(\)"),
    (
        lambda: mlx_moe.gather_mm(A, B[:, :5]),
        r"gather_mm: a has shape .* b of shape \(2, 5, 4\) needs",
    ),
    (lambda: mlx_moe.gather_mm(A, B, None, A), "gather_mm: rhs_indices has type float32"),
    (lambda: mlx_moe.gather_qmm(A, B, None), "gather_qmm: scales is None"),
    (lambda: layer_with(ExpertWeights(WEIGHTS.weight.astype(mx.uint8))), "up.scales is None"),
    (lambda: layer_with(replace(WEIGHTS, bits=4)), "up.bits is given"),
]


@pytest.mark.parametrize(("call", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusal(call, message):
    with pytest.raises(ValueError, match=message):
        call()
