"""`patch`, `unpatch` and `status`."""

from collections.abc import Hashable

from mlx_moe import _engines
from mlx_moe._models import dense as dense_layers
from mlx_moe._models import experts, probe
from mlx_moe._models.experts import Experts
from mlx_moe._models.layers import Layer, expert_layers, other_experts
from mlx_moe._models.projections import PatchedProjection
from mlx_moe._models.report import Report
from mlx_moe._models.swap import KEPT_BY_PATCH, Module, class_name, restore, swap
from mlx_moe._tuning import cache, tuner
from mlx_moe._tuning.winners import Winners


def patch(
    model: Module,
    *,
    router: bool = True,
    tune: bool | None = None,
    strict: bool = False,
    dense: bool = False,
) -> Report:
    """Makes the model's expert layers run on the kernels, in place.

    `router` also fuses the router and the weighted sum, where there is an adapter for the block.
    `tune` times the candidate kernels for each layer shape that has no cached winners: always if
    True, and by default only on an Apple GPU. False ignores the cache too.
    `strict` raises a ValueError if a layer would be skipped, or if there is none.
    On the CPU the quantized dense layers are patched too. With `dense` so are the 16-bit ones, and
    those of a model with no experts.
    """
    layers = expert_layers(model)
    _engines.current()
    obstacles = {layer.path: why for layer in layers if (why := layer.obstacle())}
    obstacles |= other_experts(model, layers)
    if strict and obstacles:
        path, why = next(iter(obstacles.items()))
        raise ValueError(f"patch: cannot serve {path or 'the layer'}: {why}")
    if strict and not layers:
        raise ValueError("patch: this is a dense model, with no expert layers")
    served = [layer for layer in layers if layer.path not in obstacles]
    whole = [layer for layer in served if not layer.formula.obstacle]

    # Whatever can fail comes before the first change.
    checked: dict[Hashable, probe.Verdict] = {}
    verdicts = [
        _router_verdict(layer, checked) if router else probe.Verdict("router=False")
        for layer in whole
    ]
    tunable = [layer for layer in whole if not layer.why_unfused() and tune is not False]
    is_on_disk = any(layer.is_on_disk for layer in layers)
    if is_on_disk and tune:
        raise ValueError("patch: experts that stay on disk cannot be timed. Run `mlx-moe tune`")
    found = (
        _cached_winners(model, tunable) if is_on_disk else tuner.winners_for(model, tunable, tune)
    )
    winners = {layer.path: won for layer, won in zip(tunable, found, strict=True)}
    others = dense_layers.layers_of(model) if (served or dense) and dense_layers.is_on_cpu() else {}

    for layer, verdict in zip(whole, verdicts, strict=True):
        if not isinstance(layer.module, Experts):
            swap(layer.module, experts.mixin_for(layer.formula))
        layer.module._router_note = verdict.difference
        layer.module._winners = winners.get(layer.path)
        if layer.site and verdict.difference:
            layer.site.restore()
        elif layer.site:
            layer.site.fuse(verdict.sum_type)
    for layer in served:
        for leaf in layer.leaves if layer.formula.obstacle else ():
            swap(leaf, PatchedProjection)
    leaves = [leaf for layer in whole for leaf in layer.leaves if others]
    for module in (*others.values(), *leaves):
        if dense or dense_layers.is_quantized(module):
            dense_layers.patch(module)
    return status(model)


def _cached_winners(model: Module, layers: list[Layer]) -> list[Winners | None]:
    """Those that the resident model would take, unless stock is one: it cannot read the disk."""
    if _engines.current() is not None:
        return [None] * len(layers)
    found = [(p, cache.read(p.name, p.space)) for p in tuner.problems(model, layers)]
    return [p.winners(won) if won and "stock" not in won.values() else None for p, won in found]


def _router_verdict(layer: Layer, checked: dict[Hashable, probe.Verdict]) -> probe.Verdict:
    site = layer.site
    if site is None:
        block = class_name(layer.parent) if layer.path else "a lone layer"
        return probe.Verdict(f"no adapter for {block}")
    key = probe.signature(site)
    if key not in checked:
        checked[key] = probe.verdict(site, _width(layer))
    if why := checked[key].difference:
        return probe.Verdict(f"the adapter does not match {class_name(site.block)}: {why}")
    return checked[key]


def _width(layer: Layer) -> int:
    """Of the block's input, which is wider than the experts' if they work in a latent space."""
    latent = layer.parent.get("fc2_latent_proj")
    return int(latent.get("linear", latent)["weight"].shape[0]) if latent else layer.width


def unpatch(model: Module) -> None:
    """Gives every module its stock class back."""
    layers = expert_layers(model)
    if any(getattr(layer.module, "_share", None) for layer in layers):
        raise ValueError("unpatch: this rank holds only its share of the experts, as stock cannot")
    if any(layer.is_on_disk for layer in layers):
        raise ValueError(
            "unpatch: the experts stay on disk, where stock cannot read them. Load the model with"
            " expert_memory=None"
        )
    for module in model.modules():
        if isinstance(module, Experts) or dense_layers.is_patched(module):
            for name in KEPT_BY_PATCH:
                vars(module).pop(name, None)
        restore(module)


def status(model: Module) -> Report:
    """What is running now, which LoRA, fusing or quantizing may have changed since `patch`."""
    report = Report(_engines.resolve(None)[0][0].name)
    layers = expert_layers(model)
    if expert_cache := vars(model).get("_expert_cache"):
        report.cache = expert_cache.report()
    if origin := vars(model).get("_origin"):
        report.layout, report.unapplied = origin.layout, origin.unapplied
        report.widened = origin.widened
    for layer in layers:
        path, module, site = layer.path, layer.module, layer.site
        if layer.formula.obstacle:
            is_patched = all(isinstance(leaf, PatchedProjection) for leaf in layer.leaves)
        else:
            is_patched = isinstance(module, Experts)
        why = layer.obstacle()
        if why or not is_patched:
            report.skipped[path] = why or "it is not patched. Call mlx_moe.patch"
            continue
        report.patched.append(path)
        if why := layer.why_unfused():
            report.unfused[path] = why
        if site and site.is_fused:
            report.fused[path] = site.style.name
        else:
            note = getattr(module, "_router_note", None)
            report.stock_routers[path] = note or "its block is not patched"
        if layer.has_lora:
            report.lora.append(path)
        elif getattr(module, "_winners", None) and _engines.current() is None:
            report.tuned[path] = str(module._winners)
    report.skipped |= other_experts(model, layers)
    if dense_layers.is_on_cpu():
        for path, module in dense_layers.layers_of(model).items():
            if dense_layers.is_patched(module):
                report.dense.append(path)
            elif report.patched and dense_layers.is_quantized(module):
                report.stock_dense.append(path)
    return report
