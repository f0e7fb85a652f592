"""MLX's own layout, which a loaded model is saved in."""

import mlx.core as mx

from mlx_moe._checkpoints.matrix import Matrix, Stored
from mlx_moe._weights import ExpertWeights


def read(stored: Stored) -> Matrix | None:
    if stored.dtype("weight") != "U32":
        return None
    arrays = {part: stored[part] for part in stored.tensors}
    codes, scales = stored["weight"], stored["scales"]
    # Only the model knows a row's length, without which the bits are in doubt.
    width = stored.settings["widths"][stored.name]
    bits, group_size = codes.shape[-1] * 32 // width, width // scales.shape[-1]
    mode = "affine" if scales.dtype != mx.uint8 else "nvfp4" if group_size == 16 else f"mxfp{bits}"
    weights = ExpertWeights(codes, scales, arrays.get("biases"), group_size=group_size, bits=bits)
    weights.mode, weights.global_scale = mode, arrays.get("global_scale")
    return Matrix(weights, stored.tensors)
