"""The types and the publishers' layouts as they run, over 4-bit affine in bfloat16."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import mlx.core as mx
from report import Row, check_last_token, microseconds, ratio

from mlx_moe import ExpertWeights, per_block_cast
from mlx_moe._bench.layers import MODELS, UNQUANTIZED, Layer, Model, Workload
from mlx_moe._bench.timing import seconds_per_call


def _converted(layer: Layer, convert: Callable[[ExpertWeights], ExpertWeights]) -> Layer:
    layer.gate, layer.up, layer.down = map(convert, (layer.gate, layer.up, layer.down))
    mx.eval([(w.weight, w.scales, w.biases) for w in (layer.gate, layer.up, layer.down)])
    return layer


def _with_zero_points(model: Model) -> Layer:
    def widen(w: ExpertWeights) -> ExpertWeights:
        assert w.scales is not None and w.biases is not None
        return replace(w, scales=w.scales.astype(mx.float32), biases=w.biases.astype(mx.float32))

    return _converted(Layer(replace(model, group_size=128)), widen)


def _fp8(rows: int, columns: int | None, model: Model) -> Layer:
    def cast(w: ExpertWeights) -> ExpertWeights:
        experts, _, length = w.weight.shape
        block = rows, columns or length
        codes, scales = (
            mx.unflatten(array, 0, (experts, -1))
            for array in per_block_cast(mx.flatten(w.weight, 0, 1), block=block)
        )
        return ExpertWeights(codes, scales, mode="fp8", block=block)

    return _converted(Layer(replace(model, mode=UNQUANTIZED)), cast)


LAYOUTS: dict[str, Callable[[Model], Layer]] = {
    "float16": lambda model: Layer(model, mx.float16),
    "float32": lambda model: Layer(model, mx.float32),
    "int4, groups of 32": lambda model: Layer(replace(model, group_size=32)),
    "int4 with zero points (AWQ, GPTQ)": _with_zero_points,
    "int8": lambda model: Layer(replace(model, bits=8, group_size=128)),
    "FP8 in blocks": partial(_fp8, 128, 128),
    "FP8 by row": partial(_fp8, 1, None),
    "MXFP4": lambda model: Layer(replace(model, mode="mxfp4", group_size=32)),
    "NVFP4": lambda model: Layer(replace(model, mode="nvfp4", group_size=16)),
    "bfloat16": lambda model: Layer(replace(model, mode=UNQUANTIZED)),
}


def rows(options: argparse.Namespace) -> Iterator[Row]:
    """On the first of the models."""
    model = replace(MODELS[options.models[0]], mode="affine", bits=4, group_size=64)
    base = Layer(model)
    bases = [Workload(base, tokens) for tokens in options.tokens]
    for name, make in LAYOUTS.items():
        layer = make(model)
        row: Row = {
            options.models[0]: name,
            "bytes": ratio(layer.bytes_per_expert, base.bytes_per_expert),
        }
        for tokens, usual in zip(options.tokens, bases, strict=True):
            own = Workload(layer, tokens)
            check_last_token(own, layer.ours)
            chains = {"base": usual.chain(base.ours), "own": own.chain(layer.ours)}
            seconds = seconds_per_call(chains, options.budget, len(own.routings))
            row[f"{tokens} tokens"] = microseconds(seconds["own"])
            row[f"over 4-bit at {tokens}"] = ratio(seconds["own"], seconds["base"])
        yield row
