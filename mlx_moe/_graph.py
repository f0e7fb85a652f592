"""Parts of an op that are composed of MLX's own operations."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._engines import Stream
from mlx_moe._weights import ExpertWeights, named_arrays

_stream: ContextVar[Stream] = ContextVar("mlx_moe_stream", default=None)


def stream() -> Stream:
    """Where the running `composed` function's operations will run.

    An operation that MLX builds differently for each device needs to be given this.
    """
    return _stream.get()


def is_on_gpu() -> bool:
    return _ext.is_on_gpu(stream())


def composed(
    op: str, stream: Stream, function: Callable[..., list[mx.array]], *arguments: Any
) -> list[mx.array]:
    """`function(*arguments)` on `stream`. It may use no array that is not among the arguments.

    `with mx.stream(...)` would change the default device of every thread, so the operations are
    moved once they are built. They hold sizes, so a shapeless graph then refuses other shapes.
    """
    token = _stream.set(stream)
    try:
        outputs = function(*arguments)
    finally:
        _stream.reset(token)
    inputs = list(_arrays_in(arguments))
    if stream is not None:
        _ext.move_to_stream(inputs, outputs, stream)
    return _ext.with_fixed_shapes(op, outputs, inputs, stream)


def _arrays_in(value: Any) -> Iterator[mx.array]:
    if isinstance(value, mx.array):
        yield value
    elif isinstance(value, ExpertWeights):
        yield from named_arrays(value).values()
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _arrays_in(part)
