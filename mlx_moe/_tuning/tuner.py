"""Times the candidates on a model's own expert weights."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import mlx.core as mx
from tqdm import tqdm

from mlx_moe import _engines, _ext
from mlx_moe._bench import timing
from mlx_moe._models.layers import Layer
from mlx_moe._models.projections import format_name, input_width, result_type
from mlx_moe._models.swap import Module
from mlx_moe._tuning import cache, machine
from mlx_moe._tuning.candidates import Chain, candidates
from mlx_moe._tuning.winners import Winners, conditions


@dataclass(frozen=True)
class Effort:
    tokens: tuple[int, ...]
    # For each candidate at each size.
    seconds: float


QUICK = Effort((1, 4, 16, 64, 256, 1024), 0.03)
THOROUGH = Effort((1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048), 0.15)

# A rival has to beat the untuned choice by more than noise.
_MARGIN = 0.97
# A candidate this many times slower than the best leaves once one call would use up its time.
_HOPELESS = 3
_CONFIRMATIONS = 2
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
    def candidates(self) -> dict[str, Chain]:
        return candidates(_engines.resolve(None)[0], self.dtype)

    def _chain(self, paths: Chain, x: mx.array, routings: mx.array, calls: int) -> mx.array:
        """Each call waits for the last and has other experts, as in a model."""
        weights = mx.full(routings.shape[1:], 1 / self.top_k)
        y = x
        with _engines.using(paths):
            for call in range(calls):
                y = self.layer.run(mx.depends(x, y), routings[call % len(routings)], weights)
        return y

    def timings(self, effort: Effort) -> Iterator[tuple[int, dict[str, float]]]:
        """At each token count, the seconds per call of the candidates that are still in.

        Raises `machine.Busy` if other processes would decide the winner.
        """
        with machine.wired():
            yield from self._timings(effort)

    def _timings(self, effort: Effort) -> Iterator[tuple[int, dict[str, float]]]:
        rivals, key = dict(self.candidates), mx.random.key(0)
        for tokens, following in zip(effort.tokens, (*effort.tokens[1:], 0), strict=True):
            x = mx.random.normal((tokens, self.layer.width), self.dtype, key=key)
            ranks = mx.random.uniform(shape=(8, tokens, self.experts), key=key)
            routings = mx.contiguous(mx.argsort(ranks)[..., : self.top_k])
            # Without its fallbacks, a candidate that does not work here raises.
            chains = {
                n: partial(self._chain, paths[:1], x, routings) for n, paths in rivals.items()
            }
            working = {name: chain for name, chain in chains.items() if _works(chain)}
            seconds = _settled_seconds(working, effort.seconds)
            yield tokens, seconds
            # More rows would make the run too long.
            if min(seconds.values()) > 2 * effort.seconds:
                return
            limit = max(
                _HOPELESS * min(seconds.values()), effort.seconds * tokens / max(following, 1)
            )
            default = next(iter(seconds))
            rivals = {n: rivals[n] for n in seconds if seconds[n] <= limit or n == default}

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


def _settled_seconds(chains: Mapping[str, timing.Chain], budget: float) -> dict[str, float]:
    """A stall only adds time, so a rival wins only if its worst round beats the default's best."""
    machine.require_quiet()
    seconds = timing.seconds_per_call(chains, budget)
    default, confirmed = next(iter(seconds)), set[str]()
    while (rival := fastest(seconds)) not in (default, *confirmed):
        for _ in range(_CONFIRMATIONS):
            again = timing.seconds_per_call({n: chains[n] for n in (default, rival)}, budget)
            seconds[default] = min(seconds[default], again[default])
            seconds[rival] = max(seconds[rival], again[rival])
        confirmed.add(rival)
    machine.require_quiet()
    return seconds


def fastest(seconds: dict[str, float]) -> str:
    default = next(iter(seconds))
    best = min(seconds, key=seconds.__getitem__)
    return best if seconds[best] < _MARGIN * seconds[default] else default


def problems(model: Module, layers: Sequence[Layer]) -> list[Problem]:
    # Scales in bytes do not tell the activations' type, but the norms' weights do.
    norms = (
        m["weight"] for path, m in model.named_modules() if path.endswith("norm") and "weight" in m
    )
    dtype = next((array.dtype for array in norms), mx.bfloat16)
    return [Problem(layer, dtype) for layer in layers]


def winners_for(model: Module, layers: Sequence[Layer], tune: bool | None) -> list[Winners | None]:
    """From the cache, or from a quick run if `tune` is True, or None on an Apple GPU."""
    if _engines.current() is not None:
        return [None] * len(layers)
    measures = tune or (mx.metal.is_available() and _ext.is_on_gpu(None))
    found: dict[str, Winners | None] = {}
    wanted = problems(model, layers)
    for problem in wanted:
        if problem.name in found:
            continue
        by_tokens = cache.read(problem.name, problem.candidates) or problem.earlier_winners()
        if by_tokens is None and measures:
            sizes = tqdm(
                problem.timings(QUICK),
                "mlx_moe: tuning",
                len(QUICK.tokens),
                leave=False,
                disable=None,
            )
            try:
                by_tokens = {tokens: fastest(seconds) for tokens, seconds in sizes}
                cache.write(problem.name, by_tokens)
            except machine.Busy:
                measures = False
        found[problem.name] = problem.winners(by_tokens) if by_tokens else None
    return [found[problem.name] for problem in wanted]
