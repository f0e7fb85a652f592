"""`mlx-moe compare`: one realistic expert layer, on every engine and on stock MLX."""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

import mlx.core as mx
from tqdm import tqdm

import mlx_moe
from mlx_moe._bench.layers import MODELS, Layer, LayerCall, Workload, relative_error
from mlx_moe._bench.machine import Limits, describe, measure_limits
from mlx_moe._bench.timing import seconds_per_call

# Rounding to bfloat16 gives about 0.5%, or 1.5% with int8 activations. One missing slot gives 10%.
MOST_ERROR = 0.03
_STOCK = "stock MLX"


@dataclass
class Result:
    tokens: int
    engine: str
    error: float = math.nan
    difference: float = math.nan
    seconds: float = math.nan
    speedup: float = math.nan
    share_of_limit: float = math.nan
    # Why it gave no result, or could not be timed.
    failure: str | None = None

    @property
    def is_right(self) -> bool:
        if self.failure is not None:
            return False
        return self.engine == _STOCK or (self.error < MOST_ERROR and self.difference < MOST_ERROR)


def _on(engine: str, layer: Layer) -> LayerCall:
    def call(x: mx.array, ids: mx.array, weights: mx.array) -> mx.array:
        with mlx_moe.engine(engine):
            return layer.ours(x, ids, weights)

    return call


def _device_of(engine: str) -> mx.DeviceType:
    return mx.cpu if engine.startswith("cpu") else mx.default_device().type


def _compare(
    layer: Layer, tokens: int, engines: list[str], limits: dict[mx.DeviceType, Limits]
) -> list[Result]:
    work = Workload(layer, tokens)
    calls = {name: _on(name, layer) for name in engines} | {_STOCK: layer.stock}
    results = {name: Result(tokens, name) for name in calls}
    outputs: dict[str, mx.array] = {}
    # On CUDA the weights move to whichever side reads them, so each device is timed apart.
    for device in limits:
        with mx.stream(device):
            chains = {}
            for name in (name for name in calls if _device_of(name) == device):
                with _failing(results[name]):
                    output = work.first(calls[name])
                    mx.eval(output)
                    outputs[name], chains[name] = output, work.chain(calls[name])
            with _failing(*(results[name] for name in chains)):
                for name, seconds in (seconds_per_call(chains) if chains else {}).items():
                    results[name].seconds = seconds
    # NumPy is slow, so it checks one token. All tokens are held against the first result.
    exact = layer.exact(work.x[-1:], work.routings[0][-1:], work.weights[-1:])
    working = [results[name] for name in calls if name in outputs]
    for result in working:
        output, limit = outputs[result.engine], limits[_device_of(result.engine)]
        result.error = relative_error(output[-1:], exact)
        result.difference = relative_error(output, outputs[working[0].engine])
        result.speedup = results[_STOCK].seconds / result.seconds
        result.share_of_limit = limit.floor(work.weight_bytes, work.operations) / result.seconds
    return list(results.values())


@contextmanager
def _failing(*results: Result) -> Iterator[None]:
    """A kernel that fails is what a report is for, so it goes in these rows."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        for result in results:
            result.failure = str(error) or type(error).__name__


def _table(report: dict[str, Any], results: list[Result]) -> str:
    machine = report["machine"]
    first = next((result for result in results if result.failure is None), results[0])
    lines = [
        f"One {report['model']} expert layer on {machine['chip']}, MLX {machine['mlx']}",
        "",
        f"tokens  engine       error  vs {first.engine:<9} time, ms  speed-up  of limit",
    ]
    lines += [
        f"{r.tokens:>6}  {r.engine:<10} {r.error:>7.2%}  {r.difference:>12.2%}"
        f" {r.seconds * 1e3:>8.3f}  {r.speedup:>7.1f}x  {r.share_of_limit:>8.0%}"
        f"{'' if r.is_right else '  WRONG'}"
        if r.failure is None
        else f"{r.tokens:>6}  {r.engine:<10} FAILED: {r.failure.splitlines()[0]}"
        for r in results
    ]
    lines += [
        "",
        "error: the last token's, against NumPy. vs: the largest difference of any token.",
        "of limit: speed as a share of the device's memory bandwidth, or of a GPU's dense matmul.",
    ]
    return "\n".join(lines)


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 32768:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to 32768")
    return int(text)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="mlx-moe compare", description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="qwen3-30b", help="whose layer shape")
    parser.add_argument("--tokens", type=_positive, nargs="+", metavar="N")
    parser.add_argument("--engine", action="append", help="only this one; may be repeated")
    parser.add_argument("--json", action="store_true", help="print JSON, to paste into a report")
    options = parser.parse_args(argv)

    named = os.environ.get("MLX_MOE_ENGINE")
    engines = list(dict.fromkeys(options.engine or ([named] if named else mlx_moe.engines())))
    for name in engines:
        # Refuses an engine that is not here, before any work is done.
        mlx_moe.engine(name)
    # Stock MLX takes 60 ms a token on a CPU.
    counts = options.tokens or ([1, 16, 512] if mx.default_device() == mx.gpu else [1, 4, 32])

    results: list[Result] = []
    with tqdm(total=len(counts) + 1, desc="making the layer", leave=False, disable=None) as bar:
        layer = Layer(MODELS[options.model])
        devices = dict.fromkeys(_device_of(name) for name in (_STOCK, *engines))
        limits = {device: measure_limits(device) for device in devices}
        for tokens in counts:
            bar.set_description(f"{tokens} tokens")
            bar.update()
            results += _compare(layer, tokens, engines, limits)

    report = {"machine": describe(), "model": options.model}
    if options.json:
        rows = [
            {
                k: None if isinstance(v, float) and not math.isfinite(v) else v
                for k, v in asdict(r).items()
            }
            for r in results
        ]
        print(json.dumps(report | {"results": rows}, indent=2))
    else:
        print(_table(report, results))
    bad = [result for result in results if not result.is_right]
    for what, has_failed in (("wrong results", False), ("no result", True)):
        if names := sorted({r.engine for r in bad if (r.failure is not None) == has_failed}):
            print(f"mlx-moe: {what} from {', '.join(names)}", file=sys.stderr)
    return 1 if bad else 0
