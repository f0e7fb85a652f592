"""What the integer layouts share. All hold scale * (code - zero), with unsigned codes."""

import math

import mlx.core as mx
import numpy as np

from mlx_moe._checkpoints.matrix import Stored
from mlx_moe._weights import ExpertWeights


def unpacked(words: mx.array, bits: int) -> mx.array:
    """The codes along the last axis, which is one little-endian stream of bits."""
    data = mx.contiguous(words).view(mx.uint8)
    if 8 % bits == 0:
        shifts = mx.arange(0, 8, bits, dtype=mx.uint8)
        return mx.flatten((data[..., None] >> shifts) & (2**bits - 1), -2)
    stream = unpacked(data, 1)
    stream = mx.unflatten(stream[..., : stream.shape[-1] // bits * bits], -1, (-1, bits))
    return (stream << mx.arange(bits, dtype=mx.uint8)).sum(-1)


def affine(
    stored: Stored, codes: mx.array, bits: int, scales: mx.array, zeros: mx.array | None
) -> ExpertWeights:
    """`codes` is packed [..., N, K], and the others are [..., N, groups].

    Without `zeros`, the zero is the middle code.
    """
    width = codes.shape[-1] * 32 // bits
    stored_size = stored.settings.get("group_size") or 0
    if stored_size <= 0 or -(-width // stored_size) != scales.shape[-1]:
        stored_size = width // scales.shape[-1]
    group_size = math.gcd(stored_size, width, 128)
    if group_size < 32 or bits == 7:
        raise stored.unreadable(f"rows of {width} {bits}-bit codes in groups of {stored_size}")
    if zeros is None:
        biases = scales * -(2 ** (bits - 1))
    else:
        # In 16 bits this product would be a second rounding.
        scales = scales.astype(mx.float32)
        biases = -scales * zeros.astype(mx.float32)
    if stored_size != group_size:
        groups = mx.arange(width // group_size) * group_size // stored_size
        scales, biases = scales[..., groups], biases[..., groups]
    return ExpertWeights(codes, scales, biases, group_size=group_size, bits=bits)


def check_order(stored: Stored, part: str) -> None:
    """Reads the table that gives each input's group, if there is one."""
    if part not in stored:
        return
    tensor = stored.tensors[part]
    kind = np.dtype(f"<i{tensor.nbytes // math.prod(tensor.shape)}")
    groups = np.fromfile(tensor.file, kind, math.prod(tensor.shape), offset=tensor.offset)
    if (np.diff(groups.reshape(tensor.shape)) < 0).any():
        raise stored.unreadable("reordered groups (desc_act, or actorder)")
