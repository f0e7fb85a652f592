"""The ops as parts of MLX's graphs: compiled, lazy, on other streams, and on the right engine."""

import ctypes
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import assert_close
from support.poison import POISONS, poisoned
from support.targets import Target

import mlx_moe
from mlx_moe import reference


@pytest.fixture
def layer(rng):
    return problems.layer(rng, 6, 128, 64)


def block(layer, x, logits, stream=None):
    """Every op once."""
    ids, weights = mlx_moe.route(logits, 2, rank="logit", stream=stream)
    y = mlx_moe.expert_mlp(x, ids, weights, **layer, stream=stream)
    routing = mlx_moe.sort_experts(ids, 6, block_size=4, stream=stream)
    rows = mlx_moe.permute(y, routing, stream=stream)
    y = mx.expand_dims(mlx_moe.unpermute(rows, routing, weights, stream=stream), (1, 2))
    return mlx_moe.gather_qmm(y, *problems.quantized(layer["up"])[0], None, ids, stream=stream)


def inputs(rng, tokens):
    return problems.normal(rng, tokens, 128), problems.normal(rng, tokens, 6)


@pytest.mark.long_if_stock
def test_compiled_gives_the_same_bits(engine, rng, layer):
    compiled = mx.compile(lambda *arrays: block(layer, *arrays))
    for tokens in (1, 50, 50):
        given = inputs(rng, tokens)
        assert mx.array_equal(compiled(*given), block(layer, *given))


@pytest.mark.parametrize("first", [1, 50])
def test_shapeless_graphs_take_other_token_counts(engine, rng, layer, first):
    if engine.kind == "stock":
        pytest.skip("MLX's own reshapes and slices fix their shapes")
    compiled = mx.compile(lambda *arrays: block(layer, *arrays), shapeless=True)
    for tokens in (first, 3, 700):
        given = inputs(rng, tokens)
        got, expected = (reference.to_numpy(y) for y in (compiled(*given), block(layer, *given)))
        assert_close(got, expected, mx.bfloat16, engine)
    with pytest.raises(ValueError, match="only the count of tokens"):
        compiled(inputs(rng, 3)[0], inputs(rng, 4)[1])


@pytest.mark.long_if_stock
def test_compile_merges_only_equal_ops(engine, rng, layer):
    x, ids, weights = problems.routed(rng, 4, 2, 6, 128)

    def both(x):
        limits = (mlx_moe.Activation("swiglu", limit=limit) for limit in (0.1, 0.2))
        return [mlx_moe.expert_mlp(x, ids, weights, **layer, activation=a) for a in limits]

    first, second = mx.compile(both)(x)
    assert not mx.array_equal(first, second) and mx.array_equal(second, both(x)[1])


def test_a_second_stream(engine, rng, layer):
    x, logits = inputs(rng, 40)
    other = mx.new_stream(engine.stream)
    got = block(layer, x * 2, logits, other) + 0
    assert mx.array_equal(got, block(layer, x * 2, logits))


def test_an_op_keeps_the_engine_that_it_was_built_with(rng, layer):
    from metalsim import simulate

    with mx.stream(mx.cpu):
        given = inputs(rng, 2)
        outside = block(layer, *given)
        with simulate("simdgroup") as run:
            mx.eval(outside)
            assert not run.launches
            inside = block(layer, *given)
            assert not run.launches, "building an op runs nothing"
            mx.eval(inside)
            assert run.launches


def test_an_engine_that_is_not_there_is_refused(rng, layer, monkeypatch):
    missing = "cuda" if mx.metal.is_available() else "nax"
    with pytest.raises(ValueError, match=f"'{missing}' is not available.*cpu"):
        mlx_moe.engine(missing)
    monkeypatch.setenv("MLX_MOE_ENGINE", missing)
    with pytest.raises(ValueError, match=f"'{missing}' is not available"):
        block(layer, *inputs(rng, 1))


@pytest.mark.parametrize("megabytes", [1, 40])
def test_poison_catches_a_kernel_that_skips_rows(megabytes):
    """A launcher that writes all but the last row stands in for such a kernel."""
    x = problems.evaluated(mx.zeros((megabytes * 256, 4096), mx.uint8))
    routing = mlx_moe.Routing(*map(mx.array, reference.sort_experts(np.zeros(len(x), int), 1)))

    def skip_last_row(launch):
        ctypes.memset(launch.buffers[-1].address, 0, launch.buffers[-1].nbytes - 4096)

    with mlx_moe._engines.simulated("nax", skip_last_row):
        rows = poisoned(lambda: mlx_moe.permute(x, routing), Target("sim:nax"))
        assert not rows[:-1].any() and (rows[-1] == POISONS[0]).all()
        with pytest.raises(AssertionError, match="two runs differ"):
            poisoned(lambda: mlx_moe.permute(x, routing), Target("cpu"))


@pytest.mark.parametrize("tokens", [1, 50])
def test_lazy_views_are_copied_and_the_copies_last(engine, rng, layer, tokens):
    """On a GPU these calls overlap, so one would overwrite a copy that another had freed early."""
    given = [inputs(rng, tokens) for _ in range(8)]
    expected = [block(layer, *arrays) for arrays in given]
    mx.eval(expected)

    def strided(array):
        return mx.stack([array, array], -1)[..., 1]

    def shifted(array):
        return mx.pad(array.flatten(), (1, 0))[1:].reshape(array.shape)

    for view in (strided, shifted):
        viewed = {
            name: replace(w, weight=view(w.weight), scales=view(w.scales), biases=view(w.biases))
            for name, w in layer.items()
        }
        got = [block(viewed, *map(view, arrays)) for arrays in given]
        assert mx.array_equal(mx.stack(got), mx.stack(expected))


@pytest.mark.long
def test_compile_takes_two_equal_nodes_with_several_outputs(engine, rng):
    logits = problems.normal(rng, 3, 8, dtype=mx.float32)

    def weights(logits):
        return mlx_moe.route(logits, 2)[1]

    def gradient(logits):
        return mx.vjp(weights, [logits], [weights(logits)])[1][0]

    assert mx.allclose(mx.compile(gradient)(logits), gradient(logits), atol=1e-6)
