"""Sorts a checkpoint's tensors into quantized matrices, plain arrays, and those we do not apply."""

import re
from collections import defaultdict
from dataclasses import dataclass

import mlx.core as mx

from mlx_moe._checkpoints.files import CheckpointError, Tensor
from mlx_moe._checkpoints.matrix import CONVERT, Matrix, Stored
from mlx_moe._checkpoints.readers import READERS
from mlx_moe._checkpoints.schemes import Settings

# Stacked experts have no ".weight", so their parts follow an underscore.
_PART = re.compile(
    r"(?P<stem>.+?)(?P<joint>[._])(?P<part>weight_(?:scale_inv|scale_2|global_scale|scale|packed"
    r"|shape|zero_point|g_idx)|scale_inv|pre_quant_scale|global_scale"
    r"|(?<=\.)(?:weight|qweight|qzeros|g_idx|scales|biases))"
)
_ACTIVATION_SCALE = re.compile(
    r".+?[._]((?:input|output|activation)_(?:global_scale|scale_ub|scale|zero_point)"
    r"|(?<=\.)[qkv]_(?:scale|zero_point)|kv_scale)"
)
_LOADABLE = re.compile(r"B?F(16|32|64)|[IU]\d+|BOOL|F8_E4M3|F8_E8M0")


@dataclass
class Contents:
    """By the names that an unquantized checkpoint would have."""

    matrices: dict[str, Matrix]
    plain: dict[str, mx.array]
    # Tensors that only quantize activations, with the ends of their names.
    activation_scales: dict[str, str]


def has_its_own_layout(tensors: dict[str, Tensor]) -> bool:
    """DeepSeek-V4 and its like, whose `scale` tensors only their architecture's code can place."""
    return any(
        tensor.dtype in ("F8_E4M3", "I8") and f"{name.removesuffix('.weight')}.scale" in tensors
        for name, tensor in tensors.items()
    )


def contents_of(tensors: dict[str, Tensor], settings: Settings) -> Contents:
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    names, activation_scales = {}, {}
    for name, tensor in tensors.items():
        if not _LOADABLE.fullmatch(tensor.dtype):
            raise CheckpointError(f"{name} is in {tensor.dtype}, which cannot be read. {CONVERT}")
        if (match := _ACTIVATION_SCALE.fullmatch(name)) and not tensor.is_converted:
            activation_scales[name] = match[1]
        elif match := _PART.fullmatch(name):
            stem, part = match["stem"], match["part"]
            groups[stem]["weight_scale_inv" if part == "scale_inv" else part] = tensor
            names[stem] = stem if match["joint"] == "_" else f"{stem}.weight"
        else:
            groups[name]["weight"] = tensor

    arrays: dict[str, mx.array] = {}
    for file in dict.fromkeys(tensor.file for tensor in tensors.values()):
        arrays.update(mx.load(str(file)))  # type: ignore[arg-type]
    contents = Contents({}, {name: arrays[name] for name in activation_scales}, activation_scales)
    for stem, parts in groups.items():
        name = parts["weight"].name if "weight" in parts else names[stem]
        stored = Stored(name, parts, arrays, settings)
        if _is_quantized(stored):
            contents.matrices[name] = _read(stored)
        else:
            contents.plain |= {tensor.name: arrays[tensor.name] for tensor in parts.values()}
    return contents


def _is_quantized(stored: Stored) -> bool:
    kind = stored.dtype("weight")
    has_scales = kind in ("I8", "U8", "U32") and len(stored.tensors) > 1
    return kind == "F8_E4M3" or has_scales or "weight_packed" in stored or "qweight" in stored


def _read(stored: Stored) -> Matrix:
    if "pre_quant_scale" in stored:
        raise stored.unreadable("a scale for each input (ModelOpt's AWQ)")
    for part in filter(stored.__contains__, ("weight", "weight_packed")):
        if stored[part].ndim not in (2, 3):
            raise stored.misshapen(part, "two or three axes")
    for reader in READERS:
        if matrix := reader(stored):
            return matrix
    parts = ", ".join(f"{part} in {tensor.dtype}" for part, tensor in stored.tensors.items())
    raise stored.unreadable(parts)
