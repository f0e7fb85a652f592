"""Counts the work of our Metal shaders and of MLX's own on one MoE block, in the simulator.

These are counts, never times. docs/speed.md says what is counted and how the layer is scaled.
"""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np

import mlx_moe
from mlx_moe._bench.layers import Layer, Model, routing

sys.path.append(str(Path(__file__).parents[1] / "tools"))
from metalsim import LaunchRecord, Options, simulate, stock
from report import check

ENGINES = ("simdgroup", "nax")
# Experts and tokens. Top-2 of 32 gives an expert as many rows as Qwen3's top-8 of 128 does.
CASES = tuple((32, tokens) for tokens in (1, 8, 32, 64, 256, 1024, 2048))
# Narrow, since the counts per weight hardly depend on these.
WIDTHS = (512, 128)
_TOP_K = 2
_PRODUCTS_PER_INSTRUCTION = {"simdgroup": 8 * 8 * 8, "nax": 16 * 32 * 16}
_CODE_BUFFERS = ("w", "gate_codes", "up_codes")
# The op tests look for races, which would double the time here.
_OPTIONS = Options(checks=False)


@dataclass
class Counts:
    launches: int = 0
    device_bytes: int = 0
    code_bytes: int = 0
    matrix_instructions: int = 0

    def add(self, launch: LaunchRecord) -> None:
        self.launches += 1
        self.device_bytes += launch.bytes_loaded + launch.bytes_stored
        self.code_bytes += sum(launch.loads.get(name, 0) for name in _CODE_BUFFERS)
        self.matrix_instructions += launch.matrix_instructions

    def add_by_shape(self, output: mx.array, *inputs: mx.array) -> mx.array:
        """An operation that is not simulated costs the least it could: one pass in one launch."""
        self.launches += 1
        self.device_bytes += sum(array.nbytes for array in (output, *inputs))
        return output

    def add_gather(self, output: mx.array, indices: mx.array) -> mx.array:
        return self.add_by_shape(output, output, indices)


@dataclass
class Comparison:
    engine: str
    layer: Layer
    rows_by_expert: list[int]
    ours: Counts
    stock: Counts

    @property
    def tokens(self) -> int:
        return sum(self.rows_by_expert) // _TOP_K

    @property
    def rows_per_expert(self) -> float:
        return sum(self.rows_by_expert) / len(self.rows_by_expert)

    def reads(self, counts: Counts) -> float:
        """How often the codes of an expert that has rows are loaded, on average."""
        model = self.layer.model
        per_expert = 3 * model.width * model.hidden * model.bits // 8
        return counts.code_bytes / (per_expert * sum(rows > 0 for rows in self.rows_by_expert))

    def padding(self, counts: Counts) -> int:
        """Matrix instructions beyond those that all the rows would need."""
        products = 3 * sum(self.rows_by_expert) * self.layer.model.width * self.layer.model.hidden
        needed = products // _PRODUCTS_PER_INSTRUCTION[self.engine]
        return max(0, counts.matrix_instructions - needed)


def _our_block(engine: str, layer: Layer, x: mx.array, logits: mx.array) -> tuple[mx.array, Counts]:
    with simulate(engine, checks=_OPTIONS.checks) as run:
        y = layer.ours(x, *mlx_moe.route(logits, _TOP_K))
        mx.eval(y)
    counts = Counts()
    for launch in run.launches:
        counts.add(launch)
    return y, counts


def _stock_block(
    engine: str, layer: Layer, x: mx.array, logits: mx.array
) -> tuple[mx.array, Counts]:
    """The steps of mlx-lm's Qwen3 block, with MLX's shaders for the three matmuls."""
    counts = Counts()
    step, gather = counts.add_by_shape, counts.add_gather

    scores = step(mx.softmax(logits, -1, precise=True), logits)
    ids = step(mx.argpartition(scores, -_TOP_K), scores)[:, -_TOP_K:]
    weights = gather(mx.take_along_axis(scores, ids, -1), ids)
    total = step(weights.sum(-1, keepdims=True), weights)
    weights = step(weights / total, weights, total)

    experts, is_sorted = ids.flatten(), ids.size >= 64
    if is_sorted:
        order = step(mx.argsort(experts), experts)
        inverse = step(mx.argsort(order), order)
        tokens = step(order // _TOP_K, order)
        rows, experts = gather(x[tokens], tokens), gather(experts[order], order)
    else:
        # MLX broadcasts these rows, at no cost.
        rows = mx.repeat(x, _TOP_K, 0)

    def project(rows: mx.array, w: mlx_moe.ExpertWeights) -> mx.array:
        assert w.biases is not None
        format = layer.model.group_size, layer.model.bits
        problem = stock.Problem(rows, w.weight, w.scales, w.biases, np.array(experts), *format)
        y, launch = stock.matmul(problem, engine, _OPTIONS, is_sorted=is_sorted)
        counts.add(launch)
        return y

    gate, up = project(rows, layer.gate), project(rows, layer.up)
    rows = project(step(gate * mx.sigmoid(gate) * up, gate, up), layer.down)
    if is_sorted:
        rows = gather(rows[inverse], inverse)
    rows = step(rows.reshape(*ids.shape, -1) * weights[..., None], rows, weights)
    return step(rows.sum(-2), rows), counts


def compare(
    widths: Sequence[int] = WIDTHS, cases: Sequence[Sequence[int]] = CASES
) -> list[Comparison]:
    """Every case on both engines, with each output checked against NumPy."""
    width, hidden = widths
    comparisons = []
    with mx.stream(mx.cpu):
        mx.random.seed(0)
        layer_of = cache(lambda experts: Layer(Model(experts, _TOP_K, width, hidden)))
        for experts, tokens in cases:
            layer = layer_of(experts)
            # Logits this far apart cannot tie, so every path picks the same experts.
            rng = np.random.default_rng(tokens)
            ranks = rng.random((tokens, experts)).argsort()
            chosen = np.array(routing(layer.model, tokens, rng))
            np.put_along_axis(ranks, chosen, experts + np.arange(_TOP_K), -1)
            x, logits = layer.inputs(tokens)[0], mx.array(ranks / 8).astype(layer.dtype)
            ids, weights = map(mx.array, mlx_moe.reference.route(logits, _TOP_K))
            exact = mx.array(layer.exact(x, ids, weights))
            rows_by_expert = np.bincount(np.array(ids).ravel(), minlength=experts).tolist()
            for engine in ENGINES:
                sides = []
                for block in (_our_block, _stock_block):
                    y, counts = block(engine, layer, x, logits)
                    check((block.__name__, engine, tokens), y, exact)
                    sides.append(counts)
                comparisons.append(Comparison(engine, layer, rows_by_expert, *sides))
    return comparisons


def _table(comparisons: list[Comparison]) -> str:
    lines = [
        "| Engine | Tokens | Experts | Rows per expert | Launches | Reads of weights"
        " | Device MB | Ours over stock | Instructions on padding |",
        "|---" * 9 + "|",
    ]
    for c in sorted(comparisons, key=lambda c: ENGINES.index(c.engine)):
        sides = c.ours, c.stock
        cells = (
            *(c.engine, c.tokens, c.layer.model.experts, f"{c.rows_per_expert:g}"),
            " / ".join(str(side.launches) for side in sides),
            " / ".join(f"{c.reads(side):.2f}" for side in sides),
            " / ".join(f"{side.device_bytes / 1e6:.1f}" for side in sides),
            f"{c.ours.device_bytes / c.stock.device_bytes:.2f}",
            " / ".join(f"{c.padding(side):,}" for side in sides),
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs=2, default=WIDTHS, metavar=("MODEL", "EXPERT"))
    parser.add_argument("--case", type=int, nargs=2, action="append", metavar=("EXPERTS", "TOKENS"))
    options = parser.parse_args()
    comparisons = compare(options.widths, options.case or CASES)
    print("Each pair is ours / stock MLX. These are counts from a simulator, never times.\n")
    print(_table(comparisons))


if __name__ == "__main__":
    main()
