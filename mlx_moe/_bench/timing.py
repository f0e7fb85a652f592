"""Times rivals in turn, each as a chain of calls under one `mx.eval`, as a model runs them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx

# Given a count, builds that many lazy calls, and returns what to evaluate.
Chain = Callable[[int], Any]

LONGEST_CHAIN = 48


def _once(chain: Chain, calls: int) -> float:
    start = time.perf_counter()
    mx.eval(chain(calls))
    return (time.perf_counter() - start) / calls


def seconds_per_call(
    chains: Mapping[str, Chain], budget: float = 0.2, longest: int = LONGEST_CHAIN
) -> dict[str, float]:
    """Each rival's median, out of about `budget` seconds. A slower one is timed just once."""
    lengths, rounds, times = {}, {}, dict[str, list[float]]()
    for name, chain in chains.items():
        # The first call may compile.
        estimate = _once(chain, 1)
        if estimate < 5 or mx.default_device() == mx.gpu:
            estimate = _once(chain, 1)
        lengths[name] = max(1, min(longest, int(budget / 8 / estimate)))
        rounds[name] = min(15, int(budget / (lengths[name] * estimate)))
        times[name] = [] if rounds[name] > 1 else [estimate]
        if lengths[name] > 1:
            _once(chain, lengths[name])
    for turn in range(max(rounds.values())):
        for name, chain in chains.items():
            if rounds[name] > max(turn, 1):
                times[name].append(_once(chain, lengths[name]))
    return {name: statistics.median(measured) for name, measured in times.items()}
