"""The whole expert layer."""

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._activation import Activation, as_activation
from mlx_moe._dispatch import Op
from mlx_moe._engines import Stream
from mlx_moe._ops.layer_gradient import differentiable
from mlx_moe._stock import matmuls as stock
from mlx_moe._weights import ExpertWeights

_layer = Op("expert_mlp", stock.expert_mlp)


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
    return run_layer(
        x, ids, weights, gate, up, down, activation, expert_map, dtype, fp8_activations, stream
    )


def run_layer(
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    gate: ExpertWeights | None,
    up: ExpertWeights,
    down: ExpertWeights,
    activation: Activation,
    expert_map: mx.array | None,
    dtype: mx.Dtype | None,
    fp8_activations: bool = False,
    stream: Stream = None,
) -> mx.array:
    """`expert_mlp` for a model's layers, whose arguments are known to be of these types."""
    if gate is None and activation.needs_gate:
        raise ValueError(f"expert_mlp: gate is None, but {activation} needs one")
    formula = activation.fields
    arguments = x, ids, weights, gate, up, down, formula, expert_map, dtype, fp8_activations
    outputs = _layer.run(stream, arguments)
    return differentiable(outputs, arguments, stream) if _ext.is_traced(outputs[0]) else outputs[0]


def _not_weights(name: str, given: object) -> ValueError:
    return ValueError(
        f"expert_mlp: {name} is a {type(given).__name__}, but needs to be an ExpertWeights"
    )
