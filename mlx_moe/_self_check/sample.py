"""Small random problems. NumPy makes them, which involves no stream and no random state of MLX."""

from dataclasses import replace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_moe import _ext
from mlx_moe._blocks import Block, PreshuffledScales, block_counts
from mlx_moe._weights import (
    FLOAT_TYPES,
    GLOBAL_SCALE_UNIT,
    ExpertWeights,
    LoRA,
    named_arrays,
    packing,
    with_arrays,
)
from mlx_moe.reference.arrays import Array

Arguments = tuple[Any, ...]


class Sample(NamedTuple):
    op: str
    arguments: Arguments
    plan: _ext.Plan | None = None


class Draws:
    """The same on every machine, so that a sample which passes in the simulator is a fair one."""

    def __init__(self) -> None:
        # Unlike NumPy's newer generators, this one promises never to change its numbers.
        self.random = np.random.RandomState(0)

    def normal(self, *shape: int, dtype: mx.Dtype) -> mx.array:
        return array(self.random.standard_normal(shape), dtype)

    def ids(self, *shape: int, bound: int) -> Array:
        """Some are out of range, at both ends, and half are the same."""
        drawn = self.random.randint(-1, 2 * bound + 2, shape)
        return np.where(drawn > bound, 1, drawn)

    def bytes(self, *shape: int) -> Array:
        return np.frombuffer(self.random.bytes(int(np.prod(shape))), np.uint8).reshape(shape)

    def e4m3(self, *shape: int) -> Array:
        """Any finite codes. Their root mean square is about 100."""
        codes = self.bytes(*shape)
        return np.where(codes & 0x7F == 0x7F, 0, codes).astype(np.uint8)

    def fp8(self, shape: tuple[int, ...], block: Block, size: float) -> tuple[mx.array, Array]:
        """Codes, and unrelated powers of two as scales, for values near `size`."""
        shifts = self.random.randint(-1, 2, block_counts(shape, block)) + _log2(size / 128)
        return mx.array(self.e4m3(*shape)), np.exp2(shifts).astype(np.float32)

    def weights(
        self, like: ExpertWeights, shape: tuple[int, ...], size: float, *, is_full: bool
    ) -> ExpertWeights:
        """Values near `size` in the same format. Full ones are views, with every optional array."""
        if like.scales is None:
            values = (self.bytes(*shape).astype(np.float32) - 127.5) * (size / 74)
            made = ExpertWeights(array(values, like.weight.dtype))
        elif like.block is not None:
            made = self._in_blocks(like, shape, size, is_full)
        else:
            made = self._in_groups(like, shape, size, is_full)
        lora = like.lora and self._lora(like.lora, shape, size)
        if not is_full:
            return replace(made, lora=lora)
        dtype = FLOAT_TYPES[self.random.randint(3)] if like.bias is None else like.bias.dtype
        made.bias = self.normal(*shape[:-1], dtype=dtype)
        if like.block is not None:
            return replace(made, lora=lora)
        arrays = named_arrays(made)
        views = {name: _every_other_row(own) for name, own in arrays.items() if own.ndim > 1}
        return replace(with_arrays(made, arrays | views), lora=lora)

    def _lora(self, like: LoRA, shape: tuple[int, ...], size: float) -> LoRA:
        """Its term is about as large as the projection."""
        (experts, n, k), rank, scale = shape, like.a.shape[1], self.random.uniform(2, 4)
        a = self.random.standard_normal((experts, rank, k)) * size
        b = self.random.standard_normal((experts, n, rank)) * rank**-0.5 / scale
        return LoRA(array(a, like.a.dtype), array(b, like.b.dtype), scale)

    def _in_blocks(
        self, like: ExpertWeights, shape: tuple[int, ...], size: float, is_full: bool
    ) -> ExpertWeights:
        # Its kernel also serves a block that covers a row, if its group is the default.
        group_size = packing(like).group_size
        block = (2, group_size) if is_full or group_size != 128 else (128, shape[-1])
        codes, scales = self.fp8(shape, block, size)
        by_group = PreshuffledScales(mx.array(np.ascontiguousarray(scales.swapaxes(-1, -2))))
        return ExpertWeights(
            codes, by_group if is_full else mx.array(scales), mode=like.mode, block=block
        )

    def _in_groups(
        self, like: ExpertWeights, shape: tuple[int, ...], size: float, is_full: bool
    ) -> ExpertWeights:
        group_size, bits = packing(like)
        groups = (*shape[:-1], shape[-1] // group_size)
        codes = (self.e4m3 if like.mode == "mxfp8" else self.bytes)(
            *shape[:-1], shape[-1] * bits // 8
        )
        made = ExpertWeights(
            mx.array(codes.view(np.uint32)), group_size=group_size, bits=bits, mode=like.mode
        )
        if like.biases is not None:
            dtype = mx.result_type(like.scales, like.biases)
            scales = self.random.uniform(2, 4, groups) * self.random.choice([-1, 1], groups) * size
            made.scales = array(scales / (2**bits - 1), dtype)
            made.biases = array(scales * self.random.uniform(-0.6, -0.4, groups), dtype)
        elif like.mode == "nvfp4":
            # An e4m3 code goes up by 8 for each power of two, and 0x38 is 1.
            middle = 0x38 + 8 * (0 if is_full else max(-5, _log2(size / 3)))
            made.scales = array(self.random.randint(middle - 8, middle + 8, groups), mx.uint8)
            if is_full:
                factors = self.random.uniform(0.5, 1.5, shape[:-2]) * GLOBAL_SCALE_UNIT
                made.global_scale = array(factors * size / 3, mx.float32)
        else:
            middle = 127 + _log2(size / (3 if bits == 4 else 128))
            made.scales = array(self.random.randint(middle - 1, middle + 2, groups), mx.uint8)
        return made


def _every_other_row(stack: mx.array) -> mx.array:
    """The same values, as the odd rows of a stack with twice as many."""
    zeros = mx.zeros_like(stack, stream=mx.cpu)
    pairs = mx.split(mx.stack([zeros, stack], axis=2, stream=mx.cpu), 2, axis=2, stream=mx.cpu)
    view = pairs[1].squeeze(2, stream=mx.cpu)
    mx.eval(view)
    return view


def array(values: Any, dtype: mx.Dtype = mx.int32) -> mx.array:
    return mx.array(np.asarray(values), dtype)


def _log2(value: float) -> int:
    return round(float(np.log2(value)))
