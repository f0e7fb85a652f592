"""Every op in plain NumPy.

Each function has its op's signature, less `stream`. It takes MLX or NumPy arrays, and returns NumPy
arrays, with sums in float64.
"""

from mlx_moe.reference.activations import activate
from mlx_moe.reference.arrays import rounded, to_numpy
from mlx_moe.reference.casts import (
    cast_back,
    per_block_cast,
    per_channel_cast,
    per_token_cast,
    to_e4m3,
)
from mlx_moe.reference.formats import dequantize
from mlx_moe.reference.matmuls import expert_mlp, gather_mm, gather_qmm, scaled_mm
from mlx_moe.reference.permute import permute, unpermute
from mlx_moe.reference.route import route
from mlx_moe.reference.sort import align_block_size, sort_chunks, sort_experts, sort_mask

__all__ = [
    "activate",
    "align_block_size",
    "cast_back",
    "dequantize",
    "expert_mlp",
    "gather_mm",
    "gather_qmm",
    "per_block_cast",
    "per_channel_cast",
    "per_token_cast",
    "permute",
    "rounded",
    "route",
    "scaled_mm",
    "sort_chunks",
    "sort_experts",
    "sort_mask",
    "to_e4m3",
    "to_numpy",
    "unpermute",
]
