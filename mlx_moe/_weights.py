"""A projection's quantized weights, for all experts."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import mlx.core as mx

from mlx_moe._blocks import Block, checked_block, unwrapped

# What the extension takes: the fields of ExpertWeights in order, then `preshuffled`.
Fields = tuple[
    mx.array,
    mx.array,
    mx.array | None,
    int | None,
    int | None,
    str,
    mx.array | None,
    mx.array | None,
    Block | None,
    bool,
]

_DEFAULT_FORMATS = {"affine": (64, 4), "mxfp4": (32, 4), "mxfp8": (32, 8), "nvfp4": (16, 4)}


@dataclass(slots=True, eq=False)
class ExpertWeights:
    """Arrays in MLX's own layout, held by reference. The op that takes them validates them.

    `weight` is [E, N, K * bits / 32], `scales` and `biases` are [E, N, K / group_size], `bias` is
    [E, N] and `global_scale` is [E]. `group_size` and `bits` follow from the shapes when None.

    With `mode="fp8"`, `weight` is e4m3 codes, as uint8 [E, N, K]. `block` is the rows and columns
    that share a scale, and `scales` is float32 [E, ceil(N / rows), ceil(K / columns)].
    """

    weight: mx.array
    scales: Any  # An array, or with FP8 also PreshuffledScales.
    biases: mx.array | None = None
    _: KW_ONLY
    group_size: int | None = None
    bits: int | None = None
    mode: str = "affine"
    bias: mx.array | None = None
    global_scale: mx.array | None = None
    block: Block | None = None

    @classmethod
    def from_module(cls, layer: Any) -> "ExpertWeights":
        """The weights of a layer such as mlx-lm's `QuantizedSwitchLinear`."""
        if not hasattr(layer, "get") or "scales" not in layer:
            raise ValueError(
                f"layer is a {type(layer).__name__} with no scales, but needs to be quantized"
            )
        weight, scales, biases, group_size, bits, mode, bias, global_scale, *_ = fields_of(layer)
        return cls(
            weight,
            scales,
            biases,
            group_size=group_size,
            bits=bits,
            mode=mode,
            bias=bias,
            global_scale=global_scale,
        )

    def fields(self) -> Fields:
        scales, preshuffled = unwrapped(self.scales)
        return (
            self.weight,
            scales,
            self.biases,
            self.group_size,
            self.bits,
            self.mode,
            self.bias,
            self.global_scale,
            None if self.block is None else checked_block("ExpertWeights", "block", self.block),
            preshuffled,
        )


def fields_of(layer: Any) -> Fields:
    """The fields of a layer such as mlx-lm's `QuantizedSwitchLinear`."""
    get = layer.get
    return (
        layer["weight"],
        layer["scales"],
        get("biases"),
        layer.group_size,
        layer.bits,
        layer.mode,
        get("bias"),
        get("global_scale"),
        None,
        False,
    )


def fp8_group(block: Block, length: int) -> int:
    """The group size that the kernels take for this block: a power of two that divides it."""
    return block[1] & -block[1] if block[1] < length else 128


def resolved_format(fields: Fields, length: int | None) -> tuple[int, int]:
    """The group size and bits of validated weights whose lines hold `length` codes, if known."""
    weight, scales, _, group_size, bits, mode, *_ = fields
    if fields[8] is not None:
        return fp8_group(fields[8], weight.shape[-1]), 8
    if length and mode == "affine":
        return length // scales.shape[-1], weight.shape[-1] * 32 // length
    return group_size or _DEFAULT_FORMATS[mode][0], bits or _DEFAULT_FORMATS[mode][1]
