"""An op runs wholly on its stream, and never sets the default device, which threads share."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from support import problems
from support.problems import normal

import mlx_moe


@pytest.fixture
def every_op(rng):
    """On a stream, with inputs that are there already."""
    layer = problems.layer(rng, 4, 64, 64, (problems.Format("affine", 3, 32),) * 3, bias=True)
    x, ids, weights = problems.routed(rng, 40, 2, 4, 64)
    stack, logits = normal(rng, 2, 3, 64), normal(rng, 40, 4)
    sizes, order = problems.evaluated([2, 3]), problems.evaluated([1, 0])
    codes, scales = problems.fp8(rng, (8, 64), (1, 64))

    def build(stream):
        def block(x, logits, up_scales, bias):
            chosen, factors = mlx_moe.route(logits, 2, stream=stream)
            up = mlx_moe.ExpertWeights(layer["up"].weight, up_scales, layer["up"].biases, bias=bias)
            y = mlx_moe.expert_mlp(x, chosen, factors, **layer | {"up": up}, stream=stream)
            routing = mlx_moe.sort_experts(ids, 4, stream=stream)
            rows = mlx_moe.permute(y, routing, stream=stream)
            return mlx_moe.unpermute(rows, routing, weights, stream=stream)

        outputs, gradients = mx.vjp(block, [x, logits, layer["up"].scales, layer["up"].bias], [x])
        cast = mlx_moe.per_block_cast(stack, block=(2, 32), stream=stream)
        return [
            *outputs,
            *gradients,
            mlx_moe.cast_back(*cast, block=(2, 32), stream=stream),
            mlx_moe.scaled_mm(x, None, codes, scales, a_block=None, b_block=(1, 64), stream=stream),
            *mlx_moe.sort_mask(weights, stream=stream),
            *mlx_moe.sort_chunks(sizes, order, 5, stream=stream),
            *mlx_moe.align_block_size(ids, 4, 4, stream=stream),
        ]

    return build


def test_no_op_sets_a_default(engine, every_op, monkeypatch):
    for setter in ("stream", "set_default_device", "set_default_stream"):
        monkeypatch.delattr(mx, setter)
    assert all(array.size for array in every_op(engine.stream))


@pytest.mark.long_if_simulated
def test_nothing_is_left_on_the_default_stream(engine, every_op):
    """A thread cannot evaluate what is on the default stream of another."""
    shared = mx.new_thread_unsafe_stream(engine.stream)
    with ThreadPoolExecutor(1) as other:
        with pytest.raises(RuntimeError, match="in current thread"):
            mx.eval(other.submit(mx.arange, 3).result())
        context = contextvars.copy_context()
        got = other.submit(context.run, every_op, shared).result()
    for result, expected in zip(got, every_op(engine.stream), strict=True):
        assert mx.array_equal(result, expected)
