"""Dense quantized products on the CPU, where stock's are scalar and would hide the gain."""

import mlx.core as mx
import mlx.nn as nn

from mlx_moe import _engines
from mlx_moe._models.swap import Module, Swapped, stock_class
from mlx_moe._ops.gather_qmm import gather_qmm


def is_on_cpu() -> bool:
    return _engines.resolve(None)[0][0].name == "cpu"


def _product(layer: Module, x: mx.array) -> mx.array:
    arrays = (x, layer["weight"], layer["scales"], layer.get("biases"))
    return gather_qmm(*arrays, None, None, True, layer.group_size, layer.bits, layer.mode)


class PatchedLinear(Swapped):
    def __call__(self: Module, x: mx.array) -> mx.array:
        if not is_on_cpu():
            y: mx.array = self.stock_class.__call__(self, x)
            return y
        y = _product(self, x)
        return y + self["bias"] if "bias" in self else y


class PatchedEmbedding(Swapped):
    def as_linear(self: Module, x: mx.array) -> mx.array:
        return _product(self, x) if is_on_cpu() else self.stock_class.as_linear(self, x)


_MIXINS = {nn.QuantizedLinear: PatchedLinear, nn.QuantizedEmbedding: PatchedEmbedding}


def mixin_for(path: str, module: Module) -> type | None:
    # Logits that round differently would choose other experts than stock's.
    is_router = not {"gate", "router"}.isdisjoint(path.split("."))
    return None if is_router else _MIXINS.get(stock_class(module))
