"""Tries each Metal kernel on a small problem before it is trusted with a real one.

Compile errors, thread limits and NAX's results can all differ from one pipeline to the next, on
GPUs and compilers that this code has never met.
"""

import warnings
from dataclasses import replace

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._dispatch import Arguments, Op
from mlx_moe._engines import Path, Stream

# Rounding to bfloat16 stays under a quarter of this, and a misplaced element is far over it.
_TOLERANCE = 0.05

_failures: dict[str, str] = {}
_warned: set[tuple[str, str]] = set()


def passes(
    op: Op,
    path: Path,
    unchecked: _ext.Unchecked,
    stream: Stream,
    arguments: Arguments,
    *,
    is_last: bool,
) -> bool:
    """Checks the kernels once. A failure warns, or raises if no other path is left."""
    key = " ".join(kernel.name for kernel in unchecked.kernels)
    if key not in _failures:
        try:
            _check(op, replace(path, plan=unchecked.plan), unchecked, stream, arguments)
        except RuntimeError as error:
            _failures[key] = str(error)
        else:
            return True

    message = (
        f"mlx_moe: {op.build.__name__} failed its check on the {path.name} engine: {_failures[key]}"
    )
    if is_last:
        raise RuntimeError(message)
    # Engines share most kernels, and one fault deserves one warning.
    if (op.build.__name__, _failures[key]) not in _warned:
        _warned.add((op.build.__name__, _failures[key]))
        warnings.warn(f"{message}. The next path takes over.", RuntimeWarning, stacklevel=4)
    return False


def _check(
    op: Op, path: Path, unchecked: _ext.Unchecked, stream: Stream, arguments: Arguments
) -> None:
    if not path.simulated:
        for kernel in unchecked.kernels:
            kernel.prepare()
    with mx.stream(mx.cpu):
        sample = op.sample(*arguments)

    needed = op.build(path.engine, stream, *sample)
    assert isinstance(needed, _ext.Unchecked)
    assert {k.name for k in unchecked.kernels} <= {k.name for k in needed.kernels}
    got = op.build(replace(path, self_checks=False).engine, stream, *sample)
    expected = op.build(Path("cpu").engine, mx.cpu, *sample)
    assert isinstance(got, list) and isinstance(expected, list)
    with mx.stream(mx.cpu):
        for result, right in zip(got, expected, strict=True):
            _compare(result, right)
    for kernel in needed.kernels:
        kernel.passed_check = True


def _compare(result: mx.array, right: mx.array) -> None:
    if mx.issubdtype(right.dtype, mx.floating):
        right = right.astype(mx.float32)
        good = mx.abs(result - right) <= _TOLERANCE * (mx.abs(right) + mx.abs(right).mean())
    else:
        good = result == right
    if not good.all().item():
        raise RuntimeError("its result on a small problem differs from the CPU's")
