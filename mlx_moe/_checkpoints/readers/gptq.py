"""GPTQ: the transpose of MLX's words, with zeros that are packed along N."""

import mlx.core as mx

from mlx_moe._checkpoints.matrix import Matrix, Stored
from mlx_moe._checkpoints.readers.integers import affine, check_order, unpacked


def read(stored: Stored) -> Matrix | None:
    settings = stored.settings
    if stored.dtype("qweight") != "I32" or settings.get("quant_method") != "gptq":
        return None
    check_order(stored, "g_idx")
    if stored["qweight"].ndim != 2:
        raise stored.misshapen("qweight", "two axes")
    (words, height), groups = stored["qweight"].shape, len(stored["scales"])
    scales = stored.shaped("scales", groups, height).T
    # A checkpoint can mix widths.
    bits = max(1, stored["qzeros"].shape[-1] * 32 // height)
    packed = stored.shaped("qzeros", groups, height * bits // 32).view(mx.uint32)
    if bits not in (2, 3, 4, 8) or words % bits:
        raise stored.unreadable(f"{bits}-bit codes in rows of {words} words")

    if settings.get("sym") and not settings.get("dynamic"):
        zeros = None
    elif (settings.get("checkpoint_format") or settings.get("format")) == "gptq_v2":
        zeros = unpacked(packed, bits).T
    elif bits == 3:
        zeros = (unpacked(packed, bits).T + 1) & 7
    else:
        # The first version stores each zero less one, which borrows from the next in its word.
        zeros = unpacked(packed + mx.array((2**32 - 1) // (2**bits - 1), mx.uint32), bits).T
    codes = stored["qweight"].view(mx.uint32).T
    tensors = {"weight": stored.tensors["qweight"], "scales": stored.tensors["scales"]}
    return Matrix(affine(stored, codes, bits, scales, zeros), tensors, is_verbatim=False)
