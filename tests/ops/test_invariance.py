"""A token's bits are the same in any batch of up to eight, as speculative decoding needs."""

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.problems import AFFINE4, AFFINE8, MXFP4, evaluated

import mlx_moe


@pytest.fixture(autouse=True)
def promised(engine):
    if engine.kind in ("cuda", "stock"):
        pytest.skip("only the Apple and CPU engines promise this")


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        (AFFINE4, mx.bfloat16),
        pytest.param(AFFINE8, mx.float16, marks=pytest.mark.long),
        pytest.param(MXFP4, mx.bfloat16, marks=pytest.mark.long),
        pytest.param(AFFINE4, mx.float32, marks=pytest.mark.long),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_summed", [True, False])
def test_a_layer(engine, rng, format, dtype, is_summed):
    layer = problems.layer(rng, 3, 576, 64, (format,) * 3, dtype)
    values = rng.standard_normal((8, 576), np.float32)
    # On the CPU, the third token alone has too many outliers for the integer loops.
    values[2] *= 2.0 ** -rng.integers(0, 24, 576)
    x, ids = evaluated(values, dtype), evaluated(np.argsort(rng.random((8, 3)))[:, :2])
    weights = evaluated(rng.random((8, 2), np.float32))

    def run(tokens):
        own = weights[tokens] if is_summed else None
        return mlx_moe.expert_mlp(x[tokens], ids[tokens], own, **layer, dtype=mx.float32)

    alone = mx.concatenate([run(slice(token, token + 1)) for token in range(8)])
    for count in (2, 5, 8):
        assert mx.array_equal(run(slice(count)), alone[:count])


def test_a_dense_matmul(engine, rng):
    made = problems.weights(rng, (40, 576), dtype=mx.float32)
    x = problems.normal(rng, 8, 576, dtype=mx.float32)
    arrays = made.weight, made.scales, made.biases
    alone = mx.concatenate([mlx_moe.gather_qmm(row[None], *arrays) for row in x])
    assert mx.array_equal(mlx_moe.gather_qmm(x, *arrays), alone)
