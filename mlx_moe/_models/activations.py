"""Recognises the activation modules that the kernels can compute."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._activation import Activation
from mlx_moe._models.swap import Module, class_name
from mlx_moe._stock.activations import activate

_made = functools.cache(Activation)

_GATED: dict[str, Callable[[Module], Activation]] = {
    "switch_layers.SwiGLU": lambda _: _made("swiglu"),
    "muse_spark.PreciseSwiGLU": lambda _: _made("swiglu"),
    "deepseek_v41.DeepseekV41SwiGLU": lambda m: _made("swiglu", limit=m.limit),
    "activations.SwigluOAI": lambda m: _made("swiglu_oai", alpha=m._alpha, limit=m._limit),
    "step3p5.ClampedSwiGLU": lambda m: _made("swiglu_capped", limit=m.limit),
    "gemma4_text.GeGLU": lambda _: _made("geglu"),
    "kimi_k3.SiTU": lambda m: _made("situ", beta=m.beta, linear_beta=m.linear_beta),
}


def recognised(activation: Any, has_gate: bool) -> Activation | None:
    if isinstance(activation, Activation):
        return activation
    if has_gate:
        translate = _GATED.get(class_name(activation))
        return translate(activation) if translate else None
    kind = type(activation)
    if kind is nn.ReLU2 or activation is nn.relu2:
        return _made("relu2")
    if kind is nn.SiLU or activation is nn.silu:
        return _made("silu")
    if (
        kind is nn.GELU and activation._approx in ("precise", "tanh")
    ) or activation is nn.gelu_approx:
        return _made("gelu_tanh")
    return None


def apply(activation: Any, up: mx.array, gate: mx.array | None) -> mx.array:
    if not isinstance(activation, Activation):
        result: mx.array = activation(up) if gate is None else activation(up, gate)
        return result
    wide = up.astype(mx.float32)
    if gate is None:
        return activate(wide, 1.0, activation.fields).astype(up.dtype)
    return activate(gate.astype(mx.float32), wide, activation.fields).astype(up.dtype)


def is_supported(activation: Any, has_gate: bool) -> bool:
    """Compares values too, since a later mlx-lm may give a known class another formula."""
    try:
        ours = recognised(activation, has_gate)
    except (AttributeError, ValueError):
        return False
    if ours is None:
        return False
    values = mx.sinh(mx.linspace(-5, 5, 32))
    up, gate = mx.meshgrid(values, values)
    results = [apply(a, up, gate if has_gate else None) for a in (ours, activation)]
    return bool(mx.allclose(results[0], results[1], rtol=1e-3, atol=1e-3))
