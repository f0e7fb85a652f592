"""Each weight format beside 4-bit affine, ragged lengths beside aligned ones, and the lone op."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import mlx.core as mx
from report import Row, check, microseconds, ratio

import mlx_moe
from mlx_moe._bench.layers import MODELS, Layer, Model, Workload
from mlx_moe._bench.timing import seconds_per_call
from mlx_moe._stock.products import integer_codes

TOKENS = (1, 16, 512)
BASE = MODELS["qwen3-30b"]
FORMATS = [
    *(("affine", bits, 64) for bits in (1, 2, 3, 5, 6, 8)),
    *(("affine", 4, group) for group in (32, 128)),
    *(("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)),
]
RAGGED = [
    (replace(MODELS["gpt-oss-20b"], width=3072, hidden=3072), MODELS["gpt-oss-20b"]),
    (replace(MODELS["gemma-4-26b"], hidden=768), MODELS["gemma-4-26b"]),
]


def _check_one_token(work: Workload) -> None:
    """Against dequantized weights, since MLX's own products take long to compile on CUDA."""
    layer, ids = work.layer, work.routings[0][-1]

    def project(rows: mx.array, w: mlx_moe.ExpertWeights) -> mx.array:
        if w.biases is None:
            matrices = mx.dequantize(w.weight[ids], w.scales[ids], mode=w.mode)
        else:
            codes = integer_codes(w.weight[ids], layer.model.bits).reshape(*w.scales[ids].shape, -1)
            matrices = (codes * w.scales[ids][..., None] + w.biases[ids][..., None]).flatten(-2)
        return (matrices.astype(mx.float32) * rows[..., None, :]).sum(-1)

    gate = project(work.x[-1], layer.gate)
    rows = project(gate * mx.sigmoid(gate) * project(work.x[-1], layer.up), layer.down)
    check(layer.model, work.first(layer.ours)[-1], (rows * work.weights[-1][:, None]).sum(0))


def _beside(base: Layer, model: Model, budget: float) -> Iterator[tuple[int, float, float, float]]:
    """Tokens, the base's time, the model's, and the ratio of their bytes."""
    layer = Layer(model)
    for tokens in TOKENS:
        works = {"base": Workload(base, tokens), "own": Workload(layer, tokens)}
        for work in works.values():
            _check_one_token(work)
        seconds = seconds_per_call({k: w.chain(w.layer.ours) for k, w in works.items()}, budget)
        yield (
            tokens,
            seconds["base"],
            seconds["own"],
            layer.bytes_per_expert / base.bytes_per_expert,
        )


def _lone_op(base: Layer, budget: float) -> Iterator[Row]:
    w = base.up
    for tokens, transpose in [(t, transpose) for transpose in (True, False) for t in TOKENS]:
        # Stock takes half a minute for this on a CPU.
        tokens = min(tokens, 512 if mx.default_device() == mx.gpu else 32)
        work = Workload(base, tokens)
        x = work.x[:, None, None, : BASE.width if transpose else BASE.hidden] + 0
        mx.eval(x)

        def calls(
            op: Callable[..., mx.array], x: mx.array, work: Workload, transpose: bool, count: int
        ) -> list[mx.array]:
            return [
                op(x, w.weight, w.scales, w.biases, None, work.next_ids(), transpose)
                for _ in range(count)
            ]

        ops = {"ours": mlx_moe.gather_qmm, "stock": mx.gather_qmm}
        arguments = (x[-1:], w.weight, w.scales, w.biases, None, work.routings[0][-1:], transpose)
        got = mlx_moe.gather_qmm(x, *arguments[1:5], work.routings[0], transpose)[-1:]
        check("gather_qmm", got, mx.array(mlx_moe.reference.gather_qmm(*arguments)))
        seconds = seconds_per_call(
            {k: partial(calls, op, x, work, transpose) for k, op in ops.items()}, budget
        )
        yield {
            "gather_qmm, tokens": tokens,
            "transpose": transpose,
            "ours": microseconds(seconds["ours"]),
            "stock": microseconds(seconds["stock"]),
            "vs stock": ratio(seconds["stock"], seconds["ours"]),
        }


def rows(options: argparse.Namespace) -> Iterator[Row]:
    base = Layer(BASE)
    for mode, bits, group in FORMATS:
        model = replace(BASE, mode=mode, bits=bits, group_size=group)
        row: Row = {"format": f"affine {bits}-bit, group {group}" if mode == "affine" else mode}
        for tokens, base_time, time, size in _beside(base, model, options.budget):
            row[f"{tokens} tokens"] = microseconds(time)
            row[f"over 4-bit at {tokens}"] = ratio(time / max(size, 1), base_time)
        yield row
    for aligned, ragged in RAGGED:
        row = {
            "ragged": f"{ragged.width} x {ragged.hidden}",
            "beside": f"{aligned.width} x {aligned.hidden}",
        }
        for tokens, base_time, time, size in _beside(Layer(aligned), ragged, options.budget):
            row[f"time per byte at {tokens}"] = ratio(time / size, base_time)
        yield row
    yield from _lone_op(base, options.budget)
