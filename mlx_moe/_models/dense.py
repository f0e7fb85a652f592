"""Dense products on the CPU, where stock's are slow but for float32, and would hide the gain."""

import functools
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe import _engines
from mlx_moe._models.projections import dense_product, is_plain, product
from mlx_moe._models.swap import Module, Swapped, stock_class, swap


def is_on_cpu() -> bool:
    return _engines.resolve(None)[0][0].name == "cpu"


class PatchedLinear(Swapped):
    def __call__(self: Module, x: mx.array) -> mx.array:
        y = dense_product(self, x, "__call__") if is_on_cpu() else None
        return self.stock_class.__call__(self, x) if y is None else y


class PatchedEmbedding(Swapped):
    def as_linear(self: Module, x: mx.array) -> mx.array:
        y = dense_product(self, x, "as_linear") if is_on_cpu() else None
        return self.stock_class.as_linear(self, x) if y is None else y


_MIXINS = {nn.QuantizedLinear: PatchedLinear, nn.QuantizedEmbedding: PatchedEmbedding}
_METHODS = {
    **dict.fromkeys([nn.Linear, nn.QuantizedLinear], "__call__"),
    **dict.fromkeys([nn.Embedding, nn.QuantizedEmbedding], "as_linear"),
}


def _is_16_bit(module: Module) -> bool:
    # The kernels would copy a weight of another width on every call.
    return bool(module["weight"].itemsize == 2 and module["weight"].shape[-1] % 16 == 0)


@functools.cache
def _divert(kind: type) -> None:
    """Quantizers skip a layer that is not exactly an `nn.Linear`, so these keep their class."""
    method = _METHODS.get(kind, "__call__")
    stock = getattr(kind, method)

    @functools.wraps(stock)
    def call(self: Module, x: mx.array, *arguments: Any, **options: Any) -> mx.array:
        if "_on_kernels" in vars(self) and _is_16_bit(self) and is_on_cpu():
            return product(self, x, arguments[0] if arguments else options.get("indices"))
        y: mx.array = stock(self, x, *arguments, **options)
        return y

    setattr(kind, method, call)


def layers_of(model: Module) -> dict[str, Module]:
    """Those that the kernels would speed up."""
    return {
        path: module
        for path, module in reversed(model.named_modules())
        # Logits that round differently would choose other experts than stock's.
        if (kind := stock_class(module)) in _METHODS
        and {"gate", "router"}.isdisjoint(path.split("."))
        and (is_quantized(module) or _is_16_bit(module))
        and is_plain(module, _METHODS[kind])
    }


def is_quantized(module: Module) -> bool:
    return stock_class(module) in _MIXINS


def patch(module: Module) -> None:
    """Also takes a projection, since quantizers call those from wrappers of their own."""
    if is_quantized(module):
        swap(module, _MIXINS[stock_class(module)])
    elif _is_16_bit(module):
        _divert(stock_class(module))
        module._on_kernels = True


def is_patched(module: Module) -> bool:
    return isinstance(module, Swapped) or "_on_kernels" in vars(module)
