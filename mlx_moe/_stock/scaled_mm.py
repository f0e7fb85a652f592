"""The matmul of block-scaled FP8 matrices."""

import mlx.core as mx

from mlx_moe import _graph
from mlx_moe._blocks import Block, PreshuffledScales
from mlx_moe._stock.casts import cast_back
from mlx_moe._stock.matmuls import dequantized_fp8, gather_qmm
from mlx_moe._weights import ExpertWeights


def scaled_mm(
    a: mx.array,
    a_scales: mx.array | None,
    a_block: Block | None,
    b: mx.array,
    b_scales: mx.array,
    b_block: Block,
    preshuffled: bool,
    indices: mx.array | None,
    dtype: mx.Dtype,
) -> list[mx.array]:
    # On the CPU, only float32 has a fast matmul.
    is_narrow = dtype == mx.bfloat16 and _graph.is_on_gpu()
    if a_scales is None or a_block is None:
        x = a.astype(mx.bfloat16 if is_narrow and a.dtype == dtype else mx.float32)
    else:
        x = cast_back(a, a_scales, a_block, mx.bfloat16 if is_narrow else mx.float32)[0]
    scales = PreshuffledScales(b_scales) if preshuffled else b_scales
    weights = ExpertWeights(b, scales, mode="fp8", block=b_block)
    if indices is None:
        return [(x @ dequantized_fp8(weights, x.dtype).T).astype(dtype)]
    return [gather_qmm(x[:, None], weights, None, indices, True)[0].squeeze(1).astype(dtype)]
