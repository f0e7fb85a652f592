"""Fills a model from a checkpoint in its publisher's layout. Nothing is read until it is used."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_unflatten

from mlx_moe._checkpoints import schemes
from mlx_moe._checkpoints.contents import contents_of
from mlx_moe._checkpoints.files import CheckpointError, Tensor
from mlx_moe._checkpoints.matrix import CONVERT
from mlx_moe._checkpoints.placement import Arrays, Placement, sanitized
from mlx_moe._checkpoints.stacking import can_stack, stacked
from mlx_moe._models.encoded import EncodedLinear, EncodedSwitchLinear
from mlx_moe._models.projections import base_of
from mlx_moe._models.report import Extent, Origin
from mlx_moe._models.swap import Module
from mlx_moe._weights import ExpertWeights, named_arrays


def fill(
    model: Module,
    sanitize: Callable[[Arrays], Arrays],
    tensors: dict[str, Tensor],
    settings: schemes.Settings,
    library: str,
) -> tuple[Arrays, dict[str, Any]]:
    """Quantizes the model's modules. Gives their weights, and the config's keys for saving them."""
    modules = {f"{path}.weight": m for path, m in model.named_modules() if "weight" in m}
    widths = {name: module["weight"].shape[-1] for name, module in modules.items()}
    contents = contents_of(tensors, settings | {"widths": widths})
    dtype = _usual_type(contents.plain)
    parameters = dict(tree_flatten(model.parameters(), destination={}))
    own = {name.rpartition(".")[2] for name in parameters}
    # An architecture may have a parameter of its own with such a name.
    unapplied = {name: end for name, end in contents.activation_scales.items() if end not in own}
    plain = {name: array for name, array in contents.plain.items() if name not in unapplied}

    def can_hold(name: str, placement: Placement) -> bool:
        module = modules.get(name)
        if module is None or not can_stack(placement):
            return False
        if module["weight"].shape != placement.shape:
            return False
        is_ordinary = _is_ordinary(placement.runs[0].matrix.weights, dtype)
        return _is_product(module) or (is_ordinary and hasattr(module, "to_quantized"))

    # A converter may have left the publisher's config on a checkpoint that it dequantized.
    is_converted = all(tensor.is_converted for tensor in tensors.values())
    is_saved = is_converted and bool(contents.matrices or not tensors)
    found = sanitized(dict if is_saved else sanitize, contents.matrices, plain, can_hold, dtype)
    for name in filter(modules.__contains__, found.widened):
        has_shape = found.arrays[name].shape == modules[name]["weight"].shape
        if has_shape and base_of(modules[name]) is not None:
            raise CheckpointError(f"{name} cannot be made of the stored codes alone. {CONVERT}")

    arrays, leaves, formats = found.arrays, [], {}
    for name, placement in found.placements.items():
        path, weights = name.removesuffix(".weight"), stacked(placement)
        leaf = _leaf(modules[name], weights, dtype, library)
        leaves.append((path, leaf))
        arrays |= {f"{path}.{key}": array for key, array in leaf.items() if key != "bias"}
        formats[path] = _format(weights)
    model.update_modules(tree_unflatten(leaves) if leaves else {})

    dynamic = ["dynamic scales"] if schemes.quantizes_activations(settings) else []
    model._origin = Origin(
        settings["quant_method"],
        sorted(set(unapplied.values())) or dynamic,
        sorted(found.widened),
        {name: _extents(placement) for name, placement in found.placements.items()},
    )
    return arrays, {schemes.PUBLISHED: settings, **_saved_as(formats, settings)}


def _usual_type(arrays: Arrays) -> mx.Dtype:
    sizes: Counter[mx.Dtype] = Counter()
    for array in arrays.values():
        sizes[array.dtype] += array.size * mx.issubdtype(array.dtype, mx.floating)
    return max(sizes, key=sizes.__getitem__, default=mx.bfloat16)


def _is_product(module: Module) -> bool:
    return type(module) is nn.Linear or base_of(module) is module


def _is_ordinary(weights: ExpertWeights, dtype: mx.Dtype) -> bool:
    """Whether MLX's own layers take these weights, and keep the model's type."""
    return weights.scales.dtype in (mx.uint8, dtype) and not _is_beyond_mlx(weights)


def _is_beyond_mlx(weights: ExpertWeights) -> bool:
    return weights.block is not None or weights.global_scale is not None


def _leaf(module: Module, weights: ExpertWeights, dtype: mx.Dtype, library: str) -> Module:
    if not _is_ordinary(weights, dtype):
        kind = EncodedLinear if module["weight"].ndim == 2 else EncodedSwitchLinear
        return kind(module, weights, dtype, library)
    leaf = module.to_quantized(**_format(weights))
    for key, array in named_arrays(weights).items():
        leaf[key] = array
    return leaf


def _format(weights: ExpertWeights) -> dict[str, Any]:
    if _is_beyond_mlx(weights):
        return {}
    return {"group_size": weights.group_size, "bits": weights.bits, "mode": weights.mode}


def _saved_as(formats: dict[str, dict[str, Any]], settings: schemes.Settings) -> dict[str, Any]:
    """mlx-lm's own format where it has one, and otherwise the publisher's."""
    if not formats or not all(formats.values()):
        return {"quantization_config": settings} if formats else {}
    usual = dict(Counter(tuple(each.items()) for each in formats.values()).most_common(1)[0][0])
    quantization = usual | {path: each for path, each in formats.items() if each != usual}
    return {"quantization": quantization, "quantization_config": quantization}


def _extents(placement: Placement) -> list[Extent]:
    return [Extent(matrix.tensors, rows, matrix.is_verbatim) for matrix, rows in placement.runs]
