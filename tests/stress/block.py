"""One MoE block that goes through every kind of op."""

import mlx.core as mx
import numpy as np
from support import problems

import mlx_moe

EXPERTS, TOP_K = 8, 2


class Block:
    def __init__(self, tokens, width=128):
        rng = np.random.default_rng(tokens)
        self.layer = problems.layer(rng, EXPERTS, width, width)
        self.x = problems.normal(rng, tokens, width)
        self.logits = problems.normal(rng, tokens, EXPERTS)

    def build(self):
        """Eight calls."""
        ids, weights = mlx_moe.route(self.logits, TOP_K)
        y = mlx_moe.expert_mlp(self.x, ids, weights, **self.layer)
        routing = mlx_moe.sort_experts(ids, EXPERTS)
        rows = mlx_moe.permute(y, routing)
        codes, scales = mlx_moe.per_token_cast(rows)
        rows = mlx_moe.cast_back(codes, scales, block=(1, 128))
        y = mlx_moe.unpermute(rows, routing, weights)
        arrays, options = problems.quantized(self.layer["up"])
        return mlx_moe.gather_qmm(y[:, None, None], *arrays, rhs_indices=ids, **options)

    def result(self):
        y = self.build()
        mx.eval(y)
        return bytes(y)
