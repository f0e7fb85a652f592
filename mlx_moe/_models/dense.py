"""Dense quantized products on the CPU, where stock's are scalar and would hide the gain."""

import mlx.core as mx
import mlx.nn as nn

from mlx_moe import _engines
from mlx_moe._models.projections import is_plain, product
from mlx_moe._models.swap import Module, Swapped, stock_class


def is_on_cpu() -> bool:
    return _engines.resolve(None)[0][0].name == "cpu"


class PatchedLinear(Swapped):
    def __call__(self: Module, x: mx.array) -> mx.array:
        if is_on_cpu() and is_plain(self):
            return product(self, x)
        y: mx.array = self.stock_class.__call__(self, x)
        return y


class PatchedEmbedding(Swapped):
    def as_linear(self: Module, x: mx.array) -> mx.array:
        if is_on_cpu() and is_plain(self, "as_linear"):
            return product(self, x)
        y: mx.array = self.stock_class.as_linear(self, x)
        return y


_MIXINS = {
    nn.QuantizedLinear: (PatchedLinear, "__call__"),
    nn.QuantizedEmbedding: (PatchedEmbedding, "as_linear"),
}


def mixin_for(path: str, module: Module) -> type | None:
    # Logits that round differently would choose other experts than stock's.
    if stock_class(module) not in _MIXINS or not {"gate", "router"}.isdisjoint(path.split(".")):
        return None
    mixin, method = _MIXINS[stock_class(module)]
    return mixin if is_plain(module, method) else None
