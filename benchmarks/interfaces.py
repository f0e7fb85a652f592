"""The layer through each library's patched module, over the op. And a process's first call."""

import argparse
import importlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from layer import fits, switch_glu
from report import Row, check_last_token, microseconds, ratio

import mlx_moe
from mlx_moe._bench.layers import MODELS, Layer, LayerCall, Workload
from mlx_moe._bench.timing import seconds_per_call

FIRST_CALLS = """
import sys, time
import mlx.core as mx
from mlx_moe._bench.layers import MODELS, Layer, Workload

layer = Layer(MODELS["qwen3-30b"])
for tokens in map(int, sys.argv[1:]):
    work = Workload(layer, tokens)
    start = time.perf_counter()
    mx.eval(work.first(layer.ours))
    print(time.perf_counter() - start)
"""


def _patched(layer: Layer, library: str) -> LayerCall:
    module = switch_glu(layer, importlib.import_module(f"{library}.models.switch_layers"))
    mlx_moe.patch(module.eval(), strict=True, tune=False)
    if library == "mlx_vlm":
        return lambda x, ids, weights: module(x[None], ids[None], weights[None])[0]
    return lambda x, ids, weights: (module(x, ids) * weights[..., None]).sum(-2)


def rows(options: argparse.Namespace) -> Iterator[Row]:
    libraries = [name for name in ("mlx_lm", "mlx_vlm") if importlib.util.find_spec(name)]
    for name in (name for name in options.models if fits(MODELS[name], max(options.tokens))):
        layer = Layer(MODELS[name])
        calls = {"op": layer.ours, **{library: _patched(layer, library) for library in libraries}}
        for tokens in options.tokens:
            work = Workload(layer, tokens)
            for call in calls.values():
                check_last_token(work, call)
            chains = {key: work.chain(call) for key, call in calls.items()}
            seconds = seconds_per_call(chains, options.budget, len(work.routings))
            yield {
                "model": name,
                "tokens": tokens,
                "op": microseconds(seconds["op"]),
                **{f"{key} over op": ratio(seconds[key], seconds["op"]) for key in libraries},
            }


def first_call_rows(options: argparse.Namespace) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache:
        for process in ("first", "second"):
            printed = subprocess.check_output(
                [sys.executable, "-c", FIRST_CALLS, *map(str, options.tokens)],
                env=os.environ | {"MLX_MOE_CACHE": cache},
            )
            times = zip(options.tokens, map(float, printed.split()), strict=True)
            yield {"process": process, **{f"{n} tokens, s": round(s, 3) for n, s in times}}
