"""Times the Qwen3-30B-A3B expert layer on the CPU, in mlx_moe and in each of ggml's 4-bit kernels.

Give it the libggml-cpu shared library of a ggml that was built for this machine.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
from ggml_layer import FOUR_BIT_TYPES, Floats, Ggml, GgmlLayer, UnsupportedError
from numpy.typing import NDArray

import mlx_moe

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 128, 8, 2048, 768
# Rounding activations to int8 costs about 2%; a wrong kernel is off by far more.
MAX_ERROR = 0.05
# Lets one library's spinning threads go to sleep before the other is timed.
SETTLE_SECONDS = 0.02

Routings = NDArray[np.int32]  # [calls, tokens, TOP_K]
# Makes every call, and returns the seconds per call and the last output's relative error.
Contender = Callable[[Floats, Routings], tuple[float, float]]


def relative_error(y: Floats, x: Floats, matrices: list[Floats]) -> float:
    """Every expert holds the same values, and a token's routing weights add up to one."""
    gate, up, down = matrices
    # einsum leaves the threads of the BLAS asleep, so a few tokens must do.
    x, y = x[-4:], y[-4:]
    g, u = np.einsum("th,ih->ti", x, gate), np.einsum("th,ih->ti", x, up)
    wanted = np.einsum("ti,hi->th", g / (1 + np.exp(-g)) * u, down)
    return float(np.sqrt(np.square(y - wanted).sum() / np.square(wanted).sum()))


def time_ggml(layer: GgmlLayer, x: Floats, routings: Routings) -> tuple[float, float]:
    seconds = 0.0
    for ids in routings:
        layer.set_input(x, ids)
        start = time.perf_counter()
        layer.compute()
        seconds += time.perf_counter() - start
    error = relative_error(layer.output().mean(axis=1), x, layer.dequantized)
    return seconds / len(routings), error


class OurLayer:
    def __init__(self, matrices: list[Floats]) -> None:
        self.projections: list[mlx_moe.ExpertWeights] = []
        self.dequantized: list[Floats] = []
        for matrix in matrices:
            codes, scales, biases = mx.quantize(mx.array(matrix).astype(mx.bfloat16), 64, 4)
            values = mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32))
            self.dequantized.append(np.array(values))
            stacked = [mx.stack([part] * EXPERTS) for part in (codes, scales, biases)]
            mx.eval(stacked)
            self.projections.append(mlx_moe.ExpertWeights(*stacked))

    def time(self, x: Floats, routings: Routings, int8: bool) -> tuple[float, float]:
        """All calls run under one eval, as a model's layers do."""
        gate, up, down = self.projections
        rows, all_ids = mx.array(x).astype(mx.bfloat16), [mx.array(ids) for ids in routings]
        weights = mx.full(all_ids[0].shape, 1 / TOP_K)
        mx.eval(rows, weights)
        start = time.perf_counter()
        with mlx_moe.engine(os.environ.get("MLX_MOE_ENGINE", "cpu") + ":int8" * int8):
            outputs = [
                mlx_moe.expert_mlp(rows, ids, weights, gate=gate, up=up, down=down)
                for ids in all_ids
            ]
        mx.eval(outputs)
        seconds = (time.perf_counter() - start) / len(routings)
        y = np.array(outputs[-1].astype(mx.float32))
        return seconds, relative_error(y, x, self.dequantized)


def ggml_layers(ggml: Ggml, matrices: list[Floats]) -> dict[str, GgmlLayer]:
    layers = {}
    for name in FOUR_BIT_TYPES:
        for layout, buffer_type in ggml.buffer_types().items():
            with contextlib.suppress(UnsupportedError):
                layer = GgmlLayer(ggml, matrices, EXPERTS, name, buffer_type)
                layers[f"ggml {name} {layout}"] = layer
    return layers


def uniform_routings(tokens: int, random: np.random.Generator) -> Routings:
    """Single tokens take the experts in turn, so that no cache serves them."""
    if tokens == 1:
        return np.tile(np.arange(EXPERTS, dtype=np.int32), 3).reshape(-1, 1, TOP_K)
    scores = random.random((max(1, 96 // tokens), tokens, EXPERTS))
    return np.ascontiguousarray(scores.argsort()[..., :TOP_K], dtype=np.int32)


def compare(
    contenders: dict[str, Contender], tokens: int, rounds: int, random: np.random.Generator
) -> bool:
    """Prints the medians of interleaved rounds, and says whether every output was right."""
    x = random.standard_normal((tokens, HIDDEN), dtype=np.float32)
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        routings = uniform_routings(tokens, random)
        for name, contender in contenders.items():
            time.sleep(SETTLE_SECONDS)
            results[name].append(contender(x, routings))
    medians = {name: statistics.median(s for s, _ in runs) for name, runs in results.items()}
    errors = {name: float(np.max([e for _, e in runs])) for name, runs in results.items()}
    best = min(seconds for name, seconds in medians.items() if name.startswith("ggml"))
    for name, seconds in medians.items():
        print(
            f"{tokens:6} {name:22} {seconds * 1e3:9.2f} {best / seconds:12.2f}x {errors[name]:7.2%}"
        )
    return all(error < MAX_ERROR for error in errors.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="path of libggml-cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512])
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="for both libraries")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if min(*options.tokens, options.threads, options.rounds) < 1:
        parser.error("--tokens, --threads and --rounds must be positive")
    try:
        ggml = Ggml(options.library, options.threads)
    except (OSError, AttributeError) as error:
        parser.error(f"{options.library} is not ggml's CPU library: {error}")
    os.environ["MLX_MOE_THREADS"] = str(options.threads)
    mx.set_default_device(mx.Device(mx.cpu))

    random = np.random.default_rng(0)
    shapes = (INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)
    matrices = [0.02 * random.standard_normal(shape, dtype=np.float32) for shape in shapes]
    ours, theirs = OurLayer(matrices), ggml_layers(ggml, matrices)
    contenders: dict[str, Contender] = {
        "mlx_moe": partial(ours.time, int8=False),
        "mlx_moe int8": partial(ours.time, int8=True),
        **{name: partial(time_ggml, layer) for name, layer in theirs.items()},
    }
    print(f"tokens {'':22} {'ms':>9} {'vs best ggml':>13} {'error':>7}")
    right = True
    for tokens in options.tokens:
        for layer in theirs.values():
            layer.prepare(tokens, TOP_K)
        right &= compare(contenders, tokens, options.rounds, random)
    if not right:
        print(f"An output is more than {MAX_ERROR:.0%} from its reference.", file=sys.stderr)
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
