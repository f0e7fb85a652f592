"""NVFP4 and MXFP4: two e2m1 codes in a byte, the first in its low half, as in MLX."""

import mlx.core as mx

from mlx_moe._checkpoints.matrix import Matrix, Stored
from mlx_moe._weights import GLOBAL_SCALE_UNIT, ExpertWeights

_FORMATS = {"F8_E4M3": ("nvfp4", 16), "F8_E8M0": ("mxfp4", 32), "U8": ("mxfp4", 32)}


def read(stored: Stored) -> Matrix | None:
    part = "weight_packed" if "weight_packed" in stored else "weight"
    if stored.dtype(part) != "U8" or stored.dtype("weight_scale") not in _FORMATS:
        return None
    mode, group_size = _FORMATS[stored.tensors["weight_scale"].dtype]
    *rows, width = stored[part].shape
    if 2 * width % group_size:
        raise stored.misshapen(part, f"rows of whole groups of {group_size}")
    scales = stored.shaped("weight_scale", *rows, 2 * width // group_size)
    codes = stored[part].view(mx.uint32)
    weights = ExpertWeights(codes, scales, group_size=group_size, bits=4, mode=mode)
    tensors = {"weight": stored.tensors[part], "scales": stored.tensors["weight_scale"]}
    for name in filter(stored.__contains__, ("weight_scale_2", "weight_global_scale")):
        factor, batch = stored[name].astype(mx.float32), tuple(rows[:-1])
        if factor.size != 1 and not (batch and factor.size == factor.shape[0] == batch[0]):
            raise stored.misshapen(name, "one number for each matrix")
        factor = mx.broadcast_to(factor.reshape(batch if factor.size > 1 else ()), batch)
        # ModelOpt multiplies by its factor, and compressed-tensors divides.
        is_factor = name == "weight_scale_2"
        weights.global_scale = GLOBAL_SCALE_UNIT * (factor if is_factor else 1 / factor)
        tensors["global_scale"] = stored.tensors[name]
    return Matrix(weights, tensors)
