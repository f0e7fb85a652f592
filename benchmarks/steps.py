"""The layer on both sides of each count of tokens at which the planner changes kernels."""

import argparse
import re
from collections.abc import Iterator

import mlx.core as mx
from layer import fits
from report import Row, check_last_token, microseconds, ratio

from mlx_moe import Activation, _engines, _ext
from mlx_moe._bench.layers import MODELS, Layer, Workload
from mlx_moe._bench.machine import Limits
from mlx_moe._bench.timing import seconds_per_call


def _choice(layer: Layer, engine: str, tokens: int) -> tuple[str, list[str]]:
    """The plan and its kernels, which an op reveals while they have yet to pass their check."""
    x = mx.zeros((tokens, layer.model.width), layer.dtype)
    ids = mx.zeros((tokens, layer.model.top_k), mx.uint32)
    weights = ids.astype(layer.dtype)
    gate, up, down = layer.gate, layer.up, layer.down
    swiglu = Activation("swiglu").fields
    asking = _engines.Path(engine, simulated=True, self_checks=True).engine
    planned = _ext.plan_expert_mlp(
        asking, mx.cpu, x, ids, weights, gate, up, down, swiglu, None, None, False
    )
    return re.sub(r"-band\d+", "", str(planned.plan)), [kernel.name for kernel in planned.unchecked]


def _last_counts(layer: Layer, engine: str, low: int, high: int) -> Iterator[int]:
    """The counts from `low` to `high` after which the choice changes."""
    differ = _choice(layer, engine, low) != _choice(layer, engine, high)
    if high <= low + 1:
        yield from [low] * differ
    # A choice may come back after another, so only a narrow range is judged by its ends.
    elif differ or high > 1.05 * low:
        middle = (low + high) // 2
        yield from _last_counts(layer, engine, low, middle)
        yield from _last_counts(layer, engine, middle, high)


def rows(options: argparse.Namespace, limits: Limits) -> Iterator[Row]:
    engine = _engines.resolve(None)[0][0].name
    if engine in ("cpu", "stock"):
        print(f"(steps is left out: the planner has one plan for the {engine} engine)")
        return
    for name in options.models:
        most = max((tokens for tokens in options.tokens if fits(MODELS[name], tokens)), default=0)
        if most == 0:
            continue
        layer = Layer(MODELS[name])
        for last in _last_counts(layer, engine, 1, most):
            works = {"before": Workload(layer, last), "after": Workload(layer, last + 1)}
            for work in works.values():
                check_last_token(work, layer.ours)
            chains = {key: work.chain(layer.ours) for key, work in works.items()}
            seconds = seconds_per_call(chains, options.budget / 2, len(works["after"].routings))
            floors = {key: limits.floor(w.weight_bytes, w.operations) for key, w in works.items()}
            yield {
                "model": name,
                "tokens": f"{last} to {last + 1}",
                "from": _choice(layer, engine, last)[0],
                "to": _choice(layer, engine, last + 1)[0],
                "before": microseconds(seconds["before"]),
                "after": microseconds(seconds["after"]),
                "ratio": ratio(seconds["after"], seconds["before"]),
                "ratio of floors": ratio(floors["after"], floors["before"]),
            }
