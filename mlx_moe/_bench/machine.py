"""What this machine is, and how fast it can go."""

import functools
import platform
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import mlx.core as mx
import numpy as np

import mlx_moe
from mlx_moe import _ext
from mlx_moe._bench.timing import Chain, seconds_per_call
from mlx_moe._built_for import MLX_VERSION


def describe() -> dict[str, Any]:
    info = mx.device_info(mx.default_device())
    return {
        "chip": info.get("device_name") or platform.machine(),
        "architecture": info.get("architecture"),
        "os": platform.platform(),
        "python": platform.python_version(),
        "mlx": MLX_VERSION,
        "mlx_moe": next((d.version for d in metadata.distributions(name="mlx-moe-kernels")), None),
        "engines": mlx_moe.engines(),
        "instruction_sets": _ext.instruction_sets(),
    }


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float  # Of a large copy, counting what is read and what is written.
    operations_per_second: float | None  # Of a large dense matmul, on a GPU.

    def floor(self, moved_bytes: float, operations: float = 0) -> float:
        arithmetic = operations / self.operations_per_second if self.operations_per_second else 0
        return max(moved_bytes / self.bytes_per_second, arithmetic)


def measure_limits(device: mx.DeviceType) -> Limits:
    if device == mx.cpu:
        return _cpu_limits()
    size = 4096

    def chain(step: Callable[[mx.array], mx.array], start: mx.array) -> Chain:
        return lambda count: functools.reduce(lambda array, _: step(array), range(count), start)

    with mx.stream(device):
        values = mx.random.normal((2**27,))
        matrix = (mx.random.normal((size, size)) * size**-0.5).astype(mx.bfloat16)
        mx.eval(values, matrix)
        matmul = chain(lambda array: array @ matrix.T, matrix)
        seconds = seconds_per_call({"copy": chain(mx.negative, values), "matmul": matmul}, 0.3)
    return Limits(2 * values.nbytes / seconds["copy"], 2 * size**3 / seconds["matmul"])


def _cpu_limits() -> Limits:
    """Through NumPy, since MLX's own operations use one core. A plain read can beat a copy."""
    threads = _ext.thread_count()
    source, target = np.ones((2, threads, 2**28 // threads), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        copies = timeit.repeat(lambda: list(pool.map(np.copyto, target, source)), number=1)
        reads = timeit.repeat(lambda: list(pool.map(np.max, source)), number=1)
    return Limits(source.nbytes / min(min(copies) / 2, min(reads)), None)
