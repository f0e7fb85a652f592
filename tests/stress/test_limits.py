"""Each limit is refused by name, before any memory or time goes into the call."""

import resource
import time

import mlx.core as mx
import pytest

import mlx_moe
from mlx_moe import ExpertWeights, Routing
from stress.isolation import capped, isolated, needs_linux, with_spare_memory

EXPERTS, SLOTS, ROWS, WIDTH, INT = 2**20, 2**30, 2**31 - 2**20, 2**24, 2**31 - 1


# These arrays are never evaluated, so they take no memory.
def ints(*shape):
    return mx.zeros(shape, mx.int32)


def floats(*shape):
    return mx.zeros(shape)


def codes(*shape):
    return mx.zeros(shape, mx.uint8)


def affine(experts, n, k):
    scales = floats(experts, n, k // 64)
    return mx.zeros((experts, n, k // 8), mx.uint32), scales, scales


def matmul(experts=2, n=64, k=64, x=(1, 1), ids=(1,)):
    weights = affine(experts, n, k)
    return mlx_moe.gather_qmm(floats(*x, k), *weights, ints(1), ints(*ids))


def layer(tokens=1, top_k=1, experts=2, hidden=64):
    up, down = (ExpertWeights(*affine(experts, *s)) for s in ((hidden, 64), (64, hidden)))
    x, ids = floats(tokens, 64), ints(tokens, top_k)
    return mlx_moe.expert_mlp(x, ids, None, gate=up, up=up, down=down)


def table(rows):
    return Routing(ints(rows), ints(rows), ints(1, 1), ints(2), ints(1))


def scaled(rows, k):
    blocks = {"a_block": None, "b_block": (1, k)}
    return mlx_moe.scaled_mm(floats(rows, k), None, codes(1, k), floats(1, 1), **blocks)


CASES = [
    ("count of experts", EXPERTS, lambda: matmul(experts=EXPERTS + 1)),
    ("height of w", WIDTH, lambda: matmul(n=WIDTH + 1)),
    ("width of w", WIDTH, lambda: matmul(k=WIDTH + 64)),
    ("scales", INT, lambda: matmul(n=WIDTH, k=2**14)),
    ("count of output rows", SLOTS, lambda: matmul(x=(1, 2**15 + 1), ids=(2**15,))),
    ("count of rows in x", ROWS, lambda: matmul(x=(2**16, 2**15))),
    ("size of ids", SLOTS, lambda: layer(tokens=2**27 + 1, top_k=8)),
    ("count of experts", EXPERTS, lambda: layer(experts=EXPERTS + 1)),
    ("height of up.weight", WIDTH, lambda: layer(hidden=WIDTH + 64)),
    ("count of experts", EXPERTS, lambda: mlx_moe.route(floats(1, EXPERTS + 1), 1)),
    ("top_k", 4096, lambda: mlx_moe.route(floats(1, 8192), 4097)),
    ("groups", 256, lambda: mlx_moe.route(floats(1, 512), 1, groups=512, top_groups=1)),
    ("count of slots", SLOTS, lambda: mlx_moe.route(floats(2**28 + 1, 4), 4)),
    ("size of ids", SLOTS, lambda: mlx_moe.sort_experts(ints(SLOTS + 1), 4)),
    ("num_experts", EXPERTS, lambda: mlx_moe.sort_experts(ints(1), EXPERTS + 1)),
    ("block_size", WIDTH, lambda: mlx_moe.align_block_size(ints(1), WIDTH + 1, 4)),
    ("count of padded rows", ROWS, lambda: mlx_moe.align_block_size(ints(256), WIDTH, 256)),
    ("size of ids", SLOTS, lambda: mlx_moe.sort_mask(ints(2**15 + 1, 2**15))),
    ("rows", SLOTS, lambda: mlx_moe.sort_chunks(ints(1), ints(1), SLOTS + 1)),
    ("routing's rows", ROWS, lambda: mlx_moe.permute(floats(1, 8), table(ROWS + 1))),
    ("row's size in bytes", INT, lambda: mlx_moe.permute(floats(1, 2**29), table(1))),
    ("width of rows", WIDTH, lambda: mlx_moe.unpermute(floats(1, WIDTH + 1), table(1))),
    ("width of x", WIDTH, lambda: mlx_moe.per_token_cast(floats(1, WIDTH + 1))),
    ("height of x", ROWS, lambda: mlx_moe.per_channel_cast(floats(ROWS + 1, 1))),
    ("rows in a stack", INT, lambda: mlx_moe.per_block_cast(floats(2**16, 2**16, 1))),
    ("height of a", SLOTS, lambda: scaled(SLOTS + 1, 128)),
    ("width of", WIDTH, lambda: scaled(1, WIDTH + 1)),
]


@needs_linux
@isolated
def test_limits_are_refused_under_a_cap_on_memory_and_time():
    for engine in (mlx_moe.engines()[0], "stock"):
        for name, limit, call in CASES:
            with (
                mlx_moe.engine(engine),
                with_spare_memory(64 << 20),
                capped(resource.RLIMIT_CPU, int(time.process_time()) + 3),
                pytest.raises(ValueError, match=rf"{name}.* is \d+, .* to {limit}$"),
            ):
                call()
