"""Under mx.compile(shapeless=True), a call with other shapes is right or refused."""

from functools import cache

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import assert_close
from support.problems import evaluated, normal

import mlx_moe
from mlx_moe.reference.arrays import wide

_rng = np.random.default_rng(0)
LAYER, FP8_LAYER = problems.layer(_rng, 4, 64, 64), problems.fp8_layer(_rng, 4, 64, 64)
UP, _ = problems.quantized(LAYER["up"])
ONE = [evaluated(array[0]) for array in UP]
B, B_SCALES = problems.fp8(_rng, (4, 8, 64), (1, 64))
PLAIN = evaluated(normal(_rng, 4, 8, 64).swapaxes(-1, -2))
CHUNKS = evaluated([2, 3]), evaluated([1, 0])


@cache
def inputs(tokens):
    rng = np.random.default_rng(tokens)
    x, ids, weights = problems.routed(rng, tokens, 2, 4, 64)
    return {
        "x": x,
        "ids": ids,
        "weights": weights,
        "matrices": evaluated(x[:, None, None]),
        "first_ids": evaluated(ids[:, 0]),
        "wide_ids": evaluated(ids, mx.int64),
        "narrow_ids": evaluated(ids, mx.int8),
        "left": problems.skewed_ids(rng, (tokens, 1, 1), tokens).squeeze(2),
        "logits": normal(rng, tokens, 4),
        "mask": evaluated(rng.integers(0, 2, (tokens, 4))),
        # Of one size at 2 and 8 tokens, so that a reshape does not notice.
        "stack": normal(rng, 16 // max(tokens, 1), tokens, 64),
    }


def moved(x, ids, weights, **options):
    routing = mlx_moe.sort_experts(ids, 4, **options)
    return mlx_moe.unpermute(mlx_moe.permute(x, routing), routing, weights)


def round_trip(x, block):
    return mlx_moe.cast_back(*mlx_moe.per_block_cast(x, block=block), block=block)


def scaled(x, ids, block):
    options = {"a_block": block, "b_block": (1, 64), "indices": ids}
    return mlx_moe.scaled_mm(*mlx_moe.per_block_cast(x, block=block), B, B_SCALES, **options)


def layer(x, ids, weights):
    return mlx_moe.expert_mlp(x, ids, weights, **LAYER)


def gradient(function, cotangent, first, *rest):
    return mx.vjp(lambda own: function(own, *rest), [first], [cotangent])[1][0]


def for_matrices(matrices, ids):
    matmul = FOLLOWING["gather_qmm"]
    return gradient(matmul, matmul(matrices, ids), matrices, ids)


# Each takes the inputs that its parameters name. A kernel's graph follows the count of tokens.
FOLLOWING = {
    "expert_mlp": layer,
    "expert_mlp, unsummed": lambda x, wide_ids: layer(x, wide_ids, None),
    "gather_qmm": lambda matrices, ids: mlx_moe.gather_qmm(matrices, *UP, None, ids),
    "gather_qmm, one matrix": lambda x: mlx_moe.gather_qmm(x, *ONE),
    "gather_mm": lambda matrices, ids: mlx_moe.gather_mm(matrices, PLAIN, None, ids),
    "scaled_mm": lambda x, first_ids: scaled(x, first_ids, (1, 64)),
    "route": lambda logits: mlx_moe.route(logits, 2),
    "sort_experts": lambda narrow_ids: mlx_moe.sort_experts(narrow_ids, 4, block_size=4),
    "sort_mask": lambda mask: mlx_moe.sort_mask(mask),
    "permute and unpermute": lambda x, ids, weights: moved(x, ids, weights, capacity=3),
    "casts": lambda x: round_trip(x, (3, 32)),
    "gathering cast": lambda x, first_ids: mlx_moe.per_channel_cast(x, pos_to_token=first_ids),
    "gradient of permute and unpermute": lambda x, ids, weights: gradient(
        moved, x, x, ids, weights
    ),
}
OTHERS = {
    "expert_mlp, FP8 activations": lambda x, ids: mlx_moe.expert_mlp(
        x, ids, None, **FP8_LAYER, fp8_activations=True
    ),
    "gather_qmm, no indices": lambda matrices: mlx_moe.gather_qmm(matrices, *UP),
    "gather_qmm, broadcast indices": lambda matrices, left, ids: mlx_moe.gather_qmm(
        matrices, *UP, left, ids
    ),
    "scaled_mm, blocks of rows": lambda x, first_ids: scaled(x, first_ids, (3, 64)),
    "sort_experts, max_rows": lambda ids: mlx_moe.sort_experts(ids, 4, max_rows=3),
    "row_to_expert": lambda ids: mlx_moe.sort_experts(ids, 4).row_to_expert,
    "align_block_size": lambda ids: mlx_moe.align_block_size(ids, 4, 4),
    "sort_chunks": lambda first_ids: mlx_moe.sort_chunks(CHUNKS[0], first_ids, 5),
    "casts of a stack": lambda stack: round_trip(stack, (2, 32)),
    "gradient of expert_mlp": lambda x, ids, weights: gradient(layer, x, x, ids, weights),
    "gradient of gather_qmm": for_matrices,
    "gradient of route": lambda logits, weights: gradient(
        lambda own: mlx_moe.route(own, 2)[1].astype(weights.dtype), weights, logits
    ),
}


@pytest.mark.parametrize("name", [*FOLLOWING, *OTHERS])
@pytest.mark.long_if_simulated
def test_other_token_counts(engine, name):
    function = (FOLLOWING | OTHERS)[name]
    names = function.__code__.co_varnames[: function.__code__.co_argcount]

    def outputs(*arrays):
        results = function(*arrays)
        return [results] if isinstance(results, mx.array) else list(results)

    for traced, called in ((2, 8), (8, 2), (0, 8), (2, 0)):
        # MLX keeps one trace for each function.
        compiled = mx.compile(lambda *arrays: outputs(*arrays), shapeless=True)
        given = [inputs(called)[name] for name in names]
        try:
            compiled(*(inputs(traced)[name] for name in names))
            got, right = compiled(*given), outputs(*given)
        except ValueError:
            assert name in OTHERS or engine.kind == "stock" or traced == 0
            continue
        for result, expected in zip(got, right, strict=True):
            assert_close(wide(result), wide(expected), mx.bfloat16, engine)
            assert mx.issubdtype(result.dtype, mx.floating) or mx.array_equal(result, expected)
