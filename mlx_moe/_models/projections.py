"""One projection of an expert layer: a module that holds a matrix for each expert.

Libraries have classes of their own for it, so it is known by its parameters, and trusted once its
code has given our product on made-up weights.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._models.swap import KEPT_BY_PATCH, Module, Swapped, stock_class, with_children
from mlx_moe._ops.gather_qmm import matmul
from mlx_moe._weights import ExpertWeights, named_arrays, weights_of, with_arrays

_PARAMETERS = frozenset(["weight", "scales", "biases", "bias", "global_scale"])
_SETTINGS = _PARAMETERS.union(
    [
        "group_size",
        "bits",
        "mode",
        "num_embeddings",
        "dims",
        "_no_grad",
        "_training",
        *KEPT_BY_PATCH,
    ]
)


class Encoded(nn.Module):  # type: ignore[misc]
    """The base of our own layers, which say what their weights are and keep their input's type."""

    def weights(self) -> ExpertWeights:
        raise NotImplementedError


def _takes_ids(module: Module) -> bool:
    return callable(module) and _has_ids(stock_class(module).__call__)


@functools.cache
def _has_ids(call: Callable[..., Any]) -> bool:
    kinds = inspect.signature(call).parameters
    return any("indices" in name or kinds[name].kind.name == "VAR_POSITIONAL" for name in kinds)


def base_of(module: Any) -> Module | None:
    """The projection that `module` is, or that it wraps, as LoRA does."""
    if not isinstance(module, nn.Module):
        return None
    weight = module.get("weight")
    if isinstance(weight, mx.array):
        return module if weight.ndim == 3 and _takes_ids(module) else None
    inner = [child for child in module.values() if isinstance(child, nn.Module)]
    bases = [child for child in inner if "weight" in child and base_of(child) is child]
    return bases[0] if len(bases) == 1 and _takes_ids(module) else None


def projection_names(module: Module) -> list[str]:
    return [name for name, child in module.items() if base_of(child) is not None]


def is_expert_layer(module: Module) -> bool:
    return len(projection_names(module)) > 1


def is_lora(leaf: Module) -> bool:
    return "lora_a" in leaf and "linear" in leaf


def input_width(leaf: Module) -> int:
    weight = leaf["weight"]
    if weight.dtype != mx.uint32:
        return int(weight.shape[-1])
    own = weights(leaf)
    return int(weight.shape[-1] * 32 // (own.bits or (8 if own.mode == "mxfp8" else 4)))


def format_name(leaf: Module) -> str:
    if leaf["weight"].dtype not in (mx.uint8, mx.uint32):
        return str(leaf["weight"].dtype).removeprefix("mlx.core.")
    own, width = weights(leaf), input_width(leaf)
    if own.block is not None:
        return f"{own.mode}/{own.block[0]}x{own.block[1]}"
    return f"{own.mode}{own.weight.shape[-1] * 32 // width}/{width // own.scales.shape[-1]}"


def weights(leaf: Module) -> ExpertWeights:
    return leaf.weights() if isinstance(leaf, Encoded) else weights_of(leaf)


def gather(leaf: Module, floats: list[mx.array], method: str = "__call__") -> ExpertWeights | None:
    """A plain leaf's weights. Adds to `floats` those that MLX promotes the input's type with.

    Every token takes this path, so it is one function.
    """
    kind = type(leaf)
    code = getattr(kind.stock_class if issubclass(kind, Swapped) else kind, method)
    if not (_verdicts.get(code) and _PARAMETERS.issuperset(leaf)):
        if isinstance(leaf, Encoded):
            return leaf.weights()
        if not is_plain(leaf, method):
            return None
    own = weights_of(leaf)
    if own.biases is not None:
        floats += own.scales, own.biases
    elif own.scales is None:
        floats.append(own.weight)
    if own.bias is not None:
        floats.append(own.bias)
    return own


def result_type(leaf: Module, dtype: mx.Dtype) -> mx.Dtype:
    """What MLX's own product and bias make of an input of this type."""
    if isinstance(leaf, Encoded):
        return dtype
    names = ("scales", "biases", "bias") if "biases" in leaf else ("weight", "bias")
    arrays = [leaf[name] for name in names if name in leaf]
    return mx.result_type(dtype, *(array for array in arrays if array.dtype != mx.uint32))


def halves(whole: ExpertWeights) -> tuple[ExpertWeights, ExpertWeights]:
    """The gate and the up projection of weights that join them, as views."""
    height = whole.weight.shape[1]
    if whole.block is not None and height // 2 % whole.block[0]:
        scales = whole.scales[:, mx.arange(height) // whole.block[0]]
        whole = replace(whole, scales=scales, block=(1, whole.block[1]))
    pairs = {
        name: mx.split(array, 2, axis=1) if array.ndim > 1 else [array] * 2
        for name, array in named_arrays(whole).items()
    }
    if _has_two_global_scales(whole):
        pairs["global_scale"] = [half.squeeze(1) for half in pairs["global_scale"]]
    gate, up = (with_arrays(whole, {name: pair[i] for name, pair in pairs.items()}) for i in (0, 1))
    return gate, up


def _has_two_global_scales(own: ExpertWeights) -> bool:
    return own.global_scale is not None and own.global_scale.ndim == 2


def product(leaf: Module, x: mx.array, ids: Any = None) -> mx.array:
    """What the leaf's own code gives, but zeros for an id out of range. Dense without `ids`."""
    own = weights(leaf)
    dtype = x.dtype if isinstance(leaf, Encoded) else result_type(leaf, x.dtype)
    if x.dtype != dtype:
        x = x.astype(dtype)
    if _has_two_global_scales(own):
        return mx.concatenate([matmul(x, half, ids, True, None) for half in halves(own)], axis=-1)
    y = matmul(x, own, ids, True, None)
    return y if y.dtype == dtype else y.astype(dtype)


def dense_product(leaf: Module, x: mx.array, method: str) -> mx.array | None:
    """`product` for one of MLX's dense layers, or None if that is not plain."""
    floats = [x]
    if (own := gather(leaf, floats, method)) is None:
        return None
    dtype, ids = mx.result_type(*floats), cast(Any, None)
    return matmul(x if x.dtype == dtype else x.astype(dtype), own, ids, True, None)


_verdicts: dict[Callable[..., Any], bool] = {}


def is_plain(leaf: Module, method: str = "__call__") -> bool:
    """Whether the leaf is its product and bias, and nothing else. It may be a dense one."""
    if isinstance(leaf, Encoded):
        return True
    code = getattr(stock_class(leaf), method)
    if code not in _verdicts:
        if not (_PARAMETERS.issuperset(leaf) and _SETTINGS.issuperset(vars(leaf))):
            return False
        _verdicts[code] = "weight" in leaf and _gives_the_product(leaf, code)
    return _verdicts[code] and _PARAMETERS.issuperset(leaf)


def agrees(y: mx.array, expected: mx.array) -> bool:
    """Row by row. A GPU may take float32 as TF32."""
    errors, sizes = (mx.linalg.norm(rows, axis=-1) for rows in (y - expected, expected))
    return y.shape == expected.shape and bool(mx.all(errors < 5e-3 * sizes))


def _gives_the_product(leaf: Module, code: Callable[..., mx.array]) -> bool:
    is_dense = leaf["weight"].ndim == 2
    keys = mx.random.split(mx.random.key(0), 3)
    shape = (8, 128) if is_dense else (2, 8, 128)
    matrices = mx.random.normal(shape, key=keys[0])
    # Inputs of every size show a clamp.
    x = mx.random.normal((4, 1, 128), key=keys[1]) * (10 ** mx.arange(-1.0, 3))[:, None, None]
    ids = mx.array([0, 1, 1, 0], mx.uint32)
    arrays = {"weight": matrices}
    try:
        if "scales" in leaf:
            packed = mx.quantize(matrices, mode=leaf.mode)
            arrays = dict(zip(("weight", "scales", "biases"), packed, strict=False))
            matrices = mx.dequantize(*packed, mode=leaf.mode, dtype=mx.float32)
        copy = with_children(leaf)
        dict.clear(copy)
        dict.update(copy, arrays)
        copy.__dict__.update(biases=None, global_scale=None)
        if "scales" in leaf:
            copy.bits = arrays["weight"].shape[-1] // 4
            copy.group_size = 128 // arrays["scales"].shape[-1]
        if "biases" in arrays:
            del copy.__dict__["biases"]
        expected = x @ (matrices if is_dense else matrices[ids]).swapaxes(-1, -2)
        # An embedding has no bias.
        if code.__name__ != "as_linear":
            copy.bias = bias = mx.random.normal(shape[:-1], key=keys[2])
            expected += bias if is_dense else bias[ids][:, None]
        return agrees(code(copy, x) if is_dense else code(copy, x, ids), expected)
    except Exception:  # Someone else's code can raise anything.
        return False


class PatchedProjection(Swapped):
    """For a layer that runs its own code around its projections."""

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        if is_plain(self):
            return product(self, x, indices)
        y: mx.array = self.stock_class.__call__(self, x, indices, sorted_indices=sorted_indices)
        return y
