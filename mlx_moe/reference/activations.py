"""The activations, from each one's name and parameters as the manual gives them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mlx_moe._activation import Activation
from mlx_moe.reference.arrays import Array


def _sigmoid(values: Array) -> Any:
    return np.exp(-np.logaddexp(0, -values))


def _bound(limit: float | None) -> float:
    return limit if limit is not None and limit > 0 else np.inf


def _swiglu(g: Array, u: Array, limit: float | None) -> Any:
    m = np.minimum(g, _bound(limit))
    return m * _sigmoid(m) * np.clip(u, -_bound(limit), _bound(limit))


def _swiglu_oai(g: Array, u: Array, alpha: float, limit: float | None) -> Any:
    m = np.minimum(g, _bound(limit))
    return m * _sigmoid(alpha * m) * (np.clip(u, -_bound(limit), _bound(limit)) + 1)


def _swiglu_capped(g: Array, u: Array, limit: float | None) -> Any:
    return np.minimum(g * _sigmoid(g), _bound(limit)) * np.clip(u, -_bound(limit), _bound(limit))


def _situ(g: Array, u: Array, beta: float, linear_beta: float | None) -> Any:
    if linear_beta is not None and np.isfinite(linear_beta):
        u = linear_beta * np.tanh(u / linear_beta)
    return beta * np.tanh(g / beta) * _sigmoid(g) * u


FORMULAS: dict[str, Callable[..., Array]] = {
    "swiglu": _swiglu,
    "swiglu_oai": _swiglu_oai,
    "swiglu_capped": _swiglu_capped,
    "geglu": lambda g, u: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * u,
    "situ": _situ,
    "gelu_erf": lambda g, u: g / 2 * np.vectorize(math.erfc, "d")(-g / 2**0.5) * u,
    "relu": lambda g, u: np.maximum(g, 0) * u,
    "relu2": lambda g, u: np.maximum(g, 0) ** 2 * u,
}


def activate(gate: Array, up: Array | float, activation: str | Activation) -> Array:
    if not isinstance(activation, Activation):
        activation = Activation(activation)
    return FORMULAS[activation.kind](gate, up, **activation.parameters)
