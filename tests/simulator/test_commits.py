"""Decode must not make MLX commit a command buffer in every layer."""

import mlx.core as mx
import pytest
from metalsim.commits import CommandBuffers

import mlx_moe
from mlx_moe import ExpertWeights, _engines


@pytest.fixture(scope="module")
def layer():
    """Qwen3.6-35B's, whose gate and up hold 80 Mi elements."""

    def weights(n, k):
        arrays = [
            mx.zeros((256, n, k // 8), mx.uint32),
            *(mx.zeros((256, n, k // 64), mx.bfloat16) for _ in "sb"),
        ]
        mx.eval(arrays)
        return ExpertWeights(*arrays)

    return {"gate": weights(512, 2048), "up": weights(512, 2048), "down": weights(2048, 512)}


@pytest.mark.parametrize(("tokens", "commits"), [(1, 0), (8, 0), (32, 1), (512, 2)])
def test_only_experts_that_can_be_read_count(layer, tokens, commits):
    x, ids = mx.zeros((tokens, 2048), mx.bfloat16), mx.zeros((tokens, 8), mx.int32)
    mx.eval(x, ids)
    buffers = CommandBuffers()
    # Nothing needs to run for that.
    with mx.stream(mx.cpu), _engines.simulated("simdgroup", buffers.add):
        mx.eval(mlx_moe.expert_mlp(x, ids, ids.astype(x.dtype), **layer))
    assert buffers.commits == commits
