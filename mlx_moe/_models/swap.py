"""Changes what a module does by changing its class, which leaves its parameters as they are."""

import functools
from typing import Any, ClassVar, TypeAlias

# An `mlx.nn.Module`, which is also the dict of its arrays and children.
Module: TypeAlias = Any

# The attributes that `patch` gives to modules.
KEPT_BY_PATCH = ("_formula", "_winners", "_share", "_router_note", "_fit", "_on_kernels")


class Swapped:
    """The base of the mixins that `swap` puts in front of a module's own class."""

    mixin: ClassVar[type]
    stock_class: ClassVar[Any]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time by its name.
        return _blank, (self.mixin, self.stock_class), *super().__reduce_ex__(protocol)[2:]


@functools.cache
def _combined(mixin: type, stock: type) -> Any:
    return type(stock.__name__, (mixin, stock), {"mixin": mixin, "stock_class": stock})


def _blank(mixin: type, stock: type) -> Module:
    return dict.__new__(_combined(mixin, stock))


def stock_class(module: Module) -> Any:
    kind = type(module)
    return kind.stock_class if issubclass(kind, Swapped) else kind


def swap(module: Module, mixin: type) -> None:
    module.__class__ = _combined(mixin, stock_class(module))


def restore(module: Module) -> None:
    module.__class__ = stock_class(module)


_names: dict[type, str] = {}


def class_name(module: Module) -> str:
    """Names the exact stock class, so that tables can know mlx-lm's without importing them."""
    kind = type(module)
    if kind not in _names:
        stock = stock_class(module)
        _names[kind] = f"{stock.__module__}.{stock.__qualname__}".removeprefix("mlx_lm.models.")
    return _names[kind]


def with_children(module: Module, **children: Any) -> Module:
    """A shallow stock copy, in which any callable can take a child's place."""
    copy = dict.__new__(stock_class(module))
    vars(copy).update(vars(module))
    dict.update(copy, module, **children)
    return copy
