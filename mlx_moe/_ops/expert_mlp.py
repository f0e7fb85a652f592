"""The whole expert layer."""

from typing import Any

import mlx.core as mx

from mlx_moe import _ext, _samples
from mlx_moe._activation import Activation, as_activation
from mlx_moe._dispatch import Arguments, MaybeArrays, Op, with_gradient
from mlx_moe._engines import Stream
from mlx_moe._ops.gather_qmm import multiply
from mlx_moe._stock import products as stock
from mlx_moe._weights import ExpertWeights, Fields, resolved_format


def _sample(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    gate: Fields | None,
    up: Fields,
    down: Fields,
    activation: tuple[int, float, float],
    expert_map: mx.array | None,
    dtype: mx.Dtype | None,
    fp8_activations: bool,
) -> Arguments:
    given_inner, given_hidden = x.shape[-1], up[0].shape[1]
    inner = _samples.ragged_length(*(resolved_format(f, given_inner) for f in (gate or up, up)))
    hidden = _samples.ragged_length(resolved_format(down, given_hidden))
    # The weighted sum has one kernel for widths that are a multiple of 8, and one for the rest.
    columns = 72 + down[0].shape[1] % 8
    slots = (_samples.TOKENS, _samples.TOP_K)
    rows = _samples.normal(0, _samples.TOKENS, inner, dtype=x.dtype)
    if fp8_activations:
        # With exact products, engines do not round the hidden values to different codes.
        rows = mx.from_fp8(mx.to_fp8(256 * rows), x.dtype) / 256
    return (
        rows,
        _samples.ids(*slots),
        None if weights is None else mx.sigmoid(_samples.normal(1, *slots, dtype=weights.dtype)),
        gate and _samples.weights_like(gate, given_inner, hidden, inner, 2),
        _samples.weights_like(up, given_inner, hidden, inner, 3),
        _samples.weights_like(down, given_hidden, columns, hidden, 4),
        activation,
        None,
        dtype,
        fp8_activations,
    )


_layer = Op(_ext.expert_mlp, stock.expert_mlp, _sample)


def expert_mlp(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    *,
    gate: ExpertWeights | None,
    up: ExpertWeights,
    down: ExpertWeights,
    activation: str | Activation = "swiglu",
    expert_map: mx.array | None = None,
    dtype: mx.Dtype | None = None,
    fp8_activations: bool = False,
    stream: Stream = None,
) -> mx.array:
    """The sum over j of `weights[j] * down(activation(gate(x), up(x)))`, with the experts `ids[j]`.

    `x` is [..., H], and `ids` and `weights` are [..., k]. With `weights=None` the result is the
    unsummed [..., k, H]. An id outside [0, E), after `expert_map` if there is one, adds nothing.
    `fp8_activations` rounds each projection's input as `per_token_cast` does.
    """
    activation = as_activation(activation)
    if not (gate is None or isinstance(gate, ExpertWeights)):
        raise _not_weights("gate", gate)
    if not isinstance(up, ExpertWeights):
        raise _not_weights("up", up)
    if not isinstance(down, ExpertWeights):
        raise _not_weights("down", down)
    fields = None if gate is None else gate.fields(), up.fields(), down.fields()
    return from_fields(
        x, ids, weights, fields, activation, expert_map, dtype, fp8_activations, stream
    )


def _not_weights(name: str, given: object) -> ValueError:
    return ValueError(
        f"expert_mlp: {name} is a {type(given).__name__}, but needs to be an ExpertWeights"
    )


def from_fields(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    fields: tuple[Fields | None, Fields, Fields],
    activation: Activation,
    expert_map: mx.array | None,
    dtype: mx.Dtype | None,
    fp8: bool = False,
    stream: Stream = None,
) -> mx.array:
    """`expert_mlp`, given the fields of its three projections."""
    gate, up, down = fields
    if gate is None and activation.needs_gate:
        raise ValueError(f"expert_mlp: gate is None, but {activation} needs one")
    arguments = x, ids, weights, gate, up, down, activation.fields, expert_map, dtype, fp8
    y = _layer.run(stream, arguments)[0]
    return _differentiable(y, arguments, stream) if _ext.is_traced(y) else y


def _differentiable(y: mx.array, arguments: Arguments, stream: Stream) -> mx.array:
    """The gradient is that of the same layer made of separate products."""
    # Each argument as a tuple, so that the arrays among them can be taken out and put back.
    parts = [part if isinstance(part, tuple) else (part,) for part in arguments]
    inputs = [leaf for part in parts for leaf in part if isinstance(leaf, mx.array)]

    def rebuilt(arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        filled = [
            tuple(next(remaining) if isinstance(leaf, mx.array) else leaf for leaf in part)
            for part in parts
        ]
        return [p if isinstance(a, tuple) else p[0] for p, a in zip(filled, arguments, strict=True)]

    def backward(cotangent: mx.array, _: mx.array, *arrays: mx.array) -> MaybeArrays:
        floats = [i for i, array in enumerate(arrays) if mx.issubdtype(array.dtype, mx.floating)]

        def composed(*varied: mx.array) -> mx.array:
            given = dict(zip(floats, varied, strict=True))
            return stock.expert_mlp(
                *rebuilt(given.get(i, array) for i, array in enumerate(arrays)),
                multiply=lambda rows, fields, experts, _: multiply(rows, fields, None, experts),
            )[0]

        gradients = mx.vjp(composed, [arrays[i] for i in floats], [cotangent])[1]
        by_input = dict(zip(floats, gradients, strict=True))
        return [by_input.get(i) for i in range(len(arrays))]

    result: mx.array = with_gradient(y, backward, inputs, stream, [f for f in arguments[3:6] if f])
    return result
