"""Finds a model's expert layers, and says which of them the kernels can serve."""

from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlx_moe import _engines
from mlx_moe._activation import Activation
from mlx_moe._models import activations, adapters, experts, styles, unfused
from mlx_moe._models.swap import Module, class_name

_OWN_CLASSES = ("mlx_moe.nn.SwitchGLU", "mlx_moe.nn.SwitchMLP")


@dataclass(frozen=True)
class Layer:
    path: str
    module: Module
    parent: Module
    grandparent: Module

    @property
    def leaves(self) -> list[Module]:
        return [experts.without_lora(leaf) for leaf in experts.projections(self.module)]

    @property
    def width(self) -> int:
        return int(self.leaves[-1]["weight"].shape[1])

    @property
    def has_lora(self) -> bool:
        return any(class_name(leaf) == unfused.LORA for leaf in experts.projections(self.module))

    @property
    def has_known_class(self) -> bool:
        return class_name(self.module) in (*experts.STOCK_CLASSES, *_OWN_CLASSES)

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
        activation = activations.recognised(self.module.activation, len(self.leaves) == 3)
        assert isinstance(activation, Activation)
        return experts.fused(self.module, self.leaves, activation, x, ids, weights)

    def obstacle(self) -> str | None:
        """Why the kernels cannot serve this layer, and what to do about it."""
        if not (self.has_known_class or isinstance(self.module, experts.Experts)):
            return (
                f"{class_name(self.module)} is a custom class, which may compute something else."
                " Use SwitchGLU or SwitchMLP itself, or call mlx_moe.expert_mlp in it"
            )
        for leaf in self.leaves:
            if class_name(leaf).endswith(".SwitchLinear"):
                return (
                    "the experts are not quantized."
                    " Run mlx_lm.convert -q or mlx.nn.quantize, then patch"
                )
            if class_name(leaf) not in unfused.QUANTIZED:
                return (
                    f"a projection is a {class_name(leaf)}."
                    " Use QuantizedSwitchLinear, with or without mlx-lm's LoRA"
                )
        activation = self.module.activation
        if not activations.is_supported(activation, len(self.leaves) == 3):
            name = getattr(activation, "__name__", type(activation).__name__)
            return (
                f"the activation {name} is unknown."
                " Use mlx_moe.nn's layer with an mlx_moe.Activation, if one has its formula"
            )
        try:
            with _engines.engine("stock"):
                self.run(mx.zeros((0, self.width)), mx.zeros((0, 1), mx.int32), None)
        except ValueError as error:
            return f"{error}. Quantize the experts again"
        return None


def expert_layers(model: Module) -> list[Layer]:
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model is a {type(model).__name__}, but needs to be an mlx.nn.Module"
            " (mlx_lm.load returns the model and its tokenizer)"
        )
    modules = dict(model.named_modules())

    def above(path: str | None) -> str | None:
        """Steps over lists, which have a place in a path but are not modules."""
        while path:
            path = path.rpartition(".")[0]
            if path in modules:
                return path
        return None

    return [
        Layer(path, module, modules.get(above(path)), modules.get(above(above(path))))
        for path, module in reversed(modules.items())
        if experts.is_expert_layer(module)
    ]
