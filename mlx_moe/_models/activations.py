"""The activations that a layer's code might be computing."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from mlx_moe._activation import KINDS, Activation
from mlx_moe._stock.activations import activate


def candidates(*owners: Any) -> Iterator[Activation]:
    """Each kind, with each choice of its parameters among the numbers that `owners` hold."""
    held = (getattr(owner, "__dict__", {}).values() for owner in owners)
    numbers = dict.fromkeys(v for v in itertools.chain(*held) if type(v) in (int, float) and v)
    for kind in KINDS[1:]:
        defaults = Activation(kind).parameters
        choices = [[*numbers, default] for default in defaults.values()]
        for values in itertools.product(*choices):
            with contextlib.suppress(ValueError):
                yield Activation(kind, **dict(zip(defaults, values, strict=True)))


def apply(activation: Any, up: mx.array, gate: mx.array | None) -> mx.array:
    if not isinstance(activation, Activation):
        result: mx.array = activation(up) if gate is None else activation(up, gate)
        return result
    wide = up.astype(mx.float32)
    if gate is None:
        return activate(wide, 1.0, activation.fields).astype(up.dtype)
    hidden = activate(gate.astype(mx.float32), wide, activation.fields)
    return hidden.astype(mx.result_type(up, gate))


def is_close(values: mx.array, expected: mx.array) -> bool:
    """Close enough to tell the exact GELU from its tanh form."""
    same_kind = (values.shape, values.dtype) == (expected.shape, expected.dtype)
    return same_kind and bool(mx.allclose(values, expected, rtol=1e-3, atol=1e-4))


def recognised(activation: Any, has_gate: bool) -> Activation | None:
    """The kernels' activation that gives this callable's values."""
    if isinstance(activation, Activation):
        return activation
    if isinstance(activation, dict) and activation:
        return None  # It has parameters.
    values = mx.sinh(mx.linspace(-9, 9, 96))
    up, gate = mx.meshgrid(values[::3], values) if has_gate else (values, None)
    # Two formulas for one function differ by rounding, which a large up projection multiplies.
    size = mx.maximum(mx.abs(up), 1)
    try:
        expected = apply(activation, up, gate)
        for ours in candidates(activation):
            fits = has_gate or not ours.needs_gate
            if fits and is_close(apply(ours, up, gate) / size, expected / size):
                return ours
    except Exception:  # Someone else's code can raise anything.
        pass
    return None
