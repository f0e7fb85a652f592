"""Sends each call of a tuned layer down the path that won at the nearest size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._tuning.candidates import candidates, engine_of


def conditions(leaves: Sequence[Any], dtype: mx.Dtype) -> tuple[Any, ...]:
    """What sharding, quantizing or a new device may change after tuning."""
    return _ext.is_on_gpu(None), dtype.size, [leaf["weight"].shape for leaf in leaves]


@dataclass(frozen=True)
class Winners:
    by_tokens: dict[int, str]
    conditions: tuple[Any, ...]

    def run(
        self, call: Callable[[], mx.array], leaves: Sequence[Any], x: mx.array, ids: mx.array
    ) -> mx.array:
        is_named = _engines.current() is not None
        if is_named or not ids.size or conditions(leaves, x.dtype) != self.conditions:
            return call()
        tokens = ids.size // ids.shape[-1]
        nearest = min(self.by_tokens, key=lambda timed: abs(math.log(timed / tokens)))
        name = self.by_tokens[nearest]
        paths = candidates(_engines.resolve(None)[0], x.dtype)
        if name != engine_of(name) and tokens <= 2 * nearest:
            with _engines.using(paths[name]):
                y = call()
            # A gradient's transposed products have other tiles.
            if not _ext.is_traced(y):
                return y
        with _engines.using(paths[engine_of(name)]):
            return call()

    def __str__(self) -> str:
        return ", ".join(f"{tokens}: {name}" for tokens, name in self.by_tokens.items())
