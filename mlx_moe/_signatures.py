"""Holds an op's arguments against its signature in the extension."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

_FITS = {
    "mlx.core.array": lambda value: isinstance(value, mx.array),
    "mlx.core.Dtype": lambda value: isinstance(value, mx.Dtype),
    "int": lambda value: isinstance(value, int) and abs(value) < 2**63,
    "float": lambda value: isinstance(value, int | float),
    "bool": lambda value: isinstance(value, bool),
    "str": lambda value: isinstance(value, str),
    "None": lambda value: value is None,
}


@functools.cache
def _parameters(build: Any) -> list[tuple[str, list[str]]]:
    """Each name with its kinds, after the engine and the stream."""
    found = re.findall(r"(\w+): (.+?)(?=, \w+: |\) ->)", build.__nb_signature__[0][0])
    return [(name, wanted.split(" | ")) for name, wanted in found[2:]]


def with_plain_numbers(build: Any, arguments: Sequence[Any]) -> list[Any]:
    """The extension takes any number, NumPy's included, where MLX's own operations do not."""
    plain = {"int": int, "float": float}
    return [
        plain[kinds[0]](value) if kinds[0] in plain and value is not None else value
        for (_, kinds), value in zip(_parameters(build), arguments, strict=True)
    ]


def explain(build: Any, arguments: Sequence[Any]) -> Exception:
    """Says which argument the extension could not take, in place of its list of signatures."""
    for (name, kinds), value in zip(_parameters(build), arguments, strict=True):
        if all(kind in _FITS for kind in kinds) and not any(_FITS[kind](value) for kind in kinds):
            got = value if isinstance(value, int) else f"a {type(value).__name__}"
            wanted = " | ".join(kinds)
            return ValueError(f"{build.__name__}: {name} is {got}, but needs to be {wanted}")
    return ValueError(
        f"{build.__name__}: an argument has the wrong type. Weights, scales and biases need to be"
        " mx.array, group_size and bits int, mode str, and block a pair of int"
    )
