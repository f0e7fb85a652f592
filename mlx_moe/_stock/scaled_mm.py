"""The product of block-scaled FP8 matrices."""

import mlx.core as mx

from mlx_moe._blocks import Block
from mlx_moe._stock.casts import cast_back
from mlx_moe._stock.products import dequantized_fp8, gather_qmm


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
    # On the CPU, only float32 has a fast product.
    is_narrow = dtype == mx.bfloat16 and mx.default_device() == mx.gpu
    if a_scales is None or a_block is None:
        x = a.astype(mx.bfloat16 if is_narrow and a.dtype == dtype else mx.float32)
    else:
        x = cast_back(a, a_scales, a_block, mx.bfloat16 if is_narrow else mx.float32)[0]
    fields = (b, b_scales, None, None, None, "fp8", None, None, b_block, preshuffled)
    if indices is None:
        return [(x @ dequantized_fp8(fields, x.dtype).T).astype(dtype)]
    return [gather_qmm(x[:, None], fields, None, indices, True)[0].squeeze(1).astype(dtype)]
