"""Launches of MLX's own gather_qmm shaders, read unmodified from an MLX package.

They are known to work on Apple GPUs, so they calibrate the simulator, and their counters are the
baseline for ours. Tiles and grids follow MLX's host code, mlx/backend/metal/quantized.cpp.
"""

import re
import struct
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from metalsim.lowering import kernel_parameters
from metalsim.machine import execute
from metalsim.records import Buffer, Launch, LaunchRecord, Options, Size

INSTALLED = Path(str(distribution("mlx").locate_file("mlx")))

_METAL_TYPES = {mx.float16: "float16_t", mx.bfloat16: "bfloat16_t", mx.float32: "float"}
_HEADERS = {
    "simdgroup": ("utils.h", "steel/gemm/gemm.h", "quantized_utils.h", "quantized.h"),
    "nax": (
        "utils.h",
        "steel/gemm/gemm.h",
        "steel/gemm/nax.h",
        "steel/gemm/loader.h",
        "quantized_nax.h",
    ),
}


@dataclass(frozen=True)
class Problem:
    """y[i] = x[i] @ dequantize(w[ids[i]]).T, for affine weights [E, N, K] and x [M, K]."""

    x: mx.array
    w: mx.array
    scales: mx.array
    biases: mx.array
    ids: NDArray[np.uint32]
    group_size: int
    bits: int

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """E, M, N and K."""
        return self.w.shape[0], self.x.shape[0], self.w.shape[1], self.x.shape[1]


@dataclass(frozen=True)
class _Dispatch:
    package: Path
    engine: str
    name: str
    arguments: list[Any]
    """Template arguments, after the type, group size and bits."""
    values: dict[str, Any]
    """Further buffers, by the names of the kernel's parameters."""
    grid: Size
    threads: Size
    constants: dict[int, bool]


def matmul(
    problem: Problem, engine: str, options: Options, *, is_sorted: bool
) -> tuple[mx.array, LaunchRecord]:
    """The kernel that `mx.gather_qmm` picks on a GPU whose best engine is `engine`."""
    experts, m, _, _ = problem.sizes
    if is_sorted and m >= 16 and m // experts >= 4:
        return sorted_matmul(problem, engine, options)
    return matmul_per_row(problem, options)


def sorted_matmul(
    problem: Problem, engine: str, options: Options, package: Path = INSTALLED
) -> tuple[mx.array, LaunchRecord]:
    """The tiled kernel that MLX uses for sorted ids, on "nax" or "simdgroup"."""
    experts, m, n, k = problem.sizes
    name, tile, simds = "affine_gather_qmm_rhs", (16, 32, 32), (1, 2)
    if engine == "nax":
        name, tile, simds = f"{name}_nax", (32 if m // experts < 64 else 64, 64, 64), (2, 2)
    source = _flatten(package, engine)
    tiles = -(-m // tile[0])
    # Older releases let a tile span experts, and order their template parameters differently.
    if any(parameter.name == "offsets" for parameter in kernel_parameters(source, name)):
        arguments, tiles = ["false", "true", *tile, *simds], tiles + experts
    else:
        arguments = [*tile, *simds, "true"]
    values = {
        "indices": problem.ids,
        "offsets": np.searchsorted(problem.ids, np.arange(experts)).astype(np.int32),
        "M": m,
        "N": n,
        "K": k,
        "num_groups": experts,
    }
    aligned = {200: m % tile[0] == 0, 201: n % tile[1] == 0, 202: k % tile[2] == 0}
    grid, threads = (-(-n // tile[1]), tiles, 1), (32, simds[1], simds[0])
    dispatch = _Dispatch(package, engine, name, arguments, values, grid, threads, aligned)
    return _run(problem, dispatch, options)


def matmul_per_row(problem: Problem, options: Options) -> tuple[mx.array, LaunchRecord]:
    """The matrix-vector kernel that MLX uses for few or unsorted rows."""
    experts, m, n, k = problem.sizes
    name = "affine_gather_qmv_fast" if n % 8 == 0 and k % 512 == 0 else "affine_gather_qmv"

    def strides(array: mx.array) -> NDArray[np.int64]:
        return np.array([array[0].size], np.int64)

    values = {
        "lhs_indices": np.arange(m, dtype=np.uint32),
        "rhs_indices": problem.ids,
        "in_vec_size": k,
        "out_vec_size": n,
        "batch_ndims": 1,
        "batch_shape": m,
        "x_batch_ndims": 1,
        "x_shape": np.array([m, 1, k], np.int32),
        "w_batch_ndims": 1,
        "w_shape": experts,
        "x_strides": strides(problem.x),
        "w_strides": strides(problem.w),
        "s_strides": strides(problem.scales),
        "b_strides": strides(problem.biases),
        "lhs_strides": np.ones(1, np.int64),
        "rhs_strides": np.ones(1, np.int64),
    }
    grid, threads = (1, -(-n // 8), m), (32, 2, 1)
    dispatch = _Dispatch(INSTALLED, "simdgroup", name, [], values, grid, threads, {})
    return _run(problem, dispatch, options)


def _run(problem: Problem, dispatch: _Dispatch, options: Options) -> tuple[mx.array, LaunchRecord]:
    _, m, n, _ = problem.sizes
    name, dtype = dispatch.name, problem.x.dtype
    source = _flatten(dispatch.package, dispatch.engine)
    y = np.empty((m, n * dtype.size), np.uint8)
    arrays = {"x": problem.x, "w": problem.w, "scales": problem.scales, "biases": problem.biases}
    named = {key: _input_buffer(value) for key, value in (arrays | dispatch.values).items()}
    named["y"] = Buffer.of(y, is_output=True)

    arguments = [_METAL_TYPES[dtype], problem.group_size, problem.bits, *dispatch.arguments]
    entry = f"{name}<{', '.join(map(str, arguments))}>"
    launch = Launch(
        name=name,
        entry=entry,
        source=f'{source}template [[host_name("{name}")]] [[kernel]] decltype({entry}) {entry};',
        buffers=[named[p.name] for p in kernel_parameters(source, name) if p.name in named],
        grid=dispatch.grid,
        threads=dispatch.threads,
        constants=dispatch.constants,
        # Older releases leave their methods without the address space that Metal 4.1 wants.
        newest_version=410 if dispatch.package == INSTALLED else 400,
        barriers_must_match=dispatch.engine != "nax",
    )
    record = execute(launch, options)
    return mx.array(y).view(dtype), record


def _input_buffer(value: Any) -> Buffer:
    if isinstance(value, int):
        return Buffer.of_bytes(struct.pack("i", value))
    return Buffer.of(
        np.ascontiguousarray(value.view(mx.uint8) if isinstance(value, mx.array) else value)
    )


@cache
def _flatten(package: Path, engine: str) -> str:
    seen: set[Path] = set()

    def read(path: Path) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = path.read_text("utf-8").replace("#pragma once", "") + "\n"
        return re.sub(r'#include "(.*)"', lambda found: read(package / "include" / found[1]), text)

    kernels = package / "include/mlx/backend/metal/kernels"
    return "".join(read(kernels / name) for name in _HEADERS[engine])
