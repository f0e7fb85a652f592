"""Checks an adapter against the code that it replaces.

Both run on a copy of the block that has its settings and made-up weights. So the check is quick,
reads no lazy weights, runs no collectives, and holds for weights that are loaded later.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._models.adapters import Site
from mlx_moe._models.experts import is_expert_layer
from mlx_moe._models.swap import Module, class_name, swap, with_children

_TOKENS = 32
_DTYPE = mx.bfloat16
# Stock sums in bfloat16, which costs it about a third of this.
_TOLERANCE = 0.03
# Logits that tie, and neighbours that only tie once their scores are rounded.
_LEVELS = (-1.3, -0.45, 2**-6, 2**-6 + 2**-13, 2**-6 + 3 * 2**-13)


def _normal(seed: int, *shape: int) -> mx.array:
    return mx.random.normal(shape, key=mx.random.key(seed))


@dataclass
class _Trial:
    """Token t's input is the unit vector t, so its logits are column t of the router's matrix."""

    has_ties: bool
    # The size of the routed experts' outputs: they hide the shared experts', or vanish.
    loudness: float
    chosen: mx.array | None = None

    def matrix(self, rows: int, columns: int) -> mx.array:
        if not self.has_ties:
            return _normal(0, rows, columns).astype(_DTYPE)
        # From token to token, the last group or expert to be chosen ties at another level.
        rarity = mx.linspace(0.5, 4, _TOKENS)[mx.arange(columns) % _TOKENS]
        draws = mx.random.uniform(shape=(rows, columns), key=mx.random.key(1)) ** rarity
        return mx.array(_LEVELS, _DTYPE)[(draws * 4.99).astype(mx.int32)]

    def array(self, like: mx.array) -> mx.array:
        if like.ndim == 2:
            return self.matrix(*like.shape)
        values = mx.full(like.shape, 0.25) if self.has_ties else _normal(2, *like.shape) - 1
        return values.astype(_DTYPE)

    def experts(self, x: mx.array, ids: mx.array) -> mx.array:
        self.chosen = mx.sort(ids).astype(mx.int32)
        pattern = mx.cos((ids[..., None] + 1) * mx.arange(1, x.shape[-1] + 1))
        return (self.loudness * (pattern + x[..., None, :])).astype(x.dtype)

    def copy(self, part: Module) -> Module:
        if isinstance(part, mx.array):
            return self.array(part)
        if not isinstance(part, nn.Module):
            return part
        if is_expert_layer(part):
            return self.experts
        if class_name(part).endswith("Linear"):
            matrix = self.matrix(part.get("linear", part)["weight"].shape[0], _TOKENS)
            return lambda x: x[..., :_TOKENS] @ matrix[:, : x.shape[-1]].T
        copy = with_children(part, **{name: self.copy(child) for name, child in part.items()})
        if "sharding_group" in vars(copy):
            copy.sharding_group = None
        return copy

    def run(self, site: Site, x: mx.array, *, is_fused: bool) -> tuple[mx.array, mx.array]:
        block = self.copy(site.block)
        name = site.layout.router
        router = block if name is None else block.get(name) or self.copy(site.router)
        copy = Site(block, router)
        for module, mixin in copy.swaps() if is_fused else ():
            swap(module, mixin)
        self.chosen = None
        y = copy(x)
        if self.chosen is None:
            raise ValueError("the block did not call its experts")
        return self.chosen.flatten(), y


def signature(site: Site) -> Hashable:
    """Equal for two sites that the check cannot tell apart."""
    modules = itertools.chain(site.block.named_modules(), site.router.named_modules())
    return tuple(
        (path, class_name(module), repr(vars(module)), *(v.shape for v in _arrays(module)))
        for path, module in modules
    )


def _arrays(module: Module) -> list[mx.array]:
    return [value for value in module.values() if isinstance(value, mx.array)]


def difference(site: Site, width: int) -> str | None:
    """How the adapter differs from the stock block, or None if it does not."""
    x = mx.eye(min(_TOKENS, width), width, dtype=_DTYPE)
    # DeepSeek-V4.1 flattens its tokens before it routes them.
    x = x if getattr(site.layout, "dtype", None) else x[None]
    for trial in (_Trial(True, 4096), _Trial(False, 4096), _Trial(False, 0)):
        try:
            stock_ids, stock_y = trial.run(site, x, is_fused=False)
            ids, y = trial.run(site, x, is_fused=True)
            mx.eval(stock_ids, stock_y, ids, y)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            return f"its check raised {error!r}"
        if not mx.array_equal(ids, stock_ids):
            return "it chose other experts"
        if (y.shape, y.dtype) != (stock_y.shape, stock_y.dtype) or not _is_close(y, stock_y):
            return "it gave another result"
    return None


def _is_close(y: mx.array, expected: mx.array) -> bool:
    wide = expected.astype(mx.float32)
    errors, sizes = (mx.linalg.norm(rows, axis=-1) for rows in (y - wide, wide))
    return bool(mx.all(errors <= _TOLERANCE * mx.maximum(sizes, sizes.mean())))
