"""Blocks of FP8 codes, and the layouts of their scales."""

from numbers import Integral
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_moe._engines import Stream

# The rows and columns that share a scale.
Block = tuple[int, int]


class PreshuffledScales(NamedTuple):
    """Weight scales as [..., ceil(K / gK), ceil(N / gN)].

    They have a type of their own, since a square array would not show which layout it is in.
    """

    by_group: mx.array


def preshuffle_scales(scales: mx.array, *, stream: Stream = None) -> PreshuffledScales:
    """Reorders weight scales, once, so that those of a tile's columns are adjacent.

    `scaled_mm` and `ExpertWeights` take the result in place of `scales`, with the same results.
    """
    if not isinstance(scales, mx.array):
        raise ValueError(
            f"preshuffle_scales: scales is a {type(scales).__name__}, but needs to be an mx.array"
        )
    if scales.ndim < 2 or scales.dtype != mx.float32:
        raise ValueError(
            f"preshuffle_scales: scales has shape {scales.shape} and type {scales.dtype}, but needs"
            " float32 of shape (..., ceil(N / gN), ceil(K / gK))"
        )
    return PreshuffledScales(mx.contiguous(scales.swapaxes(-1, -2, stream=stream), stream=stream))


def unwrapped(scales: mx.array | PreshuffledScales) -> tuple[mx.array, bool]:
    """The array, and whether it is preshuffled."""
    return (scales.by_group, True) if isinstance(scales, PreshuffledScales) else (scales, False)


def checked_size(op: str, name: str, size: Any) -> int:
    if not _is_size(size):
        raise ValueError(f"{op}: {name} is {size!r}, but needs to be an integer of 1 or more")
    return int(size)


def checked_block(op: str, name: str, block: Any) -> Block:
    if isinstance(block, (tuple, list)) and len(block) == 2:
        rows, columns = block
        if _is_size(rows) and _is_size(columns):
            return int(rows), int(columns)
    raise ValueError(f"{op}: {name} is {block!r}, but needs to be two integers of 1 or more")


def _is_size(size: Any) -> bool:
    if type(size) is int:
        return 1 <= size < 2**63
    return isinstance(size, Integral) and not isinstance(size, bool) and _is_size(int(size))


def block_counts(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    """The shape of the scales, for codes of this shape."""
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
