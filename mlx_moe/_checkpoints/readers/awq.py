"""AWQ's "gemm" layout: [K, N] 4-bit codes, packed along N with the even ones of each word first."""

import mlx.core as mx

from mlx_moe._checkpoints.matrix import Matrix, Stored
from mlx_moe._checkpoints.readers.integers import affine, unpacked


def _transposed(words: mx.array) -> mx.array:
    return unpacked(words, 4).reshape(len(words), -1, 2, 4).transpose(1, 3, 2, 0).flatten(0, 2)


def read(stored: Stored) -> Matrix | None:
    if "qweight" not in stored or stored.settings.get("quant_method") != "awq":
        return None
    if stored["qweight"].ndim != 2 or len(stored["qweight"]) % 32:
        raise stored.misshapen("qweight", "two axes, and whole groups")
    width, words = stored["qweight"].shape
    size = stored.settings.get("group_size", 128)
    groups = -(-width // size) if size > 0 else 1
    scales = stored.shaped("scales", groups, 8 * words).T
    zeros = _transposed(stored.shaped("qzeros", groups, words))
    codes = _transposed(stored["qweight"])
    packed = mx.contiguous(codes[:, ::2] | (codes[:, 1::2] << 4)).view(mx.uint32)
    tensors = {"weight": stored.tensors["qweight"], "scales": stored.tensors["scales"]}
    return Matrix(affine(stored, packed, 4, scales, zeros), tensors, is_verbatim=False)
