"""Finds out what an expert layer computes, by running its code beside our formula.

Both run on cheap stand-ins for the projections, so the check reads no weights.
"""

import inspect
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._activation import Activation
from mlx_moe._models import activations
from mlx_moe._models.projections import base_of, input_width, projection_names
from mlx_moe._models.swap import KEPT_BY_PATCH, Module, stock_class, with_children

_NOT_SETTINGS = (*KEPT_BY_PATCH, "_training", "_no_grad")
# Either side of the sizes at which libraries sort, or verify a draft.
_BATCHES = ((1, 1), (1, 3), (2, 17))
_DIFFERS = "it computes something else from its projections"
_COMBINING = ["weights", "shared", "residual"]


@dataclass(frozen=True)
class Formula:
    """down(activation(gate(x), up(x))), or with `obstacle` something else."""

    # Gate, up and down; or one projection and down.
    names: tuple[str, ...]
    # The one projection is the gate's rows, then the up projection's.
    is_joined: bool = False
    # None if only the layer's own `activation` computes it.
    activation: Activation | None = None
    # The layer takes mlx-vlm's `weights`, `shared` and `residual`.
    combines: bool = False
    # It has mlx-vlm's `masked`, which gives zeros for negative ids.
    masks: bool = False
    obstacle: str | None = None

    @property
    def has_gate(self) -> bool:
        return self.is_joined or len(self.names) == 3

    def hidden(self, layer: Module, firsts: list[mx.array]) -> mx.array:
        *gate, up = mx.split(firsts[0], 2, axis=-1) if self.is_joined else firsts
        own = getattr(layer, "activation", None)
        return activations.apply(
            self.activation if own is None else own, up, next(iter(gate), None)
        )


@dataclass(eq=False)
class _Remembered:
    """A formula, and everything that it was found from."""

    formula: Formula
    marks: tuple[Any, ...] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy finds its own.
        return type(None), ()


def _marks(layer: Module) -> tuple[Any, ...]:
    own = layer.__dict__
    activation = layer["activation"] if "activation" in layer else own.get("activation")
    return (
        stock_class(layer).__call__,
        type(activation).__call__,
        tuple(layer),
        own,
        getattr(activation, "__dict__", None),
    )


def formula_of(layer: Module) -> Formula:
    """Follows a patched layer whose code, children or settings change."""
    known: _Remembered | None = layer.__dict__.get("_formula")
    if known is None or known.marks != _marks(layer):
        known = layer._formula = _Remembered(recognised(layer))
        known.marks = tuple(dict(m) if isinstance(m, dict) else m for m in _marks(layer))
    return known.formula


_found: dict[Hashable, Formula] = {}


def recognised(layer: Module) -> Formula:
    activation = layer.get("activation", vars(layer).get("activation"))
    settings = [
        {name: v for name, v in getattr(owner, "__dict__", {}).items() if name not in _NOT_SETTINGS}
        for owner in (layer, activation)
    ]
    key = (
        stock_class(layer),
        *_marks(layer)[:3],
        type(activation) if isinstance(activation, dict) else activation,
        repr(settings),
        tuple(_sizes(layer).items()),
    )
    if key not in _found:
        _found[key] = _recognised(layer)
    return _found[key]


def _sizes(layer: Module) -> dict[str, tuple[int, int]]:
    """Each projection's N and K."""
    bases: dict[str, Module] = {name: base_of(layer[name]) for name in projection_names(layer)}
    return {name: (base["weight"].shape[1], input_width(base)) for name, base in bases.items()}


def _recognised(layer: Module) -> Formula:
    sizes = _sizes(layer)
    unknown = Formula(tuple(sizes))
    if any(isinstance(value, mx.distributed.Group) for value in vars(layer).values()):
        return replace(unknown, obstacle="it talks to other ranks")
    stand_ins = {name: _StandIn(seed, *sizes[name]) for seed, name in enumerate(sizes)}
    # Any use of another child raises.
    others = dict.fromkeys(layer.keys() - {*sizes, "activation"}, object())
    copy = with_children(layer, **stand_ins, **others)
    obstacle = None
    for formula in _candidates(layer, sizes):
        try:
            if getattr(layer, "is_the_formula", False):
                return formula
            if _agrees(copy, formula):
                combines, masks = _combines(copy, formula), _masks(copy, formula)
                return replace(formula, combines=combines, masks=masks)
            obstacle = _DIFFERS
        except Exception as error:  # Someone else's code can raise anything.
            obstacle = obstacle or f"it needs more than its projections, x and indices ({error!r})"
    return replace(unknown, obstacle=obstacle or _DIFFERS)


def _candidates(layer: Module, sizes: dict[str, tuple[int, int]]) -> Iterator[Formula]:
    own = getattr(layer, "activation", None)
    for names in itertools.permutations(sizes) if len(sizes) in (2, 3) else ():
        (hidden, width), (_, inner) = sizes[names[0]], sizes[names[-1]]
        if sizes[names[-2]] != (hidden, width) or hidden not in (inner, 2 * inner):
            continue
        formula = Formula(names, len(names) == 2 and hidden == 2 * inner)
        if own is not None:
            yield replace(formula, activation=activations.recognised(own, formula.has_gate))
            continue
        for activation in activations.candidates(layer):
            if formula.has_gate or not activation.needs_gate:
                yield replace(formula, activation=activation)


class _StandIn(nn.Module):  # type: ignore[misc]
    """Each output is one input times a factor, so that no sum blurs the comparison."""

    def __init__(self, seed: int, output_dims: int, input_dims: int) -> None:
        super().__init__()
        self.seed, self.output_dims, self.input_dims = seed, output_dims, input_dims

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        columns = mx.arange(self.output_dims)
        factors = mx.cos(1.7 * self.seed + 0.9 * indices[..., None, None] + 0.37 * columns)
        return x[..., (columns + 5 * self.seed) % self.input_dims] * factors.astype(x.dtype)


def _inputs(copy: Module, formula: Formula, batch: tuple[int, int]) -> tuple[mx.array, mx.array]:
    keys = mx.random.split(mx.random.key(0))
    draws = mx.random.uniform(-1, 1, (*batch, copy[formula.names[0]].input_dims), key=keys[0])
    return mx.sinh(9 * draws**3), mx.random.randint(0, 2, (*batch, 2), mx.uint32, key=keys[1])


def _expected(copy: Module, formula: Formula, x: mx.array, ids: mx.array) -> mx.array:
    *firsts, down = (copy[name] for name in formula.names)
    hidden = formula.hidden(copy, [leaf(x[..., None, None, :], ids) for leaf in firsts])
    rows: mx.array = down(hidden, ids)
    return rows.squeeze(-2)


def _agrees(copy: Module, formula: Formula) -> bool:
    for batch, copy._training in itertools.product(_BATCHES, (False, True)):
        x, ids = _inputs(copy, formula, batch)
        if not activations.is_close(copy(x, ids), _expected(copy, formula, x, ids)):
            return False
    copy._training = False
    return bool(copy(x.astype(mx.bfloat16), ids).dtype == mx.bfloat16)


def _combines(copy: Module, formula: Formula) -> bool:
    arguments = list(inspect.signature(copy.__call__).parameters)[2:]
    if arguments != _COMBINING or not hasattr(copy, "_combine"):
        return False
    x, ids = _inputs(copy, formula, _BATCHES[-1])
    weights = 1 + mx.cos(x[..., :2])
    routed = (_expected(copy, formula, x, ids) * weights[..., None]).sum(-2)
    shared = routed[::-1]
    return activations.is_close(
        copy(x, ids, weights, shared), copy._combine(routed, None, shared, None)
    )


def _masks(copy: Module, formula: Formula) -> bool:
    if not hasattr(copy, "masked"):
        return False
    x, ids = _inputs(copy, formula, _BATCHES[-1])
    expected = _expected(copy, formula, x, ids) * ids[..., None]
    return activations.is_close(copy.masked(x, 2 * ids.astype(mx.int32) - 1), expected)
