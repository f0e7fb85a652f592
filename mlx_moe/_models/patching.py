"""`patch`, `unpatch` and `status`."""

from collections.abc import Hashable

from mlx_moe import _engines
from mlx_moe._models import dense, probe
from mlx_moe._models.experts import Experts, PatchedExperts
from mlx_moe._models.layers import Layer, expert_layers
from mlx_moe._models.report import Report
from mlx_moe._models.swap import Module, Swapped, class_name, restore, swap
from mlx_moe._tuning import tuner


def patch(
    model: Module, *, router: bool = True, tune: bool | None = None, strict: bool = False
) -> Report:
    """Makes the model's quantized expert layers run on the kernels, in place.

    `router` also fuses the router and the weighted sum, where there is an adapter for the block.
    `tune` times the candidate kernels for each layer shape that has no cached winners: always if
    True, and by default only on an Apple GPU. False ignores the cache too.
    `strict` raises a ValueError if a layer would be skipped, or if there is none.
    """
    layers = expert_layers(model)
    _engines.current()
    obstacles = {layer.path: why for layer in layers if (why := layer.obstacle())}
    if strict and not layers:
        raise ValueError("patch: this is a dense model, with no SwitchGLU or SwitchMLP")
    if strict and obstacles:
        path, why = next(iter(obstacles.items()))
        raise ValueError(f"patch: cannot serve {path or 'the layer'}: {why}")
    served = [layer for layer in layers if layer.path not in obstacles]

    # Whatever can fail comes before the first change.
    checked: dict[Hashable, str | None] = {}
    notes = [_router_note(layer, checked) if router else "router=False" for layer in served]
    winners = [None] * len(served) if tune is False else tuner.winners_for(model, served, tune)
    swaps = _dense_swaps(model) if served and dense.is_on_cpu() else {}

    for layer, note, won in zip(served, notes, winners, strict=True):
        if not isinstance(layer.module, Experts):
            swap(layer.module, PatchedExperts)
        layer.module._router_note, layer.module._winners = note, won
        for module, mixin in layer.site.swaps() if layer.site else ():
            if note:
                restore(module)
            else:
                swap(module, mixin)
    for module, mixin in swaps.values():
        swap(module, mixin)
    return status(model)


def _router_note(layer: Layer, checked: dict[Hashable, str | None]) -> str | None:
    site = layer.site
    if site is None:
        return f"no adapter for {class_name(layer.parent) if layer.path else 'a lone layer'}"
    key = probe.signature(site)
    if key not in checked:
        checked[key] = probe.difference(site, _width(layer))
    return checked[key] and f"the adapter does not match {class_name(site.block)}: {checked[key]}"


def _width(layer: Layer) -> int:
    """Of the block's input, which is wider than the experts' if they work in a latent space."""
    latent = layer.parent.get("fc2_latent_proj")
    return int(latent.get("linear", latent)["weight"].shape[0]) if latent else layer.width


def _dense_swaps(model: Module) -> dict[str, tuple[Module, type]]:
    return {
        path: (module, mixin)
        for path, module in reversed(model.named_modules())
        if (mixin := dense.mixin_for(path, module))
    }


def unpatch(model: Module) -> None:
    """Gives every module its stock class back."""
    layers = expert_layers(model)
    if any(getattr(layer.module, "_share", None) for layer in layers):
        raise ValueError("unpatch: this rank holds only its share of the experts, as stock cannot")
    for layer in layers:
        for name in {"_winners", "_router_note"} & set(vars(layer.module)):
            delattr(layer.module, name)
    for module in model.modules():
        restore(module)


def status(model: Module) -> Report:
    """What is running now, which LoRA, fusing or quantizing may have changed since `patch`."""
    report = Report(_engines.resolve(None)[0][0].name)
    for layer in expert_layers(model):
        path, module, site = layer.path, layer.module, layer.site
        why = layer.obstacle()
        if why or not isinstance(module, Experts):
            report.skipped[path] = why or "it is not patched. Call mlx_moe.patch"
            continue
        report.patched.append(path)
        if site and all(isinstance(part, mixin) for part, mixin in site.swaps()):
            report.fused[path] = site.style.name
        else:
            report.stock_routers[path] = module._router_note or "its block is not patched"
        if layer.has_lora:
            report.lora.append(path)
        elif module._winners and _engines.current() is None:
            report.tuned[path] = str(module._winners)
    if report.patched and dense.is_on_cpu():
        for path, (module, _) in _dense_swaps(model).items():
            (report.dense if isinstance(module, Swapped) else report.stock_dense).append(path)
    return report
