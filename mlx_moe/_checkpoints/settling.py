"""The last step of loading: each weight is read, or left on disk for a cache to fetch."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._checkpoints.libraries import MLX_LM, MLX_VLM
from mlx_moe._checkpoints.reading import read_weights
from mlx_moe._models.swap import Module
from mlx_moe._streaming.cache import Cache
from mlx_moe._streaming.sizes import Budget
from mlx_moe._streaming.streaming import stream

# For each command that is running, the caches that it has made.
_reports: list[list[Cache]] = []


def settle(model: Module, budget: Budget, *, is_lazy: bool) -> None:
    # Whoever asks for a lazy model may shard or convert it, so its size says nothing.
    leave_on_disk(model, None if is_lazy and budget == "auto" else budget)
    if not is_lazy:
        read_weights(model)


def leave_on_disk(model: Module, budget: Budget) -> bool:
    if (cache := stream(model, budget)) is None:
        return False
    for caches in _reports:
        caches.append(cache)
    for name in {f"{library.name}.utils" for library in (MLX_LM, MLX_VLM)} & sys.modules.keys():
        _guard_saving(sys.modules[name])
    return True


@contextlib.contextmanager
def reporting_caches() -> Iterator[None]:
    _reports.append([])
    try:
        yield
    finally:
        for cache in _reports.pop():
            print(cache.report(), file=sys.stderr, flush=True)


@functools.cache
def _guard_saving(utils: Any) -> None:
    """Saving would fail anyway, but only after it had written some shards and emptied the model."""
    make_shards: Callable[..., Any] = utils.make_shards

    @functools.wraps(make_shards)
    def guarded(weights: dict[str, mx.array], *arguments: Any, **options: Any) -> Any:
        if any(map(_ext.is_on_disk, weights.values())):
            raise ValueError(
                "save: this model's experts stay on disk. To save it, load it with"
                " expert_memory=None"
            )
        return make_shards(weights, *arguments, **options)

    utils.make_shards = guarded
