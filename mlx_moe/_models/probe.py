"""Checks an adapter against the code that it replaces.

Both run on a copy of the block that has its settings and made-up weights. So the check is quick,
reads no lazy weights, runs no collectives, and holds for weights that are loaded later.
"""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._models.adapters import SUM_TYPES, Pair, Site
from mlx_moe._models.projections import is_expert_layer
from mlx_moe._models.swap import KEPT_BY_PATCH, Module, class_name, stock_class, with_children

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
    rows_type: mx.Dtype = _DTYPE
    router_type: mx.Dtype = _DTYPE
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
        rows = self.loudness * (pattern + x[..., None, :])
        return rows.astype(mx.result_type(x, self.rows_type))

    def copy(self, part: Module, dtype: mx.Dtype) -> Module:
        if isinstance(part, mx.array):
            return self.array(part).astype(dtype)
        if not isinstance(part, nn.Module):
            return part
        if is_expert_layer(part):
            return _StandInExperts(self)
        if class_name(part).endswith("Linear"):
            rows = part.get("linear", part)["weight"].shape[0]
            matrix = self.matrix(rows, _TOKENS).astype(dtype)
            return lambda x: x[..., :_TOKENS] @ matrix[:, : x.shape[-1]].T
        children = {
            name: self.copy(child, self.router_type if name in ("gate", "router") else dtype)
            for name, child in part.items()
        }
        copy = with_children(part, **children)
        if "sharding_group" in vars(copy):
            copy.sharding_group = None
        return copy

    def run(self, site: Site, x: mx.array, sum_type: str | None) -> tuple[mx.array, mx.array]:
        """With the adapter, or without a `sum_type` as stock."""
        block = self.copy(site.block, _DTYPE)
        name = site.layout.router
        router = (
            block if name is None else block.get(name) or self.copy(site.router, self.router_type)
        )
        copy = Site(block, router)
        if sum_type:
            copy.fuse(sum_type)
        self.chosen = None
        y = copy(x)
        if self.chosen is None:
            raise ValueError("the block did not call its experts")
        return self.chosen.flatten(), y


class _StandInExperts(nn.Module):  # type: ignore[misc]
    def __init__(self, trial: _Trial) -> None:
        super().__init__()
        self.trial = trial

    def __call__(self, x: mx.array, ids: mx.array) -> mx.array:
        return self.trial.experts(x, ids)


def signature(site: Site) -> Hashable:
    """Equal for two sites that the check cannot tell apart."""
    modules = itertools.chain(site.block.named_modules(), site.router.named_modules())
    return tuple(
        (path, stock_class(m), repr(_settings(m)), *((v.shape, v.dtype) for v in _arrays(m)))
        for path, m in modules
    )


def _settings(module: Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in KEPT_BY_PATCH}


def _arrays(module: Module) -> list[mx.array]:
    return [value for value in module.values() if isinstance(value, mx.array)]


@dataclass(frozen=True)
class Verdict:
    # How the adapter differs from the stock block, or None if it does not.
    difference: str | None
    sum_type: str = SUM_TYPES[0]


def verdict(site: Site, width: int) -> Verdict:
    x = mx.eye(min(_TOKENS, width), width, dtype=_DTYPE)
    # DeepSeek-V4.1 flattens its tokens before it routes them.
    x = x if getattr(site.layout, "dtype", None) else x[None]
    try:
        sum_type = _sum_type(site, x)
        for trial in (_Trial(True, 4096), _Trial(False, 4096), _Trial(False, 0)):
            stock_ids, stock_y = trial.run(site, x, None)
            ids, y = trial.run(site, x, sum_type or SUM_TYPES[0])
            if not mx.array_equal(ids, stock_ids):
                return Verdict("it chose other experts")
            if y.shape != stock_y.shape or not _is_close(y, stock_y):
                return Verdict("it gave another result")
    except Exception as error:  # Someone else's code can raise anything.
        return Verdict(f"its check raised {error!r}")
    return Verdict(None, sum_type) if sum_type else Verdict("its result has another type")


def _sum_type(site: Site, x: mx.array) -> str | None:
    """The rule that gives stock's type. Types are known without evaluating anything."""
    trials = [_Trial(False, 1), _Trial(False, 1, rows_type=mx.float32)]
    # The sum of a pair never sees the logits, so it can only be right for the types that it has.
    arrays = [a for part in (site.block, site.router) for m in part.modules() for a in _arrays(m)]
    types = {array.dtype for array in arrays if mx.issubdtype(array.dtype, mx.floating)}
    if not isinstance(site.layout, Pair) or len(types) > 1:
        trials.append(_Trial(False, 1, router_type=mx.float32))

    def results(sum_type: str | None) -> list[mx.Dtype]:
        return [trial.run(site, x, sum_type)[1].dtype for trial in trials]

    stock = results(None)
    return next((sum_type for sum_type in SUM_TYPES if results(sum_type) == stock), None)


def _is_close(y: mx.array, expected: mx.array) -> bool:
    wide = expected.astype(mx.float32)
    errors, sizes = (mx.linalg.norm(rows, axis=-1) for rows in (y - wide, wide))
    return bool(mx.all(errors <= _TOLERANCE * mx.maximum(sizes, sizes.mean())))
