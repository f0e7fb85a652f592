"""Gives an op one gradient, whatever launches it is made of."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._engines import Stream
from mlx_moe._graph import composed

Named = dict[str, mx.array]

# Integers under these names are quantized weights. Any others are ids.
_PACKED = ("w", "weight", "scales")


class Pullback(NamedTuple):
    """What a gradient is taken from."""

    inputs: Named
    outputs: list[mx.array]
    cotangents: list[mx.array]
    wanted: list[str]


# Returns a gradient for each wanted input, in its shape. One that is left out is refused.
Backward = Callable[[Stream, Pullback], Named]


def with_gradient(
    op: str,
    outputs: list[mx.array],
    backward: Backward,
    inputs: Mapping[str, mx.array | None],
    stream: Stream,
) -> list[mx.array]:
    """The same outputs. `backward` will run on the engine and the stream of this call."""
    return gradient_giver(op, inputs, stream)(outputs, backward)


def gradient_giver(
    op: str, inputs: Mapping[str, mx.array | None], stream: Stream
) -> Callable[[list[mx.array], Backward], list[mx.array]]:
    """`with_gradient`, for several nodes that have the same inputs."""
    paths, stream = _engines.resolve(stream)
    present = {name: array for name, array in inputs.items() if array is not None}
    names = list(present)

    def vjp(
        backward: Backward,
        primals: list[mx.array],
        cotangents: list[mx.array],
        results: list[mx.array],
        asked: list[int],
    ) -> list[mx.array]:
        given = dict(zip(names, primals, strict=True))
        wanted = [names[index] for index in asked]
        for name in wanted:
            if not mx.issubdtype(given[name].dtype, mx.inexact):
                raise ValueError(f"{op}: {name} is packed in integers, and has no gradient")
        with _engines.using(paths):
            gradients = backward(stream, Pullback(given, results, cotangents, wanted))
        if missing := [name for name in wanted if name not in gradients]:
            raise ValueError(f"{op} has no gradient for {' or '.join(missing)}")
        return [gradients[name].astype(given[name].dtype, stream=stream) for name in wanted]

    # Ids are often computed from something that has a gradient, and must not pass one back.
    arrays = [
        array
        if mx.issubdtype(array.dtype, mx.inexact) or name.rpartition(".")[2] in _PACKED
        else mx.stop_gradient(array, stream=stream)
        for name, array in present.items()
    ]
    return lambda outputs, backward: _ext.with_gradient(
        arrays, outputs, partial(vjp, backward), stream
    )


def refusal(_stream: Stream, _pullback: Pullback) -> Named:
    """The `Backward` of an op that has no gradient."""
    return {}


def composing(op: str, gradients: Callable[[Pullback], Named]) -> Backward:
    """The `Backward` for gradients that are composed of MLX's own operations."""

    def backward(stream: Stream, pullback: Pullback) -> Named:
        names: list[str] = []

        def wanted(pullback: Pullback) -> list[mx.array]:
            found = gradients(pullback)
            names.extend(name for name in pullback.wanted if name in found)
            return [found[name].reshape(pullback.inputs[name].shape) for name in names]

        arrays = composed(f"the gradient of {op}", stream, wanted, pullback)
        return dict(zip(names, arrays, strict=True))

    return backward


def zeros(pullback: Pullback) -> Named:
    return {name: mx.zeros_like(pullback.inputs[name]) for name in pullback.wanted}
