"""Picks the samples that use a call's kernels, and holds their results against the CPU's."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_moe import _ext
from mlx_moe._engines import Path, Stream
from mlx_moe._self_check import casts, matmuls, routing
from mlx_moe._self_check.sample import Sample
from mlx_moe.reference.arrays import Array, to_numpy

# Rounding to bfloat16 stays under a third of this, and a misplaced element is far over it.
_TOLERANCE = 0.05

# (the call, whether sizes may be ragged where the call's are not) -> samples
#
# From the call, a sampler takes only what specifies a kernel: types, formats, the activation's kind
# and the tile. Its samples take both sides of whatever the kernel learns at run time, since later
# calls are not checked. For the same reason it may add samples of other ops that share a kernel.
SAMPLERS: dict[str, Callable[[Sample, bool], Iterable[Sample]]] = {
    "cast": casts.cast,
    "cast_back": casts.cast_back,
    "expert_mlp": matmuls.expert_mlp,
    "expert_mlp_gradient": matmuls.expert_mlp_gradient,
    "gather_qmm": matmuls.gather_qmm,
    "permute": routing.permute,
    "route": routing.route,
    "scaled_mm": matmuls.scaled_mm,
    "sort_experts": routing.sort_experts,
    "unpermute": routing.unpermute,
    "unpermute_gradient": routing.unpermute_gradient,
}


def run(call: Sample, kernels: set[str], path: Path, stream: Stream) -> None:
    """Raises unless the kernels with these names are all right."""
    for sample, needed in _samples(call, kernels, path, stream):
        if not path.simulated:
            for kernel in needed.values():
                kernel.prepare()
        build = getattr(_ext, sample.op)
        trusting = replace(path, self_checks=False, plan=sample.plan)
        got = build(trusting.engine, stream, *sample.arguments)
        expected = build(Path("cpu").engine, mx.cpu, *sample.arguments)
        size = _typical_gradient if sample.op == "expert_mlp_gradient" else _typical_in_row
        if not all(_agree(*pair, size) for pair in zip(got, expected, strict=True)):
            raise RuntimeError("its result on a small problem differs from the CPU's")


def _samples(
    call: Sample, wanted: set[str], path: Path, stream: Stream
) -> list[tuple[Sample, dict[str, _ext.Kernel]]]:
    """Each with the unchecked kernels that it needs."""

    def needed_by(sample: Sample) -> dict[str, _ext.Kernel]:
        engine = replace(path, plan=sample.plan).engine
        planned = getattr(_ext, f"plan_{sample.op}")(engine, stream, *sample.arguments)
        return {kernel.name: kernel for kernel in planned.unchecked}

    # A kernel that is specialised for whole tiles has no ragged edges to check.
    for is_ragged, form in itertools.product((True, False), matmuls.forms_of(call)):
        offered = [(s, needed_by(s)) for s in SAMPLERS[call.op](form, is_ragged)]
        useful = [(sample, needed) for sample, needed in offered if wanted & needed.keys()]
        own = {name for sample, needed in useful if sample.op == call.op for name in needed}
        if wanted <= own:
            return [(sample, needed) for sample, needed in useful if needed.keys() <= own]
    raise RuntimeError("no small problem needs the same kernels")


def _typical_in_row(values: Array) -> Array:
    means: Array = np.abs(values).mean(-1, keepdims=True)
    return means


def _typical_gradient(values: Array) -> Array:
    """A row can be the product of one factor that has all but cancelled, so no row is the measure.

    Gradients also round in more steps than results, and have heavier tails.
    """
    size: Array = 3 * np.sqrt(np.square(values).sum() / max(1, np.count_nonzero(values)))
    return size


def _agree(result: mx.array, expected: mx.array, typical: Callable[[Array], Array]) -> bool:
    got, right = to_numpy(result), to_numpy(expected)
    if right.dtype.kind != "f" or not right.size:
        return bool(np.array_equal(got, right))
    got, right = got.astype(np.float64), right.astype(np.float64)
    if not np.array_equal(np.isnan(got), np.isnan(right)):
        return False
    got, right = np.nan_to_num(got), np.nan_to_num(right)
    size = np.abs(right) + typical(right)
    return bool((np.abs(got - right) <= _TOLERANCE * size).all())
