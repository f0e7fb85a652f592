"""Sends each call of a tuned layer down the path that won at the nearest size."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._tuning.candidates import engine_of, space_for


def conditions(leaves: Sequence[Any], dtype: mx.Dtype) -> tuple[Any, ...]:
    """What sharding, quantizing or a new device may change after tuning."""
    return _ext.is_on_gpu(None), dtype.size, [leaf["weight"].shape for leaf in leaves]


@dataclass(frozen=True)
class Winners:
    by_tokens: dict[int, str]
    conditions: tuple[Any, ...]

    @functools.cached_property
    def _sizes(self) -> tuple[list[int], list[int]]:
        """The timed sizes, and the squares of the geometric means between them."""
        sizes = sorted(self.by_tokens)
        return sizes, [low * high for low, high in itertools.pairwise(sizes)]

    def run(
        self, call: Callable[[], mx.array], leaves: Sequence[Any], x: mx.array, ids: mx.array
    ) -> mx.array:
        is_named = _engines.current() is not None
        if is_named or not ids.size or conditions(leaves, x.dtype) != self.conditions:
            return call()
        tokens = ids.size // ids.shape[-1]
        sizes, bounds = self._sizes
        space = space_for(_engines.resolve(None)[0], x.dtype)
        like = 1 if space.is_invariant and tokens <= _ext.INVARIANT_TOKENS else tokens
        nearest = sizes[bisect.bisect_left(bounds, like * like)]
        name = self.by_tokens[nearest]
        engine = engine_of(name)
        if name != engine and like <= 2 * nearest:
            y = _engines.call_using(space.paths(name), call)
            # A gradient's matmuls have no transpose, and other tiles.
            if not _ext.is_traced(y):
                return y
        return _engines.call_using(space.paths(engine), call)

    def __str__(self) -> str:
        return ", ".join(f"{tokens}: {name}" for tokens, name in self.by_tokens.items())
