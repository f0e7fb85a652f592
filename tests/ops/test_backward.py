"""The layer's own backward pass, against MLX's gradient of the formula in float64."""

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import assert_within, eps, rms
from support.poison import poisoned
from support.problems import AFFINE4, MXFP4, NVFP4, UNQUANTIZED, evaluated, normal

import mlx_moe
from mlx_moe import Activation, _engines, _ext, reference
from mlx_moe._activation import KINDS
from mlx_moe._ops import layer_gradient
from mlx_moe._stock.activations import activate
from mlx_moe._weights import named_arrays, with_arrays
from mlx_moe.reference.arrays import wide

SWIGLU = Activation("swiglu")


def trained(layer):
    arrays = {
        k: a for name, w in layer.items() if w for k, a in named_arrays(w, f"{name}.").items()
    }
    kinds = ("lora.a", "lora.b", ".bias", "weight")
    return {k: a for k, a in arrays.items() if k.endswith(kinds) and a.dtype != mx.uint32}


def varied(layer, arrays):
    return {
        name: w and with_arrays(w, named_arrays(w, f"{name}.") | arrays, f"{name}.")
        for name, w in layer.items()
    }


def formula(layer, x, ids, weights, activation):
    kept = (ids >= 0) & (ids < len(layer["up"].weight))
    ids = mx.where(kept, ids, 0)

    def project(rows, made):
        stack = made.weight
        if made.scales is not None:
            stack = np.stack([reference.dequantize(made, e) for e in range(len(stack))])
            stack = mx.array(stack, mx.float64)
        if made.lora:
            stack = stack + made.lora.scale * made.lora.b @ made.lora.a
        y = (stack[ids] @ rows[..., None]).squeeze(-1)
        return y if made.bias is None else y + made.bias[ids]

    up = project(x[:, None], layer["up"])
    operands = (project(x[:, None], layer["gate"]), up) if layer["gate"] else (up, 1.0)
    y = project(activate(*operands, activation.fields), layer["down"]) * kept[..., None]
    return y if weights is None else (y * weights[..., None]).sum(-2)


def gradients(function, arrays, cotangent):
    def flat(*values):
        return function(dict(zip(arrays, values, strict=True)))

    return dict(zip(arrays, mx.vjp(flat, list(arrays.values()), [cotangent])[1], strict=True))


def check(engine, rng, layer, x, ids, weights, activation=SWIGLU):
    arrays = {"x": x, **({} if weights is None else {"weights": weights}), **trained(layer)}

    def ours(own):
        given = own["x"], ids, own.get("weights")
        return mlx_moe.expert_mlp(*given, **varied(layer, own), activation=activation)

    def plain(own):
        return formula(varied(layer, own), own["x"], ids, own.get("weights"), activation)

    def joined():
        got = gradients(ours, arrays, cotangent)
        assert all(got[name].dtype == array.dtype for name, array in arrays.items())
        return mx.concatenate([array.astype(mx.float32).flatten() for array in got.values()])

    cotangent = normal(rng, *ours(arrays).shape, dtype=x.dtype)
    ends = np.cumsum([array.size for array in arrays.values()])
    got = np.split(poisoned(joined, engine), ends[:-1])
    with mx.stream(mx.cpu):
        doubles = {name: array.astype(mx.float64) for name, array in arrays.items()}
        expected = gradients(plain, doubles, cotangent.astype(mx.float64))
    step = max(eps(x.dtype, engine), 2.0**-10 if engine.on_gpu else 2.0**-19)
    for values, right in zip(got, map(wide, expected.values()), strict=True):
        assert right.any()
        # An expert that no slot chose has exactly zero.
        size = np.abs(right) + rms(right, axis=tuple(range(1, right.ndim)), keepdims=True)
        size = size + rms(right) * (right.ndim == 2)
        assert_within(values.reshape(right.shape), right, 16 * step * size)


@pytest.fixture(autouse=True)
def only_the_kernels(request, monkeypatch):
    if "engine" in request.fixturenames and request.getfixturevalue("engine").kind != "stock":
        monkeypatch.setattr(layer_gradient._Layer, "_from_matmuls", None)


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("tokens", [pytest.param(2, marks=pytest.mark.long), 45])
def test_with_adapters(engine, rng, tokens):
    layer = problems.adapted(rng, problems.layer(rng, 5, 192, 64, bias=True))
    x, ids, weights = problems.routed(rng, tokens, 3, 5, 192)
    ids = evaluated(mx.where(ids == 1, -1, ids).at[0, 0].multiply(0))
    check(engine, rng, layer, x, ids, weights)


@pytest.mark.long_if_simulated
def test_one_expert_has_most_of_the_slots(engine, rng):
    layer = problems.adapted(rng, problems.layer(rng, 3, 64, 64))
    x, ids, weights = problems.routed(rng, 301, 1, 3, 64)
    check(engine, rng, layer, x, evaluated(mx.where(mx.arange(301)[:, None] % 9, 1, ids)), weights)


@pytest.mark.long_if_simulated
def test_on_every_tile(engine, tile, rng, monkeypatch):
    def run(*arguments, run=layer_gradient._backward.run):
        with tile.backward():
            return run(*arguments)

    monkeypatch.setattr(layer_gradient._backward, "run", run)
    layer = problems.adapted(rng, problems.layer(rng, 3, 64, 64), (4, 0, 4))
    check(engine, rng, layer, *problems.routed(rng, 70, 3, 3, 64))


@pytest.mark.parametrize(
    ("formats", "ranks", "dtype", "is_summed"),
    [
        ((None, NVFP4, MXFP4), (0, 3, 9), mx.bfloat16, True),
        ((MXFP4, AFFINE4, NVFP4), (5, 70, 0), mx.float32, False),
        ((UNQUANTIZED,) * 3, (0, 0, 0), mx.bfloat16, True),
        ((UNQUANTIZED, AFFINE4, UNQUANTIZED), (8, 8, 8), mx.float16, True),
    ],
    ids=["no gate", "no sum", "unquantized", "float16"],
)
@pytest.mark.long_if_simulated
def test_formats_and_ranks(engine, rng, formats, ranks, dtype, is_summed):
    layer = problems.layer(rng, 3, 576 if all(ranks) else 64, 96, formats, dtype)
    x, ids, weights = problems.routed(rng, 80, 2, 3, layer["down"].weight.shape[1], dtype)
    layer = problems.adapted(rng, layer, ranks, dtype)
    check(engine, rng, layer, x, ids, weights if is_summed else None)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.long_if_simulated
def test_every_activation(engine, rng, kind):
    """The projections are exact, so that no rounding decides the side of a kink."""
    picker = mlx_moe.ExpertWeights(evaluated(np.eye(32)[None], mx.float32))
    turned = mlx_moe.ExpertWeights(evaluated(np.eye(32)[None, ::-1].copy(), mx.float32))
    x = evaluated(rng.integers(-24, 25, (8, 32)) / 8, mx.float32)
    options = {"limit": 1.5} if kind.startswith("swiglu") else {}
    options = {"beta": 2.0, "linear_beta": 1.5} if kind == "situ" else options
    layer, ids = {"gate": picker, "up": turned, "down": picker}, mx.zeros((8, 1), mx.int32)
    check(engine, rng, layer, x, ids, None, Activation(kind, **options))


@pytest.mark.long_if_simulated
def test_it_shares_the_forward_sort_and_repeats_its_bits(engine, rng):
    layer = problems.adapted(rng, problems.layer(rng, 5, 192, 64, bias=True))
    x, ids, weights = problems.routed(rng, 45, 3, 5, 192)
    arrays = {name: array for name, array in trained(layer).items() if "lora" in name} | {"x": x}

    def loss(own):
        return mlx_moe.expert_mlp(own["x"], ids, weights, **varied(layer, own)).square().sum()

    first = mx.grad(loss)(arrays)
    mx.eval(first)
    if engine.is_simulated:
        assert sum("sort" in launch.entry for launch in engine.run.launches) == 1
    second = mx.grad(loss)(arrays)
    assert all(mx.array_equal(first[name], second[name]) for name in arrays)


@pytest.mark.parametrize("heights", [(4, 16), (4, 32), (64, 32), (16, 64)], ids=str)
@pytest.mark.long_if_simulated
def test_tiles_of_another_height_use_the_same_table(engine, rng, heights):
    if not engine.is_simulated and engine.kind != "simdgroup":
        pytest.skip("these are the heights of Apple's tiles")
    first, second = (
        next(
            t
            for t in _ext.candidate_tiles(_ext.EngineKind.simdgroup, mx.bfloat16, transpose)
            if t.bm == bm
        )
        for bm, transpose in zip(heights, (True, False), strict=True)
    )
    layer = problems.layer(rng, 3, 64, 64)
    x, ids, weights = problems.routed(rng, 70, 3, 3, 64)
    cotangent, activation = normal(rng, 70, 64), SWIGLU.fields
    arguments = x, ids, weights, *layer.values(), activation, None, None, False, cotangent, None, 0
    with _engines.planned(_ext.Plan(first, down=second)):
        got = poisoned(lambda: layer_gradient._backward.run(None, arguments)[0], engine)
    with mlx_moe.engine("cpu"):
        expected = wide(layer_gradient._backward.run(None, arguments)[0])
    assert_within(got, expected, 2.0**-5 * (np.abs(expected) + rms(expected)))


def test_a_gradient_has_a_gradient(rng):
    layer = problems.adapted(rng, problems.layer(rng, 3, 32, 32, (UNQUANTIZED,) * 3, mx.float32))
    x, ids, weights = problems.routed(rng, 5, 2, 3, 32, mx.float32)

    def penalty(function):
        return mx.grad(lambda x: mx.grad(lambda x: function(x).square().sum())(x).square().sum())

    with mx.stream(mx.cpu):
        got = penalty(lambda x: mlx_moe.expert_mlp(x, ids, weights, **layer))(x)
        expected = wide(penalty(lambda x: formula(layer, x, ids, weights, SWIGLU))(x))
    assert_within(wide(got), expected, 1e-4 * rms(expected))
