"""Builds an op on the first path that works."""

import os
import sys
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._engines import Path, Stream
from mlx_moe._graph import composed
from mlx_moe._signatures import explain, with_plain_numbers

Arguments = tuple[Any, ...]

_LOGS = os.environ.get("MLX_MOE_LOG", "0") not in ("", "0")
_logged: set[str] = set()


class Op:
    """An op's steps, which all take the same arguments after the engine and the stream.

    Each of the extension's steps includes those before it, so a usual call makes only the last:

    - `validate` raises for bad arguments.
    - `plan` returns the configuration, and the kernels that have yet to pass their check, or
      on CUDA to be compiled.
    - `build` returns the outputs, or raises `Unchecked` if there are such kernels.
    """

    def __init__(self, name: str, stock: Callable[..., list[mx.array]]) -> None:
        self.name = name
        self.stock = stock
        self.validate: Callable[..., None] = getattr(_ext, f"validate_{name}")
        self.plan: Callable[..., _ext.Planned] = getattr(_ext, f"plan_{name}")
        self.build: Callable[..., list[mx.array]] = getattr(_ext, name)

    def run(self, stream: Stream, arguments: Arguments) -> list[mx.array]:
        paths, stream = _engines.resolve(stream)
        for path in paths:
            if path.is_stock:
                break
            try:
                outputs = self.build(path.engine, stream, *arguments)
            except TypeError:
                raise explain(self.build, arguments) from None
            except _ext.Unchecked:
                if not self._passes_check(path, stream, arguments, is_last=path is paths[-1]):
                    continue
                outputs = self.build(path.engine, stream, *arguments)
            if _LOGS:
                self._log(path, stream, arguments)
            return outputs
        return self._run_stock(path, stream, arguments)

    def _run_stock(self, path: Path, stream: Stream, arguments: Arguments) -> list[mx.array]:
        try:
            self.validate(path.engine, stream, *arguments)
        except TypeError:
            raise explain(self.build, arguments) from None
        if _LOGS:
            self._log(path, stream, arguments)
        return composed(self.name, stream, self.stock, *with_plain_numbers(self.build, arguments))

    def _passes_check(
        self, path: Path, stream: Stream, arguments: Arguments, *, is_last: bool
    ) -> bool:
        if path.name == "cuda":
            from mlx_moe import _nvrtc

            _nvrtc.prepare(self.plan(path.engine, stream, *arguments).unchecked)
            return True
        # The check imports NumPy, which only a program on an Apple GPU needs to wait for.
        from mlx_moe._self_check import passes

        return passes(self.name, path, stream, arguments, is_last=is_last)

    def _log(self, path: Path, stream: Stream, arguments: Arguments) -> None:
        line = f"mlx_moe: {self.name} on {path.name}"
        if path.name not in ("cpu", "stock") and self.name in _PLANNED_OPS:
            line += f": {self.plan(path.engine, stream, *arguments).plan!r}"
        if line not in _logged:
            _logged.add(line)
            print(line, file=sys.stderr)


# The other ops have one configuration on each engine.
_PLANNED_OPS = ("expert_mlp", "expert_mlp_gradient", "gather_qmm", "scaled_mm", "sort_experts")
