"""Holds an op's arguments against its signature in the extension."""

import functools
import re
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import mlx.core as mx

from mlx_moe._blocks import checked_block, unwrapped
from mlx_moe._weights import ExpertWeights, LoRA

_ARRAY = "mlx.core.array"
_FITS = {
    _ARRAY: lambda value: isinstance(value, mx.array),
    "mlx.core.Dtype": lambda value: isinstance(value, mx.Dtype),
    "int": lambda value: isinstance(value, Integral) and abs(int(value)) < 2**63,
    "float": lambda value: isinstance(value, int | float),
    "bool": lambda value: isinstance(value, bool),
    "str": lambda value: isinstance(value, str),
    "LoRA": lambda value: isinstance(value, LoRA),
    "None": lambda value: value is None,
}
_WEIGHT_FIELDS = {
    "weight": [_ARRAY],
    "scales": [_ARRAY, "None"],
    "biases": [_ARRAY, "None"],
    "group_size": ["int", "None"],
    "bits": ["int", "None"],
    "mode": ["str"],
    "bias": [_ARRAY, "None"],
    "global_scale": [_ARRAY, "None"],
    "lora": ["LoRA", "None"],
}
_LORA_FIELDS = {"a": [_ARRAY], "b": [_ARRAY], "scale": ["float"]}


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


def _parts(build: Any, arguments: Sequence[Any]) -> Iterator[tuple[str, list[str], Any]]:
    """Each argument's name, kinds and value, and those of the fields of weights."""
    for (name, kinds), value in zip(_parameters(build), arguments, strict=True):
        if not isinstance(value, ExpertWeights) or "ExpertWeights" not in "".join(kinds):
            yield name, kinds, value
            continue
        # gather_qmm's caller gave the fields as arguments.
        prefix = "" if name == "w" else f"{name}."
        if value.block is not None:
            checked_block(build.__name__, f"{prefix}block", value.block)
        for field, own in _WEIGHT_FIELDS.items():
            given = getattr(value, field)
            yield prefix + field, own, unwrapped(given)[0] if field == "scales" else given
        for field, own in _LORA_FIELDS.items() if value.lora else ():
            yield f"{prefix}lora.{field}", own, getattr(value.lora, field)


def explain(build: Any, arguments: Sequence[Any]) -> Exception:
    """Says which argument the extension could not take, in place of its list of signatures."""
    for name, kinds, value in _parts(build, arguments):
        if all(kind in _FITS for kind in kinds) and not any(_FITS[kind](value) for kind in kinds):
            got = value if isinstance(value, int) else f"a {type(value).__name__}"
            wanted = " | ".join(kinds)
            return ValueError(f"{build.__name__}: {name} is {got}, but needs to be {wanted}")
    return ValueError(f"{build.__name__}: an argument has the wrong type")
