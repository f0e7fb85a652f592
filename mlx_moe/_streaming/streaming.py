"""Leaves a lazily loaded model's experts in their files."""

import sys
from collections.abc import Iterator

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_moe import _engines, _ext
from mlx_moe._models import projections
from mlx_moe._models.layers import Layer, expert_layers, other_experts
from mlx_moe._models.swap import Module
from mlx_moe._streaming import memory
from mlx_moe._streaming.cache import Cache
from mlx_moe._streaming.pools import Demand, pools_for
from mlx_moe._streaming.sizes import Budget, size_text

_USUAL_TOP_K = 8
_CONVERT = (
    "Convert the checkpoint once with `mlx-moe convert --hf-path MODEL --mlx-path NEW`, which"
    " writes it as the kernels read it"
)

# For each projection, its arrays by name.
Sources = list[dict[str, _ext.Source]]


class CannotStream(ValueError):
    def __init__(self, why: str) -> None:
        super().__init__(f"the experts cannot stay on disk: {why}")


def stream(model: Module, budget: Budget) -> Cache | None:
    """Gives the model a cache if `budget` asks for one, or is "auto" and the model does not fit."""
    if budget is None:
        return None
    if budget != "auto":
        return _stream(model, budget)
    size, room = _bytes(model), memory.room()
    if size <= room:
        return None
    news = f"mlx_moe: {size_text(size)} of weights do not fit in {size_text(max(room, 0))}"
    try:
        cache = _stream(model, None)
    except CannotStream as error:
        # The system may still find a way, as it would without us.
        print(f"{news}, but {error}", file=sys.stderr)
        return None
    if cache is not None:
        print(
            f"{news}, so the experts stay on disk, with a cache of {size_text(cache.budget)}."
            " Set expert_memory (--expert-memory) to choose another size",
            file=sys.stderr,
        )
    return cache


def _bytes(model: Module) -> int:
    arrays = dict(tree_flatten(model.parameters(), destination={}))
    return sum(array.nbytes for array in arrays.values())


def _stream(model: Module, budget: int | None) -> Cache | None:
    """With no `budget`, with a cautious one."""
    layers = expert_layers(model)
    obstacles = {layer.path: why for layer in layers if (why := _obstacle(layer))}
    for path, why in (obstacles | other_experts(model, layers)).items():
        raise CannotStream(f"{path}: {why}")
    if not layers:
        return None
    if _engines.resolve(None)[0][0].is_stock:
        raise CannotStream("only mlx_moe's kernels can read them there, and this is stock MLX")

    store = _ext.Store()
    sources = [_locate(layer, store) for layer in layers]
    demands = [_demand(layer) for layer in layers]
    least = max(demand.least for demand in demands)
    if budget is None:
        other_weights = _bytes(model) - sum(_bytes_in_files(layers, sources))
        budget = max(least, memory.cautious_budget(other_weights))
    if budget < least:
        raise ValueError(
            f"expert_memory is {budget} bytes, but needs to be at least {least}"
            f" ({size_text(least)}), which holds twice one token's experts for one layer"
        )

    for pool in pools_for(budget, demands):
        arena = store.arena(pool.nbytes)
        for index in pool.layers:
            own = sources[index]
            stand_ins = arena.add_layer([list(named.values()) for named in own])
            for leaf, named, arrays in zip(layers[index].leaves, own, stand_ins, strict=True):
                # A leaf's own setter may look at the values.
                dict.update(leaf, zip(named, arrays, strict=True))
    model._expert_cache = cache = Cache(budget, store)
    return cache


def _obstacle(layer: Layer) -> str | None:
    if why := layer.obstacle():
        return why
    if layer.formula.is_joined:
        joined = projections.weights(layer.leaves[0])
        if joined.block is not None and joined.weight.shape[1] // 2 % joined.block[0]:
            return "its gate and up projection share a block of FP8 scales"
    return None


def _arrays(leaf: Module) -> dict[str, mx.array]:
    return {name: array for name, array in leaf.items() if isinstance(array, mx.array)}


def _locate(layer: Layer, store: _ext.Store) -> Sources:
    sources = []
    for name, leaf in zip(layer.formula.names, layer.leaves, strict=True):
        if any(array.shape[:1] != leaf["weight"].shape[:1] for array in _arrays(leaf).values()):
            raise CannotStream(f"{layer.path}.{name} has an array that its experts share")
        sources.append({key: store.locate(array) for key, array in _arrays(leaf).items()})
        if not sources[-1]["weight"].is_in_files:
            raise CannotStream(f"{layer.path}.{name} is rearranged as it loads. {_CONVERT}")
    return sources


def _demand(layer: Layer) -> Demand:
    experts = len(layer.leaves[0]["weight"])
    sizes = (array.nbytes // experts for leaf in layer.leaves for array in _arrays(leaf).values())
    return Demand(experts, layer.top_k or _USUAL_TOP_K, tuple(sizes))


def _bytes_in_files(layers: list[Layer], sources: list[Sources]) -> Iterator[int]:
    for layer, own in zip(layers, sources, strict=True):
        for leaf, named in zip(layer.leaves, own, strict=True):
            yield from (leaf[key].nbytes for key, source in named.items() if source.is_in_files)
