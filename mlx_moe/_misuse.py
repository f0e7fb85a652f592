"""Says which argument the extension could not take, in place of its list of signatures."""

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


def explain(build: Any, arguments: Sequence[Any]) -> Exception:
    signature = build.__nb_signature__[0][0]
    parameters = re.findall(r"(\w+): (.+?)(?=, \w+: |\) ->)", signature)[2:]
    for (name, wanted), value in zip(parameters, arguments, strict=True):
        kinds = wanted.split(" | ")
        if all(kind in _FITS for kind in kinds) and not any(_FITS[kind](value) for kind in kinds):
            got = value if isinstance(value, int) else f"a {type(value).__name__}"
            return ValueError(f"{build.__name__}: {name} is {got}, but needs to be {wanted}")
    return ValueError(
        f"{build.__name__}: an argument has the wrong type. Weights, scales and biases need to be"
        " mx.array, group_size and bits int, mode str, and block a pair of int"
    )
