"""Prints what the loops over K cost on an M1, ours beside MLX's, and fails if a goal is missed.

These are counts from Mesa's compiler, which is not Apple's. Nothing is run or timed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from apple_costs import layer
from apple_costs.loops import Compiler, KLoop
from apple_costs.toolchain import set_up
from mlx_moe import _ext
from mlx_moe._bench.layers import MODELS, Model

_TYPES = {"bfloat16": mx.bfloat16, "float16": mx.float16}
_MODEL = MODELS["qwen3-30b"]
_LAYERS = ("qwen3-30b", "qwen3.5-35b", "qwen3-next-80b")


class Row(NamedTuple):
    name: str
    ours: float
    stock: float | None
    most: float | None
    loop: KLoop | None = None

    @property
    def is_missed(self) -> bool:
        return self.most is not None and self.ours > self.most


def _formats() -> Iterator[tuple[str, Model]]:
    for mode in _ext.modes():
        # MLX has no kernel to compare block-scaled FP8 with.
        if mode.is_quantized and mode.name != "fp8":
            for bits in mode.widths:
                name = mode.name + (f"{bits}" if len(mode.widths) > 1 else "")
                yield name, replace(_MODEL, mode=mode.name, bits=bits, group_size=mode.group_size)


def decode(compiler: Compiler, dtype: mx.Dtype) -> Iterator[Row]:
    """One token: cycles of arithmetic per weight, in the costlier pipeline"""
    for name, model in _formats():
        loop = max((m.loops[0] for m in compiler.ours(model, dtype, 1)), key=lambda k: k.arithmetic)
        stock = compiler.stock_gemv(model, dtype).arithmetic
        most = (2.7 if dtype == mx.bfloat16 else 2.3) if name == "affine4" else 0.7 * stock
        yield Row(name, loop.arithmetic, stock, most, loop)


def registers(compiler: Compiler, dtype: mx.Dtype) -> Iterator[Row]:
    """Registers that the loop holds"""
    for name, model in _formats():
        loop = max((m.loops[0] for m in compiler.ours(model, dtype, 1)), key=lambda k: k.registers)
        yield Row(f"gemv, {name}", loop.registers, compiler.stock_gemv(model, dtype).registers, 52)
    for tile in _ext.candidate_tiles(_ext.EngineKind.simdgroup, dtype, True):
        if tile.loop != "gemv":
            matmuls = compiler.ours(_MODEL, dtype, 512, _ext.Plan(tile))
            yield Row(str(tile), max(k.registers for m in matmuls for k in m.loops), None, 80)


def tiles(compiler: Compiler, dtype: mx.Dtype) -> Iterator[Row]:
    """Tiles: instructions per weight, matrix ones aside"""
    stock = compiler.stock_gemm(_MODEL, dtype)
    for pair in zip(*(m.loops for m in compiler.ours(_MODEL, dtype, 512)), strict=True):
        loop = max(pair, key=lambda k: k.instructions)
        theirs = stock.instructions * -(-loop.rows // stock.rows)
        yield Row(
            loop.name, loop.instructions, theirs, theirs / 2 if loop.rows <= 16 else None, loop
        )


def layers(compiler: Compiler, dtype: mx.Dtype) -> Iterator[Row]:
    """A layer's loops with skewed routing: cycles per multiply-add that it needs"""
    for name in _LAYERS:
        model = MODELS[name]
        for tokens in (512, 4096):
            counts = layer.rows_by_expert(model, tokens)
            needed = 3 * int(counts.sum())
            ours = layer.ours(*compiler.ours(model, dtype, tokens), counts) / needed
            stock = layer.stock(compiler.stock_gemm(model, dtype), counts) / needed
            yield Row(f"{name}, {tokens} tokens", ours, stock, stock / 1.6)


def backward(compiler: Compiler, dtype: mx.Dtype) -> Iterator[Row]:
    """Tiles with no transpose: cycles per weight, matrix instructions included, and registers"""
    stock = compiler.stock_gemm(_MODEL, dtype, transpose=False)
    for loop in compiler.untransposed(_MODEL, dtype):
        yield Row(loop.name, loop.cycles, stock.cycles, None, loop)
        yield Row(f"{loop.name}, registers", loop.registers, stock.registers, 80)


_TABLES: dict[str, Callable[[Compiler, mx.Dtype], Iterator[Row]]] = {
    table.__name__: table for table in (decode, registers, tiles, layers, backward)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="apple_costs", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=list(_TABLES))
    parser.add_argument("--types", nargs="+", choices=_TYPES, default=list(_TYPES))
    parser.add_argument("--opcodes", action="store_true", help="list each loop's arithmetic")
    parser.add_argument("--unroll-first", action="store_true", help="another order of LLVM passes")
    options = parser.parse_args()
    set_up()
    compiler, missed = Compiler(unroll_first=options.unroll_first), 0
    for table in map(_TABLES.__getitem__, options.tables):
        print(f"\n{table.__doc__}\n{'':42}{'ours':>8}{'MLX':>8}{'goal':>8}")
        for name in options.types:
            for row in table(compiler, _TYPES[name]):
                figures = "".join(f"{'':8}" if n is None else f"{n:8.2f}" for n in row[1:4])
                print(f"{name:10}{row.name:32}{figures}{'  missed' * row.is_missed}", flush=True)
                missed += row.is_missed
                if options.opcodes and row.loop:
                    counts = row.loop.loop.names().most_common()
                    print(f"{'':12}" + ", ".join(f"{count} {opcode}" for opcode, count in counts))
    print(f"\n{missed} goals missed." if missed else "\nEvery goal is met.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
