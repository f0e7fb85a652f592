"""compressed-tensors' integers: signed bytes, or packed along K with half their range added."""

import mlx.core as mx

from mlx_moe._checkpoints.matrix import Matrix, Stored
from mlx_moe._checkpoints.readers.integers import affine, check_order, unpacked
from mlx_moe._checkpoints.schemes import weight_schemes


def read(stored: Stored) -> Matrix | None:
    is_packed = stored.dtype("weight_packed") == "I32"
    if not is_packed and stored.dtype("weight") != "I8":
        return None
    check_order(stored, "weight_g_idx")
    part = "weight_packed" if is_packed else "weight"
    codes, scales = stored[part], stored["weight_scale"]
    rows = codes.shape[:-1]
    if scales.size == 1:
        scales = mx.broadcast_to(scales.reshape(()), (*rows, 1))
    if scales.shape[:-1] != rows:
        raise stored.misshapen("weight_scale", f"a row for each of {rows}")
    if not is_packed and codes.shape[-1] % 32:
        raise stored.unreadable(f"rows of {codes.shape[-1]} codes")
    bits = _bits(stored, codes.shape[-1], scales.shape[-1]) if is_packed else 8
    codes = (
        codes.view(mx.uint32)
        if is_packed
        else codes.view(mx.uint32) ^ mx.array(0x80808080, mx.uint32)
    )

    zeros = None
    is_symmetric = all(scheme.get("symmetric", True) for scheme in weight_schemes(stored.settings))
    if not is_symmetric and stored.dtype("weight_zero_point") == "I32":
        # These are packed along N.
        shape = (*rows[:-1], -(-rows[-1] * bits // 32), scales.shape[-1])
        packed = stored.shaped("weight_zero_point", *shape).swapaxes(-1, -2)
        zeros = unpacked(packed, bits)[..., : rows[-1]].swapaxes(-1, -2)
    elif not is_symmetric and "weight_zero_point" in stored:
        signed = stored.shaped("weight_zero_point", *stored["weight_scale"].shape)
        zeros = signed.astype(mx.float32) + 2 ** (bits - 1)
    tensors = {"weight": stored.tensors[part], "scales": stored.tensors["weight_scale"]}
    return Matrix(affine(stored, codes, bits, scales, zeros), tensors, is_verbatim=is_packed)


def _bits(stored: Stored, words: int, groups: int) -> int:
    """A checkpoint can mix widths, so this follows from the row's length."""
    if "weight_shape" not in stored:
        raise stored.unreadable("packed codes but no weight_shape")
    width = int(stored["weight_shape"].flatten()[-1])
    if width <= 0 or width % 32 or words * 32 % width or width % groups or words * 32 > 8 * width:
        raise stored.unreadable(f"rows of {width} codes in {words} words and {groups} groups")
    return words * 32 // width
