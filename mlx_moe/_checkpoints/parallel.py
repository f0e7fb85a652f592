"""Expert parallelism: each rank holds a run of every layer's experts, and all the other weights."""

import functools
import math
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_moe._checkpoints.files import tensors_in
from mlx_moe._checkpoints.hook import budget_for
from mlx_moe._checkpoints.libraries import MLX_LM
from mlx_moe._checkpoints.loading import load_unpatched
from mlx_moe._checkpoints.locating import located, mlx_lm_module
from mlx_moe._checkpoints.reading import read_weights
from mlx_moe._checkpoints.settling import leave_on_disk
from mlx_moe._models import experts
from mlx_moe._models.layers import Layer, expert_layers
from mlx_moe._models.patching import patch
from mlx_moe._models.share import PartialProjection, Share, wait_for_ranks
from mlx_moe._models.swap import Module, Swapped, swap
from mlx_moe._streaming.sizes import ExpertMemory

_REFUSAL = (
    "this rank holds only its share of the experts, so saving would give a broken checkpoint."
    " Load the model with mlx_lm.load to save it"
)

_partial_layers: "weakref.WeakValueDictionary[int, Module]" = weakref.WeakValueDictionary()


class PartialModel(Swapped):
    def save_weights(self, file: str) -> None:
        raise ValueError(f"save_weights: {_REFUSAL}")

    def load_weights(self: Module, file_or_weights: Any, strict: bool = True) -> Module:
        """Takes the weights of the whole model, or of this rank."""
        given = mx.load(file_or_weights) if isinstance(file_or_weights, str) else file_or_weights
        weights = dict(given)  # type: ignore[arg-type]
        for path, module in self.named_modules():
            for name in module if issubclass(type(module), PartialProjection) else ():
                if (key := f"{path}.{name}") in weights:
                    weights[key] = module._share.of(weights[key])
        return self.stock_class.load_weights(self, list(weights.items()), strict)


def load_expert_parallel(
    path: str | Path,
    group: mx.distributed.Group | None = None,
    *,
    expert_memory: ExpertMemory = "auto",
    return_config: bool = False,
    **options: Any,
) -> tuple[Any, ...]:
    """Loads and patches a model with only this rank's experts. Returns it and its tokenizer.

    Every rank of `group` must call this, and then give the model the same inputs. `options` are
    those of `mlx_lm.load`. `expert_memory` is that of `load`, for this rank's share.
    """
    budget = budget_for(expert_memory)
    group = group or mx.distributed.init()
    model, tokenizer, config = load_unpatched(
        path, MLX_LM, options | {"lazy": True, "return_config": True}
    )
    layers = expert_layers(model)
    if not layers:
        raise ValueError(f"{path} is a dense model, with no experts to split over ranks")
    if custom := [layer for layer in layers if layer.formula.obstacle]:
        raise ValueError(f"cannot split {custom[0].path}: {custom[0].why_unfused()}")

    wholes = [_keep_share(layer, group) for layer in layers if group.size() > 1]
    if not leave_on_disk(model, budget) and wholes:
        folder = located(path, options.get("revision"))
        checkpoint = _Checkpoint(folder, options.get("adapter_path"))
        for layer in layers:
            _read_share(layer, wholes.pop(0), checkpoint)
    if group.size() > 1:
        swap(model, PartialModel)
        _guard_mlx_lm_saving()
    read_weights(model)
    patch(model)
    wait_for_ranks(group)
    return (model, tokenizer, config) if return_config else (model, tokenizer)


def share_of(count: int, rank: int, ranks: int) -> range:
    return range(count * rank // ranks, count * (rank + 1) // ranks)


class _Checkpoint:
    """Reads byte ranges, since a slice of what `mx.load` gives reads and keeps the whole tensor."""

    def __init__(self, folder: Path, adapter: str | Path | None) -> None:
        # mlx-lm may rework the tensors of a checkpoint that it did not write.
        tensors = tensors_in(folder, MLX_LM.pattern)
        self._tensors = {name: tensor for name, tensor in tensors.items() if tensor.is_converted}
        # A full fine-tune replaces the checkpoint's own tensors.
        for name in mx.load(str(Path(adapter, "adapters.safetensors"))) if adapter else ():
            self._tensors.pop(str(name).replace(".linear.", "."), None)

    def rows(self, name: str, whole: mx.array, share: range) -> mx.array:
        shape = (len(share), *whole.shape[1:])
        entry = self._tensors.get(name)
        if entry is None or (entry.nbytes, entry.shape) != (whole.nbytes, whole.shape):
            # Unlike a slice, a gather lets go of the whole.
            return whole[mx.arange(share.start, share.stop)]
        file, offset = entry.file, entry.offset
        row_bytes = math.prod(shape[1:]) * whole.itemsize
        data = np.memmap(
            file, np.uint8, "r", offset + share.start * row_bytes, (len(share), row_bytes)
        )
        return mx.array(data).view(whole.dtype).reshape(shape)


def _keep_share(layer: Layer, group: mx.distributed.Group) -> list[dict[str, mx.array]]:
    """Reads nothing. Gives each projection's arrays for the whole layer."""
    wholes = [dict(base) for base in layer.leaves]
    module, count = layer.module, layer.leaves[0]["weight"].shape[0]
    own = share_of(count, group.rank(), group.size())
    local_ids = [expert - own.start if expert in own else -1 for expert in range(count)]
    share = Share(group, own, mx.array(local_ids))
    for name, base in zip(layer.formula.names, layer.leaves, strict=True):
        for key in list(base):
            dict.__setitem__(base, key, base[key][share.rows.start : share.rows.stop])
        share.adopt(module[name])
    if not isinstance(module, experts.Experts):
        swap(module, experts.mixin_for(layer.formula))
    module._share = share
    _partial_layers[id(module)] = module
    return wholes


def _read_share(layer: Layer, wholes: list[dict[str, mx.array]], checkpoint: _Checkpoint) -> None:
    for name, base in zip(layer.formula.names, layer.leaves, strict=True):
        for key, whole in wholes.pop(0).items():
            rows = checkpoint.rows(f"{layer.path}.{name}.{key}", whole, layer.module._share.rows)
            dict.__setitem__(base, key, rows)
        del whole
        mx.eval(base.parameters())


@functools.cache
def _guard_mlx_lm_saving() -> None:
    """All of mlx-lm's saving passes through `make_shards`, however its caller was imported."""
    utils = mlx_lm_module("utils")
    make_shards: Callable[..., Any] = utils.make_shards

    @functools.wraps(make_shards)
    def guarded(weights: dict[str, mx.array], *arguments: Any, **options: Any) -> Any:
        saved = set(map(id, weights.values()))
        for module in list(_partial_layers.values()):
            if any(id(part.get("weight")) in saved for part in module.modules()):
                raise ValueError(f"save: {_REFUSAL}")
        return make_shards(weights, *arguments, **options)

    utils.make_shards = guarded
