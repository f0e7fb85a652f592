"""A projection's weights, for all experts."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._blocks import Block, PreshuffledScales, unwrapped


class Packing(NamedTuple):
    group_size: int
    bits: int


# Each mode's packing. Affine's is only a default, and FP8's group follows from its block.
MODES = {m.name: Packing(m.group_size, m.bits) for m in _ext.modes() if m.is_quantized}
FLOAT_TYPES = (mx.bfloat16, mx.float16, mx.float32)

# nvfp4's global scale is in units of the largest code times the largest scale.
GLOBAL_SCALE_UNIT = 6 * 448

_ARRAY_FIELDS = ("weight", "scales", "biases", "bias", "global_scale")


class LoRA(NamedTuple):
    """Adds `scale * b[e] @ a[e] @ x` to a projection. `a` is [E, rank, K] and `b` [E, N, rank]."""

    a: mx.array
    b: mx.array
    scale: float = 1.0


@dataclass(slots=True, eq=False)
class ExpertWeights:
    """Arrays in MLX's own layout, held by reference. The op that takes them validates them.

    `weight` is [E, N, K * bits / 32], `scales` and `biases` are [E, N, K / group_size], `bias` is
    [E, N] and `global_scale` is [E]. `group_size` and `bits` follow from the shapes when None.

    With no `scales`, `weight` is unquantized: float16, bfloat16 or float32 [E, N, K].

    With `mode="fp8"`, `weight` is e4m3 codes, as uint8 [E, N, K]. `block` is the rows and columns
    that share a scale, and `scales` is float32 [E, ceil(N / rows), ceil(K / columns)].
    """

    weight: mx.array
    scales: Any = None  # An array, or with FP8 also PreshuffledScales.
    biases: mx.array | None = None
    _: KW_ONLY
    group_size: int | None = None
    bits: int | None = None
    mode: str = "affine"
    bias: mx.array | None = None
    global_scale: mx.array | None = None
    block: Block | None = None
    lora: LoRA | None = None

    @classmethod
    def from_module(cls, layer: Any) -> "ExpertWeights":
        """The weights of a layer such as mlx-lm's `SwitchLinear` or `QuantizedSwitchLinear`."""
        if not hasattr(layer, "get") or "weight" not in layer:
            raise ValueError(f"layer is a {type(layer).__name__} with no weight, but needs one")
        return weights_of(layer)


# For the paths that every token takes, where `__init__` would cost as much as filling the fields.
blank_weights = partial(object.__new__, ExpertWeights)


def weights_of(layer: Any) -> ExpertWeights:
    """`from_module` for a layer that is known to be one."""
    weights, get = blank_weights(), layer.get
    weights.weight = layer["weight"]
    weights.scales = scales = get("scales")
    weights.biases = get("biases")
    if scales is None:
        weights.group_size, weights.bits, weights.mode = None, None, "affine"
    else:
        weights.group_size, weights.bits, weights.mode = layer.group_size, layer.bits, layer.mode
    weights.bias = get("bias")
    weights.global_scale = get("global_scale")
    weights.block = weights.lora = None
    return weights


def named_arrays(weights: ExpertWeights, prefix: str = "") -> dict[str, mx.array]:
    """The arrays that are present, each under `prefix` and its field's name."""
    given = {prefix + name: unwrapped(getattr(weights, name))[0] for name in _ARRAY_FIELDS}
    if weights.lora is not None:
        given |= {f"{prefix}lora.a": weights.lora.a, f"{prefix}lora.b": weights.lora.b}
    return {name: array for name, array in given.items() if array is not None}


def with_arrays(
    weights: ExpertWeights, arrays: dict[str, mx.array], prefix: str = ""
) -> ExpertWeights:
    """The same format around other arrays, named as `named_arrays` names them."""
    fields: dict[str, Any] = {name: arrays.get(prefix + name) for name in _ARRAY_FIELDS}
    if isinstance(weights.scales, PreshuffledScales):
        fields["scales"] = PreshuffledScales(fields["scales"])
    if weights.lora is not None:
        fields["lora"] = weights.lora._replace(
            a=arrays[f"{prefix}lora.a"], b=arrays[f"{prefix}lora.b"]
        )
    return replace(weights, **fields)


def packing(weights: ExpertWeights, k: int | None = None) -> Packing:
    """That of validated weights, whose rows hold `k` codes if that is known."""
    if weights.scales is None:
        return Packing(1, 8 * weights.weight.itemsize)
    default = MODES[weights.mode]
    if weights.block is not None:
        # The kernels take a power of two that divides the block.
        width = int(weights.block[1])
        return (
            Packing(width & -width, default.bits) if width < weights.weight.shape[-1] else default
        )
    if k and weights.mode == "affine":
        return Packing(k // weights.scales.shape[-1], weights.weight.shape[-1] * 32 // k)
    return Packing(int(weights.group_size or default.group_size), int(weights.bits or default.bits))


def row_length(weights: ExpertWeights) -> int:
    """The count of weights in a row, which is K when they are transposed."""
    return weights.weight.shape[-1] * weights.weight.itemsize * 8 // packing(weights).bits


def resolved(weights: ExpertWeights, k: int) -> ExpertWeights:
    """With the group size and bits that rows of `k` codes imply."""
    if weights.block is not None or weights.scales is None:
        return weights
    group_size, bits = packing(weights, k)
    return replace(weights, group_size=group_size, bits=bits)
