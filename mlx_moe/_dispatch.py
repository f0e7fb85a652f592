"""Builds an op on the first path that works, and gives it its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._engines import Stream
from mlx_moe._signatures import explain, with_plain_numbers
from mlx_moe._weights import Fields

Arguments = tuple[Any, ...]
MaybeArrays = Sequence[mx.array | None]


@dataclass(frozen=True)
class Op:
    """All three parts take the same arguments."""

    build: Callable[..., list[mx.array] | _ext.Unchecked]
    stock: Callable[..., list[mx.array]]
    # Small, ragged arguments that need the same kernels, for the check at first use.
    sample: Callable[..., Arguments]

    def run(self, stream: Stream, arguments: Arguments) -> list[mx.array]:
        paths, stream = _engines.resolve(stream)
        for path in paths:
            try:
                built = self.build(path.engine, stream, *arguments)
            except TypeError:
                raise explain(self.build, arguments) from None
            if isinstance(built, list):
                if built:
                    return built
                break
            from mlx_moe._self_check import passes

            if passes(self, path, built, stream, arguments, is_last=path is paths[-1]):
                return self.run(stream, arguments)
        with _engines.on_stream(stream):
            return self.stock(*with_plain_numbers(self.build, arguments))


def with_gradient(
    outputs: Any,
    backward: Callable[..., MaybeArrays],
    inputs: MaybeArrays,
    stream: Stream,
    weights: Sequence[Fields] = (),
) -> Any:
    """Gives an op's output, or its list of outputs, one gradient with respect to `inputs`.

    `backward(cotangent, output, *inputs)` returns a gradient for each input, or None for one that
    has none. It runs on the engine and stream of this call. Absent inputs are passed as None.
    The codes and one-byte scales of `weights` refuse to be differentiated.
    """
    paths, stream = _engines.resolve(stream)
    is_single = isinstance(outputs, mx.array)
    is_present = [array is not None for array in inputs]

    def vjp(primals: list[mx.array], *given: list[mx.array]) -> list[mx.array]:
        remaining = iter(primals)
        arrays = [next(remaining) if present else None for present in is_present]
        with _engines.using(paths), _engines.on_stream(stream):
            gradients = backward(*(part[0] if is_single else part for part in given), *arrays)
            return [
                mx.zeros_like(array)
                if own is None
                else own.reshape(array.shape).astype(array.dtype)
                for array, own in zip(arrays, gradients, strict=True)
                if array is not None
            ]

    with _engines.on_stream(stream):
        arrays = [array for array in inputs if array is not None]
        packed = [a for fields in weights for a in fields[:2] if mx.issubdtype(a.dtype, mx.integer)]
        results = _ext.with_gradient(arrays, packed, [outputs] if is_single else outputs, vjp)
    return results[0] if is_single else results
