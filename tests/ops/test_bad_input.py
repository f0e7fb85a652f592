"""Each refusal is a ValueError that names the argument, what it got and what it needs."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from support import problems

import mlx_moe
from mlx_moe import Activation

rng = np.random.default_rng(0)
LAYER = problems.layer(rng, 4, 128, 64)
X, IDS, WEIGHTS = problems.routed(rng, 3, 2, 4, 128)
UP = LAYER["up"]
FP4 = problems.weights(rng, (4, 64, 128), problems.NVFP4)
TABLE = mlx_moe.Routing(*map(mx.array, mlx_moe.reference.sort_experts(IDS, 4)))


def huge(*shape, dtype=mx.int32):
    """Never evaluated, so it takes no memory."""
    return mx.zeros(shape, dtype)


def matmul(x=X[:, None, None], w=UP.weight, **changes):
    given = {"scales": UP.scales, "biases": UP.biases, "rhs_indices": IDS} | changes
    return lambda: mlx_moe.gather_qmm(x, w, **given)


def fp4(**changes):
    return matmul(w=FP4.weight, **{"scales": FP4.scales, "biases": None, "mode": "nvfp4"} | changes)


def layer(x=X, ids=IDS, weights=WEIGHTS, **changes):
    return lambda: mlx_moe.expert_mlp(x, ids, weights, **LAYER | changes)


def sort(ids=IDS, experts=4, **options):
    return lambda: mlx_moe.sort_experts(ids, experts, **options)


def route(logits=X, top_k=2, **options):
    return lambda: mlx_moe.route(logits, top_k, **options)


CASES = [
    (matmul(x=X[:, None, None, :64]), r"x has shape \(3, 1, 1, 64\).*last axis of 128"),
    (matmul(x=X[0]), r"x has shape \(128,\).*at least 2 axes"),
    (matmul(x=X.astype(mx.complex64)), "x has type complex64.*float16, bfloat16 or float32"),
    (matmul(x=np.zeros((1, 128))), "x is a ndarray"),
    (matmul(w=UP.weight.astype(mx.int32)), "w has type int32.*uint32"),
    (matmul(w=UP.weight[0, 0]), r"w has shape \(16,\).*at least 2 axes"),
    (matmul(scales=UP.scales[:3]), r"scales has shape \(3, 64, 2\).*needs \(4, 64, 2\)"),
    (matmul(scales=UP.scales[:, :9], biases=UP.biases[:, :9]), r"scales has shape \(4, 9, 2\)"),
    (matmul(scales=None), "scales is None"),
    (matmul(biases=None), "biases is None.*affine needs"),
    (matmul(biases=UP.biases[..., :1]), r"biases has shape \(4, 64, 1\).*\(4, 64, 2\)"),
    (matmul(scales=huge(4, 64, 2), biases=huge(4, 64, 2)), "scales has type int32"),
    (matmul(bits=7), "bits is 7.*1, 2, 3, 4, 5, 6 or 8"),
    (matmul(bits=0), "bits is 0"),
    (matmul(bits=3), "whole groups"),
    (matmul(bits=8), "scales has shape.*bits=8"),
    (matmul(group_size=48), "group_size is 48.*32, 64 or 128"),
    (matmul(mode="int4"), "mode is 'int4'.*'affine'"),
    (matmul(rhs_indices=WEIGHTS), "rhs_indices has type bfloat16.*integer"),
    (matmul(lhs_indices=IDS > 0), "lhs_indices has type bool"),
    (matmul(lhs_indices=huge(5)), r"lhs_indices has shape \(5,\).*\(3, 2\).*broadcast"),
    (
        matmul(lhs_indices=huge(2**16, 1), rhs_indices=huge(2**15)),
        "count of output rows.*1073741824",
    ),
    (matmul(global_scale=mx.ones(4)), "global_scale needs mode 'nvfp4'"),
    (fp4(global_scale=mx.ones(2)), r"global_scale has shape \(2,\).*\(4,\)"),
    (fp4(global_scale=mx.ones(4, mx.float16)), "global_scale has type float16.*float32"),
    (fp4(biases=FP4.scales), "biases is given.*nvfp4 needs None"),
    (fp4(scales=FP4.scales.astype(mx.float16)), "scales has type float16.*uint8"),
    (fp4(group_size=32), "group_size is 32.*nvfp4 needs 16"),
    (layer(x=X.astype(mx.int32)), "x has type int32"),
    (layer(x=X[:, :96]), "gate|up"),
    (layer(ids=IDS[:2]), r"ids has shape \(2, 2\).*\(3, 2\)"),
    (layer(ids=WEIGHTS), "ids has type bfloat16"),
    (layer(ids=[[0, 1]]), "ids is a list"),
    (layer(weights=WEIGHTS[:, :1]), r"weights has shape \(3, 1\).*\(3, 2\)"),
    (layer(weights=IDS), "weights has type int32"),
    (layer(dtype=mx.int32), "dtype has type int32"),
    (layer(expert_map=IDS), r"expert_map has shape \(3, 2\).*one axis"),
    (layer(up=None), "up is a NoneType.*ExpertWeights"),
    (layer(down=UP), "down.weight.*takes 128 inputs.*64"),
    (
        layer(gate=problems.weights(rng, (5, 64, 128))),
        r"gate.weight has shape \(5, 64, 16\).*\(4, 64, 16\)",
    ),
    (layer(down=problems.weights(rng, (3, 128, 64))), r"down.weight has shape \(3, 128, 8\)"),
    (layer(up=replace(UP, bias=X)), r"up.bias has shape \(3, 128\).*\(4, 64\)"),
    (layer(up=replace(UP, group_size=32)), "up.scales has shape.*group_size=32"),
    (layer(activation="tanh"), "activation is 'tanh'.*swiglu"),
    (layer(activation="swiglu_oai", gate=None), "gate is None.*swiglu_oai"),
    (lambda: Activation("geglu", limit=1), "no parameter 'limit'"),
    (lambda: Activation("situ", beta=0), "beta=0"),
    (lambda: mlx_moe.ExpertWeights.from_module({"scales": X}), "dict with no weight"),
    (sort(ids=WEIGHTS), "ids has type bfloat16"),
    (sort(ids=huge(2**15 + 1, 2**15)), "size of ids is 1073774592.*1073741824"),
    (sort(experts=0), "num_experts is 0"),
    (sort(experts=2**20 + 1), "num_experts is 1048577.*1048576"),
    (sort(experts=2**70), "num_experts is"),
    (sort(block_size=0), "block_size is 0"),
    (sort(ids=huge(4096), experts=4096, block_size=2**20), "count of padded rows"),
    (sort(capacity=-1), "capacity is -1"),
    (sort(max_rows=7), "max_rows is 7.*0 to 6"),
    (sort(max_rows=-1), "max_rows is -1"),
    (lambda: mlx_moe.align_block_size(IDS, -2, 4), "align_block_size: block_size is -2"),
    (lambda: mlx_moe.sort_mask(IDS[0]), r"mask is of shape \(2,\)"),
    (lambda: mlx_moe.sort_chunks(X[0], IDS[0], 3), "sizes has type .*bfloat16"),
    (route(top_k=129), "top_k is 129.*1 to 128"),
    (route(top_k=0), "top_k is 0"),
    (route(logits=IDS), "logits has type int32"),
    (route(logits=huge(2**28 + 1, 4, dtype=mx.float16), top_k=4), "count of slots"),
    (route(score="tanh"), "score is 'tanh'"),
    (route(bias=X[0, :5]), r"bias has shape \(5,\).*\(128,\)"),
    (route(groups=4), "top_groups is None"),
    (route(groups=5, top_groups=2), "groups is 5.*divide the 128"),
    (route(groups=4, top_groups=5), "top_groups is 5.*1 to 4"),
    (route(top_k=9, groups=32, top_groups=2), "top_k is 9.*8 experts"),
    (lambda: mlx_moe.permute(X[:2], TABLE), r"x has shape \(2, 128\).*start with \(3,\)"),
    (lambda: mlx_moe.permute(X, IDS), "routing is a array"),
    (lambda: mlx_moe.unpermute(X, TABLE), r"rows has shape \(3, 128\).*\(6, H\)"),
    (lambda: mlx_moe.unpermute(huge(6, 8), TABLE), "rows has type int32"),
    (
        lambda: mlx_moe.unpermute(mx.ones((6, 8)), TABLE, X),
        r"weights has shape \(3, 128\).*\(3, 2\)",
    ),
]


@pytest.mark.parametrize(("call", "message"), CASES, ids=[message for _, message in CASES])
@pytest.mark.parametrize("name", [mlx_moe.engines()[0], "stock"])
def test_refusal(name, call, message):
    with mlx_moe.engine(name), pytest.raises(ValueError, match=message):
        call()
