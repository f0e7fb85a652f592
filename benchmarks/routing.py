"""The routing ops, beside the same jobs in stock operations under mx.compile."""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
from report import Row, microseconds, ratio

import mlx_moe
from mlx_moe._bench.machine import Limits
from mlx_moe._bench.timing import seconds_per_call

EXPERTS, TOP_K, WIDTH = 128, 8, 2048
# Every call's output is kept until its chain ends.
HELD_BYTES = 2**33 if mx.cuda.is_available() else 2**30
Job = Callable[..., Any]


def _jobs(tokens: int) -> Iterator[tuple[str, Job, tuple[Any, ...], int | None]]:
    """Each job, its arguments, and for the copies the bytes that must move."""
    # Multiples of 1/8 leave no near tie for rounding to decide.
    logits = (mx.round(8 * mx.random.normal((tokens, EXPERTS))) / 8).astype(mx.bfloat16)
    x = mx.random.normal((tokens, WIDTH)).astype(mx.bfloat16)
    ids, weights = mlx_moe.route(logits, TOP_K)
    routing = mlx_moe.sort_experts(ids, EXPERTS)
    rows = mlx_moe.permute(x, routing)
    mx.eval(logits, ids, weights, routing, rows)

    def grouped(logits: mx.array) -> Any:
        return mlx_moe.route(logits, TOP_K, score="sigmoid", rank="logit", groups=8, top_groups=4)

    yield "route", lambda logits: mlx_moe.route(logits, TOP_K), (logits,), None
    # On CUDA, MLX cannot sort more rows of groups than this.
    if tokens * 8 < 2**16:
        yield "route, groups", grouped, (logits,), None
    yield "sort_experts", lambda ids: tuple(mlx_moe.sort_experts(ids, EXPERTS)), (ids,), None
    moved = x.nbytes + rows.nbytes
    yield (
        "permute",
        lambda x, *table: mlx_moe.permute(x, mlx_moe.Routing(*table)),
        (x, *routing),
        moved,
    )
    yield (
        "unpermute",
        lambda rows, weights, *table: mlx_moe.unpermute(rows, mlx_moe.Routing(*table), weights),
        (rows, weights, *routing),
        moved,
    )


def _time(name: str, job: Job, arguments: tuple[Any, ...], budget: float) -> dict[str, float]:
    def in_stock(*arguments: Any) -> Any:
        with mlx_moe.engine("stock"):
            return job(*arguments)

    stock = mx.compile(in_stock)
    results = [(r,) if isinstance(r, mx.array) else r for r in (job(*arguments), stock(*arguments))]
    for ours, theirs in zip(*results, strict=True):
        tolerance = 2.0**-7 if mx.issubdtype(ours.dtype, mx.floating) else 0
        if not mx.allclose(ours, theirs, rtol=tolerance, atol=0).item():
            raise SystemExit(f"{name}: the results differ")
    longest = max(1, min(48, HELD_BYTES // sum(array.nbytes for array in results[0])))
    del results
    chains = {
        "ours": lambda count: [job(*arguments) for _ in range(count)],
        "stock": lambda count: [stock(*arguments) for _ in range(count)],
    }
    return seconds_per_call(chains, budget, longest)


def rows(options: argparse.Namespace, limits: Limits) -> Iterator[Row]:
    for tokens in (1, 512, 3277, 32770) if mx.default_device() == mx.gpu else (1, 400, 4000):
        for name, job, arguments, moved in _jobs(tokens):
            seconds = _time(name, job, arguments, options.budget)
            yield {
                "op": name,
                "tokens": tokens,
                "ours": microseconds(seconds["ours"]),
                "stock": microseconds(seconds["stock"]),
                "vs stock": ratio(seconds["stock"], seconds["ours"]),
                "of copy bandwidth": moved and ratio(limits.floor(moved), seconds["ours"]),
            }
