"""The activations, for the stock path and for layers that are differentiated as matmuls."""

import math
from collections.abc import Callable

import mlx.core as mx

from mlx_moe._activation import KINDS


def _silu(gate: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate)


def _capped(values: mx.array, limit: float) -> mx.array:
    return values if limit == math.inf else mx.minimum(values, limit)


def _clipped(up: mx.array, limit: float) -> mx.array:
    return up if limit == math.inf else mx.clip(up, -limit, limit)


def _bounded(values: mx.array, bound: float) -> mx.array:
    return values if bound == math.inf else bound * mx.tanh(values / bound)


def _swiglu_oai(gate: mx.array, up: mx.array, alpha: float, limit: float) -> mx.array:
    gate = _capped(gate, limit)
    return gate * mx.sigmoid(alpha * gate) * (_clipped(up, limit) + 1)


def _gelu_tanh(gate: mx.array) -> mx.array:
    # The sigmoid is 0 or 1 long before this, and an infinite cube would make the gradient NaN.
    near = mx.clip(gate, -100, 100)
    return gate * mx.sigmoid(math.sqrt(8 / math.pi) * (near + 0.044715 * near * near * near))


# (gate, up, alpha, limit)
FORMULAS: dict[str, Callable[[mx.array, mx.array, float, float], mx.array]] = {
    "swiglu": lambda g, u, _, limit: _silu(_capped(g, limit)) * _clipped(u, limit),
    "swiglu_oai": _swiglu_oai,
    "swiglu_capped": lambda g, u, _, limit: _capped(_silu(g), limit) * _clipped(u, limit),
    "geglu": lambda g, u, *_: _gelu_tanh(g) * u,
    "situ": lambda g, u, alpha, limit: _bounded(g, alpha) * mx.sigmoid(g) * _bounded(u, limit),
    "gelu_erf": lambda g, u, *_: g * (0.5 + 0.5 * mx.erf(g * math.sqrt(0.5))) * u,
    "relu": lambda g, u, *_: mx.maximum(g, 0) * u,
    "relu2": lambda g, u, *_: mx.square(mx.maximum(g, 0)) * u,
}


def activate(
    gate: mx.array, up: mx.array | float, activation: tuple[int, float, float]
) -> mx.array:
    index, alpha, limit = activation
    up = up if isinstance(up, mx.array) else mx.array(up, gate.dtype)
    return FORMULAS[KINDS[index]](gate, up, alpha, limit)
