"""FP8 codes with a scale for each block, group, row or tensor.

DeepSeek, Qwen and transformers call the scale `weight_scale_inv`, and compressed-tensors and
ModelOpt `weight_scale`. All multiply by it.
"""

import math

import mlx.core as mx

from mlx_moe._checkpoints.matrix import Matrix, Stored
from mlx_moe._checkpoints.schemes import weight_schemes
from mlx_moe._weights import ExpertWeights


def read(stored: Stored) -> Matrix | None:
    # MLX saves FP8 codes as plain bytes.
    part = "weight_scale_inv" if "weight_scale_inv" in stored else "weight_scale"
    if stored.dtype("weight") != "F8_E4M3" and part != "weight_scale_inv":
        return None
    if stored.dtype("weight") not in ("F8_E4M3", "U8"):
        raise stored.unreadable(f"block scales beside {stored.dtype('weight')} codes")
    codes, scales = stored["weight"], stored[part]
    tensors = {"weight": stored.tensors["weight"], "scales": stored.tensors[part]}
    *batch, height, width = codes.shape
    if scales.size == 1:
        scales = mx.broadcast_to(scales.reshape(()), (*batch, 1, 1))
    elif scales.ndim < codes.ndim and scales.shape in (tuple(batch), (*batch, height)):
        scales = scales.reshape(*batch, -1, 1)
    block = _block(stored, part, codes.shape, scales.shape)
    is_exponent = stored.dtype(part) in ("F8_E8M0", "U8")
    if is_exponent and block == (1, 32) and width % 32 == 0:
        packed = ExpertWeights(codes.view(mx.uint32), scales, group_size=32, bits=8, mode="mxfp8")
        return Matrix(packed, tensors)
    if not is_exponent and not mx.issubdtype(scales.dtype, mx.floating):
        raise stored.unreadable(f"{stored.dtype(part)} scales")
    scales = _powers_of_two(scales) if is_exponent else scales.astype(mx.float32)
    return Matrix(ExpertWeights(codes, scales, mode="fp8", block=block), tensors)


def _powers_of_two(exponents: mx.array) -> mx.array:
    table = [2.0 ** (exponent - 127) for exponent in range(255)]
    return mx.array([*table, math.nan])[exponents]


def _block(
    stored: Stored, part: str, shape: tuple[int, ...], counts: tuple[int, ...]
) -> tuple[int, int]:
    """A short last block hides the size, so the config comes first."""
    *batch, height, width = shape
    declared = [stored.settings.get("weight_block_size")]
    for scheme in weight_schemes(stored.settings):
        declared += [scheme.get("block_structure"), (1, scheme.get("group_size") or width)]
    blocks = [(int(block[0]), int(block[1])) for block in declared if block]
    # A saved model may have a scale for each row of a block.
    blocks += [(1, columns) for _, columns in blocks]
    needed = [(*batch, -(-height // rows), -(-width // columns)) for rows, columns in blocks]
    for rows, columns in [*blocks, (1, width), (height, width), (height, 1)]:
        if counts == (*batch, -(-height // rows), -(-width // columns)):
            return min(rows, height), min(columns, width)
    raise stored.misshapen(part, needed[0] if needed else "a scale for each row, or just one")
