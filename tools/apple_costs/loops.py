"""The loops over K of the kernels that our planner picks, and of MLX's for the same job."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
from metalsim.stock import INSTALLED

from apple_costs.listing import Cost, Loop, read
from apple_costs.toolchain import Kernel, compile_for_agx
from mlx_moe import Activation, ExpertWeights, _engines, _ext
from mlx_moe._bench.layers import Model

# What an 8 x 8 x 8 matrix instruction takes at the least, of the pipeline for floats.
MATRIX_CYCLES = 16
_TYPES = {mx.bfloat16: "bfloat", mx.float16: "half"}


@dataclass(frozen=True)
class KLoop:
    """A loop in which each thread decodes `weights` weights a turn, for `rows` rows of x."""

    name: str
    rows: int
    weights: int
    loop: Loop

    def __post_init__(self) -> None:
        # A compiler that rewrote some of the stand-ins would make the loop look cheaper.
        found, needed = self.loop.matrix_instructions, self.weights * self.rows // 16
        if found not in (0, needed):
            raise RuntimeError(f"{self.name} shows {found} matrix instructions, but has {needed}")

    @property
    def arithmetic(self) -> float:
        """Cycles per weight of the costlier pipeline, for decoding and multiplying alone."""
        cost = Cost.of(self.loop.data)
        return max(cost.fscib, cost.ic) / self.weights

    @property
    def instructions(self) -> float:
        """Per weight, matrix ones aside."""
        return len(self.loop.code) / self.weights

    @property
    def cycles(self) -> float:
        """Per weight, for the whole loop."""
        cost = Cost.of(self.loop.code)
        matrix = MATRIX_CYCLES * self.loop.matrix_instructions
        return max(cost.fscib + matrix, cost.ic) / self.weights

    @property
    def registers(self) -> int:
        return round(self.loop.registers)


class Matmul(NamedTuple):
    tile: _ext.Tile
    loops: list[KLoop]
    """By rising count of rows."""


class Compiler:
    def __init__(self, *, unroll_first: bool) -> None:
        self.unroll_first = unroll_first
        self._compiled = functools.cache(self._compile)

    def _compile(self, source: str, entry: str, threads: int) -> list[Loop]:
        """The innermost loops that multiply, shortest first."""
        # MLX's function constants say that M, N and K are aligned.
        kernel = Kernel(source, entry, threads, {200: True, 201: True, 202: True})
        listing = compile_for_agx(kernel, [INSTALLED / "include"], unroll_first=self.unroll_first)
        busy = [
            loop
            for loop in read(listing).loops
            if loop.matrix_instructions or loop.names()["ffma"] + loop.names()["fadd"] >= 24
        ]
        inner = [a for a in busy if not any(b is not a and b.blocks[0] in a.blocks for b in busy)]
        return sorted(inner, key=lambda loop: (loop.matrix_instructions, len(loop.code)))

    def ours(
        self, model: Model, dtype: mx.Dtype, tokens: int, plan: _ext.Plan | None = None
    ) -> tuple[Matmul, Matmul]:
        """Gate and up, and down."""
        planned = _plan(model, dtype, tokens, plan)
        kernels = [k for k in planned.unchecked if k.entry.startswith(("gemv", "gemm"))]
        first, down = (
            Matmul(tile, self._named(tile, model, k))
            for tile, k in zip((planned.plan.tile, planned.plan.down), kernels, strict=True)
        )
        return first, down

    def untransposed(self, model: Model, dtype: mx.Dtype) -> list[KLoop]:
        """The default loops of a backward pass's matmuls, for 8 and 16 rows."""
        planned = _ext.plan_gather_qmm(
            _asking(None),
            mx.cpu,
            mx.zeros((512, 1, 1, model.hidden), dtype),
            _weights(model, dtype, model.hidden, model.width),
            None,
            mx.zeros((512, model.top_k), mx.uint32),
            False,
        )
        (kernel,) = (k for k in planned.unchecked if k.entry.startswith("gemm"))
        loops = self._compiled(kernel.source, f"moe::{kernel.entry}", kernel.most_threads)
        return [
            KLoop(f"untransposed {rows}", rows, 64, loop)
            for rows, loop in zip((8, 16), loops, strict=True)
        ]

    def _named(self, tile: _ext.Tile, model: Model, kernel: _ext.Kernel) -> list[KLoop]:
        loops = self._compiled(kernel.source, f"moe::{kernel.entry}", kernel.most_threads)
        pack = 16 if model.bits > 5 or model.group_size == 16 else 32
        dots = {"gemv": 1, "vector": tile.bm, "simdgroup": 2 * (tile.bn == 64)}.get(tile.loop, 0)
        shapes = [("vector", m, 4 * pack if m == 1 else 64) for m in (1, 2, 4) if m <= dots]
        if tile.loop == "staged":
            shapes = [(tile.loop, tile.bm, tile.bn * tile.bk // 128)]
        elif tile.loop == "simdgroup":
            shapes += [(tile.loop, rows, tile.bn // 2) for rows in range(8, tile.bm + 1, 8)]
        # The loop for one row has the longest packs, so it need not be the shortest.
        loops = sorted(loops, key=lambda loop: (loop.matrix_instructions, loop.names()["ffma"]))
        return [
            KLoop(f"{name} {rows}", rows, weights, loop)
            for (name, rows, weights), loop in zip(shapes, loops, strict=True)
        ]

    def _stock(self, header: str, entry: str) -> list[Loop]:
        names = ("utils.h", "steel/gemm/gemm.h", "quantized_utils.h", header)
        source = "".join(f'#include "mlx/backend/metal/kernels/{name}"\n' for name in names)
        return self._compiled(source, entry, 64)

    def stock_gemv(self, model: Model, dtype: mx.Dtype) -> KLoop:
        """MLX's fast form, although it takes that only for some K."""
        kind, header = (
            ("affine", "quantized.h") if model.mode == "affine" else ("fp", "fp_quantized.h")
        )
        entry = f"{kind}_gather_qmv_fast<{_TYPES[dtype]}, {model.group_size}, {model.bits}>"
        per_row = {1: 32, 2: 16, 3: 16, 4: 16, 5: 16, 6: 8, 8: 8}[model.bits]
        return KLoop("MLX qmv_fast", 1, 4 * per_row, self._stock(header, entry)[0])

    def stock_gemm(self, model: Model, dtype: mx.Dtype, *, transpose: bool = True) -> KLoop:
        """The cheaper of its loops, which is for whole tiles."""
        packing = f"{_TYPES[dtype]}, {model.group_size}, {model.bits}"
        entry = f"affine_gather_qmm_rhs<{packing}, false, {str(transpose).lower()}>"
        return KLoop("MLX qmm_rhs", 16, 16, self._stock("quantized.h", entry)[0])


def _weights(model: Model, dtype: mx.Dtype, n: int, k: int) -> ExpertWeights:
    zeros = mx.zeros((model.experts, n, k), dtype)
    arrays = mx.quantize(zeros, model.group_size, model.bits, mode=model.mode)
    return ExpertWeights(*arrays, mode=model.mode)


def _asking(plan: _ext.Plan | None) -> _ext.Engine:
    """An op names the kernels that have yet to pass their check, which here is all of them."""
    return _engines.Path("simdgroup", simulated=True, self_checks=True, plan=plan).engine


def _plan(model: Model, dtype: mx.Dtype, tokens: int, plan: _ext.Plan | None) -> _ext.Planned:
    up = _weights(model, dtype, model.hidden, model.width)
    down = _weights(model, dtype, model.width, model.hidden)
    x, ids = mx.zeros((tokens, model.width), dtype), mx.zeros((tokens, model.top_k), mx.uint32)
    swiglu = Activation("swiglu").fields
    return _ext.plan_expert_mlp(
        _asking(plan), mx.cpu, x, ids, ids.astype(dtype), up, up, down, swiglu, None, None, False
    )
