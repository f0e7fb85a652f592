"""Builds an op on the first path that works, and gives it its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._engines import Stream

Arguments = tuple[Any, ...]
MaybeArrays = Sequence[mx.array | None]


@dataclass(frozen=True)
class Op:
    """All three parts take the same arguments."""

    build: Callable[..., list[mx.array] | _ext.Unchecked]
    stock: Callable[..., list[mx.array]]
    # Small, ragged arguments that need the same kernels, for the check at first use.
    sample: Callable[..., Arguments]

    def __call__(self, stream: Stream, *arguments: Any) -> list[mx.array]:
        paths, stream = _engines.resolve(stream)
        for path in paths:
            try:
                built = self.build(path.engine, stream, *arguments)
            except TypeError:
                from mlx_moe._misuse import explain

                raise explain(self.build, arguments) from None
            if isinstance(built, list):
                if built:
                    return built
                break
            from mlx_moe._self_check import passes

            if passes(self, path, built, stream, arguments, is_last=path is paths[-1]):
                return self(stream, *arguments)
        with _engines.on_stream(stream):
            return self.stock(*arguments)


def with_gradient(
    forward: Callable[..., Any],
    backward: Callable[..., MaybeArrays],
    inputs: MaybeArrays,
    stream: Stream,
) -> Any:
    """Calls `forward(*inputs)` as one differentiable function.

    `backward(cotangent, output, *inputs)` returns a gradient for each input, or None for one that
    has none. It runs on the engine and stream of this call. Absent inputs are passed as None.
    """
    paths, stream = _engines.resolve(stream)
    present = [index for index, array in enumerate(inputs) if array is not None]

    def in_place(function: Callable[..., Any], arrays: Sequence[mx.array], *first: Any) -> Any:
        given = dict(zip(present, arrays, strict=True))
        with _engines.using(paths), _engines.on_stream(stream):
            return function(*first, *(given.get(index) for index in range(len(inputs))))

    @mx.custom_function
    def function(*arrays: mx.array) -> Any:
        return in_place(forward, arrays)

    def vjp(primals: Any, cotangent: Any, output: Any) -> list[mx.array]:
        arrays = [primals] if isinstance(primals, mx.array) else primals
        gradients = in_place(backward, arrays, cotangent, output)
        return [
            mx.zeros_like(array)
            if gradients[index] is None
            else gradients[index].reshape(array.shape).astype(array.dtype)
            for index, array in zip(present, arrays, strict=True)
        ]

    function.vjp(vjp)
    # Ids are often computed from something that has a gradient, and must not pass one back.
    arrays = [array for array in inputs if array is not None]
    return function(
        *(a if mx.issubdtype(a.dtype, mx.floating) else mx.stop_gradient(a) for a in arrays)
    )
