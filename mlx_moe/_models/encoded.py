"""Layers for weights that MLX's own cannot hold exactly.

Those are FP8, NVFP4 with a global scale, and integers whose scales are not of the model's type.
They keep their input's type. They have no `bits` or `mode`, so no library takes them for its own.
"""

import functools
import importlib
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from mlx_moe._models.projections import Encoded, product
from mlx_moe._models.swap import Module, with_children
from mlx_moe._ops.casts import per_block_cast
from mlx_moe._weights import GLOBAL_SCALE_UNIT, ExpertWeights, named_arrays

_LORA_MODULES = {"mlx_lm": "mlx_lm.tuner.lora", "mlx_vlm": "mlx_vlm.trainer.peft.lora_layers"}
# FP8 is saved as its publishers save it.
_FP8_SCALES = "weight_scale_inv"


def dequantized(weights: ExpertWeights) -> mx.array:
    """In float32."""
    codes, scales, biases = weights.weight, weights.scales, weights.biases
    if weights.block is not None:
        rows, columns = (
            mx.arange(n) // b for n, b in zip(codes.shape[-2:], weights.block, strict=True)
        )
        return mx.multiply(mx.from_fp8(codes, mx.float32), scales[..., rows, :][..., columns])
    if biases is not None:
        scales, biases = scales.astype(mx.float32), biases.astype(mx.float32)
    packing = weights.group_size, weights.bits, weights.mode
    values = mx.dequantize(codes, scales, biases, *packing, dtype=mx.float32)
    if weights.global_scale is None:
        return values
    factors = weights.global_scale.reshape(*codes.shape[:-2], -1, 1) / GLOBAL_SCALE_UNIT
    return values * mx.repeat(factors, codes.shape[-2] // factors.shape[-2], axis=-2)


def _quantized_like(like: ExpertWeights, values: mx.array) -> ExpertWeights:
    if like.block is not None:
        codes, scales = per_block_cast(values, block=like.block)
        return replace(like, weight=codes, scales=scales)
    if like.global_scale is not None:
        largest = mx.maximum(mx.abs(values).max((-2, -1)), 1e-30)
        like = replace(like, global_scale=largest)
        values = values * (GLOBAL_SCALE_UNIT / largest)[..., None, None]
    codes, scales, *biases = mx.quantize(values, like.group_size, like.bits, like.mode)
    return replace(like, weight=codes, scales=scales, biases=biases[0] if biases else None)


@dataclass(frozen=True)
class _Settings:
    # The keywords of `ExpertWeights`, but for its arrays.
    packing: dict[str, Any]
    # What the layer takes the place of.
    plain_class: Any
    type_name: str
    library: str


class _Layer(Encoded):
    lora_class: str

    def __init__(
        self, plain: Module, weights: ExpertWeights, dtype: mx.Dtype, library: str
    ) -> None:
        super().__init__()
        packing = {name: getattr(weights, name) for name in ("group_size", "bits", "mode", "block")}
        self.settings = _Settings(packing, type(plain), str(dtype).rpartition(".")[2], library)
        for name, array in named_arrays(replace(weights, bias=plain.get("bias"))).items():
            self[_FP8_SCALES if weights.block and name == "scales" else name] = array
        self.freeze()
        self.eval()

    def __setitem__(self, name: str, value: Any) -> None:
        old = self.get(name)
        is_scale = name not in ("weight", "bias") and old is not None
        # Casting the whole model, as `set_dtype` and `convert` do, must not round the scales.
        if is_scale and value.shape == old.shape and value.dtype != old.dtype:
            is_cast = mx.array_equal(old.astype(value.dtype), value)
            value = old if is_cast else value.astype(mx.float32)
        dict.__setitem__(self, name, value)

    def weights(self) -> ExpertWeights:
        get = self.get
        return ExpertWeights(
            self["weight"],
            get("scales", get(_FP8_SCALES)),
            get("biases"),
            bias=get("bias"),
            global_scale=get("global_scale"),
            **self.settings.packing,
        )

    def plain(self, dtype: mx.Dtype | None = None) -> Module:
        """The unquantized layer, lazily."""
        layer = dict.__new__(self.settings.plain_class)
        nn.Module.__init__(layer)
        dtype = dtype or getattr(mx, self.settings.type_name)
        layer.weight = dequantized(self.weights()).astype(dtype)
        if "bias" in self:
            layer.bias = self["bias"]
        return layer

    def to_quantized(
        self, group_size: int | None = None, bits: int | None = None, mode: str = "affine"
    ) -> Module:
        return self.plain().to_quantized(group_size=group_size, bits=bits, mode=mode)

    def to_lora(self, **options: Any) -> Module:
        module = importlib.import_module(_LORA_MODULES[self.settings.library])
        plain = self.plain()
        if hasattr(self, "num_experts"):
            # A rank holds only some of the experts, but all of their adapter.
            plain.weight = mx.zeros((self.num_experts, *plain.weight.shape[1:]))
        adapter = getattr(module, self.lora_class).from_base(plain, **options)
        adapter.__class__ = _fusing(adapter.__class__)
        adapter.linear = self
        return adapter


class EncodedLinear(_Layer):
    lora_class = "LoRALinear"

    def __call__(self, x: mx.array) -> mx.array:
        return product(self, x)


class EncodedSwitchLinear(_Layer):
    lora_class = "LoRASwitchLinear"

    @property
    def num_experts(self) -> int:
        return len(self["weight"])

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        return product(self, x, indices)


@functools.cache
def _fusing(lora: Any) -> Any:
    """The library's own `fuse` would take the codes for weights."""

    def fuse(self: Module, dequantize: bool = False) -> Module:
        base = self["linear"]
        settings, fused = (
            base.settings,
            lora.fuse(with_children(self, linear=base.plain(mx.float32))),
        )
        dtype = getattr(mx, settings.type_name)
        if dequantize:
            fused.weight = fused.weight.astype(dtype)
            return fused
        weights = _quantized_like(base.weights(), fused.weight)
        kind = EncodedLinear if fused.weight.ndim == 2 else EncodedSwitchLinear
        return kind(fused, weights, dtype, settings.library)

    return type(lora.__name__, (lora,), {"fuse": fuse})


def dequantize_encoded(model: Module) -> Module:
    layers = [(path, m.plain()) for path, m in model.named_modules() if isinstance(m, _Layer)]
    return model.update_modules(tree_unflatten(layers)) if layers else model
