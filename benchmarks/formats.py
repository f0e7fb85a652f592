"""Each format beside 4-bit affine and stock, ragged lengths beside aligned, and the lone op."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace

import mlx.core as mx
from report import Row, check, check_last_token, microseconds, ratio

import mlx_moe
from mlx_moe import ExpertWeights
from mlx_moe._bench.layers import MODELS, Layer, Model, Workload, random_weights
from mlx_moe._bench.timing import Chain, seconds_per_call

TOKENS = (1, 16, 512)
BASE = MODELS["qwen3-30b"]
FORMATS = [
    *(("affine", bits, 64) for bits in (1, 2, 3, 5, 6, 8)),
    *(("affine", 4, group) for group in (32, 128)),
    *(("mxfp4", 4, 32), ("mxfp8", 8, 32), ("nvfp4", 4, 16)),
]
RAGGED = [
    (replace(MODELS["gpt-oss-20b"], width=2816, hidden=2816), MODELS["gpt-oss-20b"]),
    (replace(MODELS["gpt-oss-20b"], width=3072, hidden=3072), MODELS["gpt-oss-20b"]),
    (replace(MODELS["gemma-4-26b"], hidden=768), MODELS["gemma-4-26b"]),
]


def _beside(
    base: Layer, model: Model, budget: float, stock_seconds: float = 0
) -> Iterator[tuple[int, dict[str, float], float]]:
    """Tokens, the seconds of "base", "own" and perhaps "stock", and the ratio of their bytes."""
    layer = Layer(model)
    stock_per_token = 0.0
    for tokens in TOKENS:
        own = Workload(layer, tokens, skewed=False)
        rivals = {
            "base": (Workload(base, tokens, skewed=False), base.ours),
            "own": (own, layer.ours),
        }
        if stock_per_token * tokens < stock_seconds:
            rivals["stock"] = own, layer.stock
        for work, call in rivals.values():
            check_last_token(work, call)
        seconds = seconds_per_call({k: w.chain(call) for k, (w, call) in rivals.items()}, budget)
        stock_per_token = seconds.get("stock", stock_per_token * tokens) / tokens
        yield tokens, seconds, layer.bytes_per_expert / base.bytes_per_expert


def _lone_chain(
    op: Callable[..., mx.array], w: ExpertWeights, x: mx.array, work: Workload, transpose: bool
) -> Chain:
    """Checks our result for the last token first."""
    arrays, options = (
        (w.weight, w.scales, w.biases, None),
        (transpose, w.group_size, w.bits, w.mode),
    )
    mx.eval(x)
    got = mlx_moe.gather_qmm(x, *arrays, work.routings[0], *options)[-1:]
    exact = mlx_moe.reference.gather_qmm(x[-1:], *arrays, work.routings[0][-1:], *options)
    check("gather_qmm", got, mx.array(exact))
    return lambda count: [op(x, *arrays, work.next_ids(), *options) for _ in range(count)]


def _lone_op(base: Layer, budget: float) -> Iterator[Row]:
    for tokens, transpose in [(t, transpose) for transpose in (True, False) for t in TOKENS]:
        # Stock takes half a minute for this on a CPU.
        tokens = min(tokens, 512 if mx.default_device() == mx.gpu else 32)
        work = Workload(base, tokens, skewed=False)
        x = work.x[:, None, None, : BASE.width if transpose else BASE.hidden] + 0
        ops = {"ours": mlx_moe.gather_qmm, "stock": mx.gather_qmm}
        seconds = seconds_per_call(
            {k: _lone_chain(op, base.up, x, work, transpose) for k, op in ops.items()}, budget
        )
        yield {
            "gather_qmm, tokens": tokens,
            "transpose": transpose,
            "ours": microseconds(seconds["ours"]),
            "stock": microseconds(seconds["stock"]),
            "vs stock": ratio(seconds["stock"], seconds["ours"]),
        }


def _ragged_op(ragged: Model, aligned_length: int, budget: float) -> Row:
    """A layer's ragged K is also its N. Here the down projection runs alone, and only K differs."""
    layer = Layer(ragged)
    matrices = {
        ragged.hidden: layer.down,
        aligned_length: random_weights(ragged, ragged.width, aligned_length, layer.dtype),
    }
    row: Row = {"gather_qmm, K": ragged.hidden, "beside": aligned_length}
    for tokens in TOKENS:
        work = Workload(layer, tokens, skewed=False)
        chains = {}
        for length, w in matrices.items():
            x = mx.random.normal((tokens, ragged.top_k, 1, length)).astype(layer.dtype)
            chains[str(length)] = _lone_chain(mlx_moe.gather_qmm, w, x, work, True)
        own, aligned = seconds_per_call(chains, budget).values()
        row[f"time per byte at {tokens}"] = ratio(own / ragged.hidden, aligned / aligned_length)
    return row


def rows(options: argparse.Namespace) -> Iterator[Row]:
    base = Layer(BASE)
    for mode, bits, group in FORMATS:
        model = replace(BASE, mode=mode, bits=bits, group_size=group)
        row: Row = {"format": f"affine {bits}-bit, group {group}" if mode == "affine" else mode}
        # MLX's 1-bit format does not work on CUDA.
        stock_seconds = 0 if bits == 1 and mx.cuda.is_available() else options.stock_seconds
        for tokens, seconds, size in _beside(base, model, options.budget, stock_seconds):
            row[f"{tokens} tokens"] = microseconds(seconds["own"])
            row[f"over 4-bit at {tokens}"] = ratio(seconds["own"] / max(size, 1), seconds["base"])
            row[f"vs stock at {tokens}"] = ratio(seconds.get("stock"), seconds["own"])
        yield row
    for aligned, ragged in RAGGED:
        row = {
            "ragged": f"{ragged.width} x {ragged.hidden}",
            "beside": f"{aligned.width} x {aligned.hidden}",
        }
        for tokens, seconds, size in _beside(Layer(aligned), ragged, options.budget):
            row[f"time per byte at {tokens}"] = ratio(seconds["own"] / size, seconds["base"])
        yield row
    for aligned, ragged in RAGGED:
        yield _ragged_op(ragged, aligned.hidden, options.budget)
    yield from _lone_op(base, options.budget)
