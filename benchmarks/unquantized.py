"""Unquantized experts, beside the `mx.gather_mm` path that mlx-lm takes for them."""

import argparse
from collections.abc import Iterator
from dataclasses import replace

import mlx.core as mx
from report import Row, check, microseconds, ratio

from mlx_moe._bench.layers import MODELS, UNQUANTIZED, Layer, Workload
from mlx_moe._bench.timing import seconds_per_call


def rows(options: argparse.Namespace) -> Iterator[Row]:
    on_gpu = mx.default_device() == mx.gpu
    model = replace(MODELS["qwen3-30b"], mode=UNQUANTIZED)
    # On the CPU, stock has only float32.
    for dtype in (mx.bfloat16, mx.float32) if on_gpu else (mx.float32,):
        layer = Layer(model, dtype)
        for tokens in (1, 4, 16, 64, 512, 4096)[: 6 if on_gpu else 5]:
            work = Workload(layer, tokens)
            check((dtype, tokens), work.first(layer.ours), work.first(layer.stock))
            chains = {"ours": work.chain(layer.ours), "stock": work.chain(layer.stock)}
            seconds = seconds_per_call(chains, options.budget, len(work.routings))
            yield {
                "type": str(dtype).removeprefix("mlx.core."),
                "tokens": tokens,
                "ours": microseconds(seconds["ours"]),
                "stock": microseconds(seconds["stock"]),
                "vs stock": ratio(seconds["stock"], seconds["ours"]),
            }
