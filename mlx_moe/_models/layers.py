"""Finds a model's expert layers, and says which of them the kernels can serve."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe import _engines, _ext
from mlx_moe._models import adapters, experts, projections, styles
from mlx_moe._models.formula import Formula, recognised
from mlx_moe._models.swap import Module, class_name

# What models call their routed experts.
_EXPERTS = ("experts", "switch_mlp", "switch_glu")


@dataclass(frozen=True)
class Layer:
    path: str
    module: Module
    parent: Module
    grandparent: Module

    @cached_property
    def formula(self) -> Formula:
        return recognised(self.module)

    @property
    def leaves(self) -> list[Module]:
        """The projections, without what wraps them."""
        return [projections.base_of(self.module[name]) for name in self.formula.names]

    @property
    def width(self) -> int:
        return projections.input_width(self.leaves[0])

    @property
    def has_lora(self) -> bool:
        return any(projections.is_lora(self.module[name]) for name in self.formula.names)

    @property
    def is_on_disk(self) -> bool:
        return any(_ext.is_on_disk(leaf["weight"]) for leaf in self.leaves)

    @property
    def site(self) -> adapters.Site | None:
        return adapters.site_of(self.parent, self.grandparent)

    @property
    def top_k(self) -> int | None:
        owners = [owner for owner in (self.parent, self.grandparent) if owner is not None]
        routers = [owner[name] for owner in owners for name in ("gate", "router") if name in owner]
        return next(filter(None, map(styles.top_k_of, owners + routers)), None)

    def run(self, x: mx.array, ids: mx.array, weights: mx.array | None) -> mx.array:
        """This rank's base experts alone: no LoRA, no tuning and no collectives."""
        return experts.fused(self.module, self.formula, self.leaves, x, ids, weights)

    def why_unfused(self) -> str | None:
        """Why the projections run one by one, LoRA aside."""
        if self.formula.obstacle:
            return f"{class_name(self.module)} runs its own code, since {self.formula.obstacle}"
        if self.formula.activation is None:
            activation = self.module.activation
            name = getattr(activation, "__name__", type(activation).__name__)
            return f"the kernels do not have the activation {name}"
        return None

    def obstacle(self) -> str | None:
        """Why the kernels cannot serve this layer, and what to do about it."""
        for name, base in zip(self.formula.names, self.leaves, strict=True):
            leaf = self.module[name]
            if not (leaf is base or projections.is_lora(leaf)) or not projections.is_plain(base):
                odd = base if projections.is_lora(leaf) else leaf
                return (
                    f"{name} is a {class_name(odd)}, which is more than a product and a bias."
                    " Use SwitchLinear or QuantizedSwitchLinear, with or without LoRA"
                )
        try:
            with _engines.engine("stock"):
                ids = mx.zeros((0, 1), mx.int32)
                if not self.why_unfused():
                    self.run(mx.zeros((0, self.width)), ids, None)
                for base in self.leaves if self.why_unfused() else ():
                    x = mx.zeros((0, 1, 1, projections.input_width(base)))
                    projections.product(base, x, ids)
        except ValueError as error:
            return f"{error}. Quantize the experts again"
        return None


def _modules(model: Module) -> dict[str, Module]:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model is a {type(model).__name__}, but needs to be an mlx.nn.Module"
            " (mlx_lm.load returns the model and its tokenizer)"
        )
    return dict(reversed(model.named_modules()))


def expert_layers(model: Module) -> list[Layer]:
    modules: dict[Any, Module] = _modules(model)

    def above(path: str | None) -> str | None:
        """Steps over lists, which have a place in a path but are not modules."""
        while path:
            path = path.rpartition(".")[0]
            if path in modules:
                return path
        return None

    return [
        Layer(path, module, modules.get(above(path)), modules.get(above(above(path))))
        for path, module in modules.items()
        if projections.is_expert_layer(module)
    ]


def other_experts(model: Module, layers: list[Layer]) -> dict[str, str]:
    """Experts that are not stacked in projections, with why the kernels cannot serve them."""
    found: dict[str, str] = {}
    for parent, module in _modules(model).items():
        for name in filter(module.__contains__, _EXPERTS):
            path = f"{parent}.{name}".lstrip(".")
            if any(f"{layer.path}.".startswith(f"{path}.") for layer in layers):
                continue
            form = "separate modules" if isinstance(module[name], list) else "in a class of its own"
            found[path] = f"its experts are {form}, but need to be stacked, as in SwitchGLU"
    return found
