"""From the gradient of dequantized weights to those of the arrays that they are made from."""

import mlx.core as mx

from mlx_moe import _graph
from mlx_moe._blocks import PreshuffledScales
from mlx_moe._stock.casts import block_sums, e4m3_values
from mlx_moe._weights import ExpertWeights, packing


def integer_codes(w: mx.array, bits: int) -> mx.array:
    """The codes of affine weights, in float32."""
    if 32 % bits == 0:
        # On CUDA, MLX dequantizes 1-bit codes wrongly.
        codes: mx.array = (w[..., None] >> mx.arange(0, 32, bits, dtype=mx.uint32)) & (2**bits - 1)
        return codes.flatten(-2).astype(mx.float32)
    groups = (*w.shape[:-1], w.shape[-1] // bits)
    return mx.dequantize(w, mx.ones(groups), mx.zeros(groups), 32, bits, stream=_graph.stream())


def weight_gradients(dequantized: mx.array, weights: ExpertWeights) -> dict[str, mx.array]:
    """By the names of the fields. `dequantized` is the float32 gradient of each weight."""
    if weights.scales is None:
        return {"weight": dequantized}
    codes = weights.weight
    if weights.block is not None:
        values = e4m3_values(codes)
        block = int(weights.block[0]), int(weights.block[1])
        sums = block_sums(dequantized.reshape(codes.shape) * values, block)
        is_preshuffled = isinstance(weights.scales, PreshuffledScales)
        return {"scales": sums.swapaxes(-1, -2) if is_preshuffled else sums}
    group_size, bits = packing(weights)
    groups = dequantized.reshape(*weights.scales.shape, group_size)
    values = integer_codes(codes, bits).reshape(groups.shape)
    return {"scales": (groups * values).sum(-1), "biases": groups.sum(-1)}
