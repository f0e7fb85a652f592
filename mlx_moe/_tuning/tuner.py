"""Times the candidates on a model's own expert weights."""

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import mlx.core as mx
import numpy as np

from mlx_moe import _engines, _ext
from mlx_moe._bench import timing
from mlx_moe._bench.layers import Model, routing
from mlx_moe._models.layers import Layer
from mlx_moe._models.projections import format_name, input_width, result_type
from mlx_moe._models.swap import Module
from mlx_moe._tuning import cache, machine
from mlx_moe._tuning.candidates import Chain, Space, space_for
from mlx_moe._tuning.search import Seconds, fastest, search
from mlx_moe._tuning.winners import Winners, conditions


@dataclass(frozen=True)
class Effort:
    tokens: tuple[int, ...]
    # For each candidate at each size.
    seconds: float
    # Otherwise only what the planner's own kernels can do is tried, beside stock.
    compiles_more: bool = True


QUICK = Effort((1, 16, 64, 256, 1024), 0.03, compiles_more=False)
THOROUGH = Effort((1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048), 0.1)

# An Apple GPU takes a while to compile each, and `patch` needs two more to look at a model.
_MOST_QUICK_KERNELS = 8
# A candidate this many times slower than the best leaves once one call would use up its time.
_HOPELESS = 3
_USUAL_TOP_K = 8


class Problem:
    """One shape of expert layer."""

    def __init__(self, layer: Layer, dtype: mx.Dtype) -> None:
        self.layer = layer
        leaves, share = layer.leaves, getattr(layer.module, "_share", None)
        held = len(leaves[0]["weight"])
        self.experts = share.expert_map.size if share else held
        self.top_k = min(layer.top_k or _USUAL_TOP_K, self.experts)
        self.dtype = functools.reduce(lambda t, leaf: result_type(leaf, t), leaves[:-1], dtype)
        self.name = (
            f"top {self.top_k} of {self.experts} experts ({held} here),"
            f" {layer.width} x {input_width(leaves[-1])}, {' '.join(map(format_name, leaves))},"
            f" {self.dtype}"
        ).replace("mlx.core.", "")

    @cached_property
    def space(self) -> Space:
        return space_for(_engines.resolve(None)[0], self.dtype)

    def sizes(self, effort: Effort) -> list[int]:
        """One token stands for every batch that has to keep its bits."""
        least = _ext.INVARIANT_TOKENS if self.space.is_invariant else 1
        return [tokens for tokens in effort.tokens if tokens == 1 or tokens > least]

    def kernels(self, tokens: int) -> set[tuple[object, ...]]:
        """Stands for the kernels that the planner's choice needs."""
        leaves = self.layer.leaves
        shape = self.top_k, len(leaves[0]["weight"]), self.layer.width, input_width(leaves[-1])
        plan = _ext.layer_plan(self.space.default, tokens, *shape, self.dtype)
        kind = *map(format_name, leaves), self.dtype
        tiles = enumerate((plan.tile, plan.down))
        needed: set[tuple[object, ...]] = {(*kind, i, t.loop, t.bm, t.bn, t.bk) for i, t in tiles}
        needed |= {("sort",), ("sum", self.dtype)} if plan.sorts else set()
        return needed | ({("count",)} if plan.counts_first else set())

    def _rivals(self, tokens: int, effort: Effort) -> list[str]:
        space = self.space
        keeps_bits = space.is_invariant and tokens <= _ext.INVARIANT_TOKENS
        names = [space.default] if keeps_bits or not effort.compiles_more else list(space.engines)
        # From 64 slots and four for each expert, stock moves to tiles, which round differently.
        slots = _ext.INVARIANT_TOKENS * self.top_k
        names += ["stock"] * (
            "stock" not in names and not (keeps_bits and slots >= max(64, 4 * self.experts))
        )
        # GEMVs share one kernel.
        takes_tiles = not keeps_bits and (effort.compiles_more or space.default == "cuda")
        return names + [
            space.name(name)
            for name, tile in space.tiles.items()
            if takes_tiles or (tile.loop == "gemv" and tokens <= _ext.INVARIANT_TOKENS)
        ]

    def _chain(self, paths: Chain, x: mx.array, routings: list[mx.array], calls: int) -> mx.array:
        """Each call waits for the last and has other experts, as in a model."""
        weights = mx.full(routings[0].shape, 1 / self.top_k)
        y = x
        with _engines.using(paths):
            for call in range(calls):
                y = self.layer.run(mx.depends(x, y), routings[call % len(routings)], weights)
        return y

    def timings(self, effort: Effort) -> Iterator[tuple[int, Seconds]]:
        """At each token count, the seconds per call of the candidates that are still in.

        Raises `machine.Busy` if other processes would decide the winner.
        """
        with machine.wired():
            yield from self._timings(effort)

    def _timings(self, effort: Effort) -> Iterator[tuple[int, Seconds]]:
        model, rng = Model(self.experts, self.top_k, 0, 0), np.random.default_rng(0)
        sizes, hopeless = self.sizes(effort), set[str]()
        for tokens, following in zip(sizes, (*sizes[1:], 0), strict=True):
            x = mx.random.normal((tokens, self.layer.width), self.dtype, key=mx.random.key(0))
            routings = [routing(model, tokens, rng) for _ in range(8)]
            names = [name for name in self._rivals(tokens, effort) if name not in hopeless]
            machine.require_quiet()
            seconds = search(self.space, names, partial(self._time, x, routings, effort))
            machine.require_quiet()
            yield tokens, seconds
            # More rows would make the run too long.
            if min(seconds.values()) > 2 * effort.seconds:
                return
            limit = max(
                _HOPELESS * min(seconds.values()), effort.seconds * tokens / max(following, 1)
            )
            hopeless |= {name for name in list(seconds)[1:] if seconds[name] > limit}

    def _time(
        self, x: mx.array, routings: list[mx.array], effort: Effort, names: Iterable[str]
    ) -> Seconds:
        # Without its fallbacks, a candidate that does not work here raises.
        chains = {n: partial(self._chain, self.space.paths(n)[:1], x, routings) for n in names}
        working = {name: chain for name, chain in chains.items() if _works(chain)}
        return timing.seconds_per_call(working, effort.seconds) if working else {}

    def winners(self, by_tokens: dict[int, str]) -> Winners:
        return Winners(by_tokens, conditions(self.layer.leaves, self.dtype))

    def earlier_winners(self) -> dict[int, str] | None:
        """Those that the layer already has, which a read-only cache does not."""
        earlier: Winners | None = getattr(self.layer.module, "_winners", None)
        return earlier.by_tokens if earlier and earlier == self.winners(earlier.by_tokens) else None


def _works(chain: timing.Chain) -> bool:
    try:
        # Building is enough: that is when a Metal kernel is compiled and checked.
        chain(1)
    except RuntimeError:
        return False
    return True


def problems(model: Module, layers: Sequence[Layer]) -> list[Problem]:
    # Scales in bytes do not tell the activations' type, but the norms' weights do.
    norms = (
        m["weight"] for path, m in model.named_modules() if path.endswith("norm") and "weight" in m
    )
    dtype = next((array.dtype for array in norms), mx.bfloat16)
    return [Problem(layer, dtype) for layer in layers]


def _within_budget(problem: Problem, compiled: set[tuple[object, ...]]) -> Effort:
    """The quick run, at those sizes whose kernels an Apple GPU has time to compile."""
    if problem.space.default not in ("nax", "simdgroup"):
        return QUICK
    sizes = []
    for tokens in QUICK.tokens:
        if len(compiled | problem.kernels(tokens)) <= _MOST_QUICK_KERNELS:
            compiled |= problem.kernels(tokens)
            sizes.append(tokens)
    return replace(QUICK, tokens=tuple(sizes))


def winners_for(model: Module, layers: Sequence[Layer], tune: bool | None) -> list[Winners | None]:
    """From the cache, or from a quick run if `tune` is True, or None on an Apple GPU."""
    if _engines.current() is not None:
        return [None] * len(layers)
    measures = tune or (mx.metal.is_available() and _ext.is_on_gpu(None))
    found: dict[str, Winners | None] = {}
    wanted, compiled, has_spoken = problems(model, layers), set[tuple[object, ...]](), False
    for problem in wanted:
        if problem.name in found:
            continue
        by_tokens = cache.read(problem.name, problem.space) or problem.earlier_winners()
        if by_tokens is None and measures and (effort := _within_budget(problem, compiled)).tokens:
            if not has_spoken:
                print(
                    "mlx_moe: timing kernels for this machine, once; `mlx-moe tune` tries more",
                    file=sys.stderr,
                )
            sizes, has_spoken = problem.timings(effort), True
            try:
                by_tokens = {tokens: fastest(seconds) for tokens, seconds in sizes}
                cache.write(problem.name, by_tokens)
            except machine.Busy:
                measures = False
        found[problem.name] = problem.winners(by_tokens) if by_tokens else None
    return [found[problem.name] for problem in wanted]
