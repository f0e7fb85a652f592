"""Finds out where an architecture puts the rows of a checkpoint's quantized matrices.

Each architecture's `sanitize` renames, stacks and splits an unquantized checkpoint. It is given row
numbers in place of the matrices, and the numbers that come out say which rows went where.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_moe._checkpoints.matrix import Matrix
from mlx_moe._models.encoded import dequantized

Arrays = dict[str, mx.array]

# The width of a matrix of row numbers. Stacking copies it, and two columns still show a transpose.
_NARROW = 2


class Run(NamedTuple):
    matrix: Matrix
    # Counted through all of a stack's matrices.
    rows: range


@dataclass(frozen=True)
class Placement:
    """A parameter of the model whose rows are these, in turn."""

    shape: tuple[int, ...]
    runs: list[Run]


@dataclass
class Sanitized:
    placements: dict[str, Placement] = field(default_factory=dict)
    # Every other parameter.
    arrays: Arrays = field(default_factory=dict)
    # Those of them that were quantized, but that the architecture reworks.
    widened: list[str] = field(default_factory=list)


@dataclass
class _Trace:
    sanitize: Callable[[Arrays], Arrays]
    matrices: dict[str, Matrix]
    plain: Arrays
    # Some architectures look at a dense matrix's width.
    narrows_dense: bool = True

    def width(self, name: str, matrix: Matrix) -> int:
        is_narrow = len(matrix.shape) == 2 and (self.narrows_dense or ".experts." in name)
        return _NARROW if is_narrow else matrix.shape[-1]

    def starts(self) -> np.ndarray:
        return np.cumsum([0, *(matrix.rows for matrix in self.matrices.values())])

    def run(self, others: Arrays) -> Arrays:
        """With `others` in place of their matrices' row numbers."""
        given = dict(self.plain)
        for (name, matrix), start in zip(self.matrices.items(), self.starts(), strict=False):
            rows = matrix.shape[:-1]
            numbers = mx.arange(int(start), int(start) + matrix.rows).reshape(*rows, 1)
            array = others.get(name, mx.broadcast_to(numbers, (*rows, self.width(name, matrix))))
            given[name] = array.swapaxes(-1, -2) if matrix.is_transposed else array
        return dict(self.sanitize(given))

    def placements(self, outputs: Arrays) -> dict[str, Placement]:
        """Empties `outputs`, so that only one of them is in memory at a time."""
        starts, matrices = self.starts(), list(self.matrices.items())
        found = {}
        while outputs:
            name, array = outputs.popitem()
            if array.dtype != mx.int32 or array.ndim < 2 or not array.size:
                continue
            numbers, last = (np.array(array[..., column]).ravel() for column in (0, -1))
            if (numbers != last).any() or numbers.min() < 0 or numbers.max() >= starts[-1]:
                continue
            owners, steps = np.searchsorted(starts, numbers, "right") - 1, np.diff(numbers)
            step = max(1, int(np.median(steps))) if steps.size else 1
            cuts = np.flatnonzero((steps != step) | (np.diff(owners) != 0)) + 1
            runs, widths = [], set()
            for begin, end in zip([0, *cuts], [*cuts, numbers.size], strict=True):
                source, matrix = matrices[owners[begin]]
                first = int(numbers[begin] - starts[owners[begin]])
                runs.append(
                    Run(matrix, range(first, first + step * int(end - begin - 1) + 1, step))
                )
                widths.add((self.width(source, matrix), matrix.shape[-1]))
            if len(widths) == 1 and (width := widths.pop())[0] == array.shape[-1]:
                found[name] = Placement((*array.shape[:-1], width[1]), runs)
        return found


def _whole(placements: dict[str, Placement]) -> tuple[dict[str, Placement], set[int]]:
    """Drops what has only some of a matrix's rows. Also gives the ids of the matrices kept."""
    while True:
        placed: Counter[int] = Counter()
        for run in (run for placement in placements.values() for run in placement.runs):
            placed[id(run.matrix)] += len(run.rows)
        kept = {
            name: placement
            for name, placement in placements.items()
            if all(placed[id(run.matrix)] == run.matrix.rows for run in placement.runs)
        }
        if len(kept) == len(placements):
            return kept, set(placed)
        placements = kept


def sanitized(
    sanitize: Callable[[Arrays], Arrays],
    matrices: dict[str, Matrix],
    plain: Arrays,
    can_hold: Callable[[str, Placement], bool],
    dtype: mx.Dtype,
) -> Sanitized:
    trace = _Trace(sanitize, matrices, plain)

    def attempt() -> tuple[dict[str, Placement], set[int], dict[str, object]]:
        outputs = trace.run({})
        kinds: dict[str, object] = {name: (a.shape, a.dtype) for name, a in outputs.items()}
        found = trace.placements(outputs)
        return *_whole({name: p for name, p in found.items() if can_hold(name, p)}), kinds

    try:
        placements, kept, kinds = attempt()
    except (ValueError, AssertionError, IndexError):
        trace.narrows_dense = False
        placements, kept, kinds = attempt()
    # Some architectures store their stacks as [E, K, N].
    turned = {
        n: m.transposed() for n, m in matrices.items() if id(m) not in kept and m.can_transpose
    }
    if turned:
        trace.matrices = matrices | turned
        placements, kept, kinds = attempt()

    others = {n: m for n, m in trace.matrices.items() if id(m) not in kept}
    outputs = trace.run({n: dequantized(m.weights).astype(dtype) for n, m in others.items()})
    arrays = {name: array for name, array in outputs.items() if name not in placements}
    widened = [name for name, a in arrays.items() if kinds.get(name) != (a.shape, a.dtype)]
    return Sanitized(placements, arrays, widened)
