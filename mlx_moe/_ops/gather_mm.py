"""The drop-in for `mx.gather_mm`."""

import re

import mlx.core as mx

from mlx_moe import _engines
from mlx_moe._engines import Stream
from mlx_moe._ops.gather_qmm import matmul
from mlx_moe._weights import FLOAT_TYPES, ExpertWeights

# The matmul's messages name the arguments of gather_qmm.
_OWN_WORDS = {
    r"\bgather_qmm\b": "gather_mm",
    r"\bx\b": "a",
    r"\bw\b": "b",
    r" with bits=.*=False": "",
}


def gather_mm(
    a: mx.array,
    b: mx.array,
    /,
    lhs_indices: mx.array | None = None,
    rhs_indices: mx.array | None = None,
    *,
    sorted_indices: bool = False,
    stream: Stream = None,
) -> mx.array:
    """Multiplies matrices of `a` [..., M, K] by those of `b` [..., K, N], as `mx.gather_mm` does.

    `b` is read in place if it is `swapaxes(-1, -2)` of a stack [E, N, K]. An index outside its
    operand's batch gives zeros. `sorted_indices` is never trusted.
    """
    for name, array in (("a", a), ("b", b)):
        if not isinstance(array, mx.array):
            kind = type(array).__name__
            raise ValueError(f"gather_mm: {name} is a {kind}, but needs to be an mx.array")
        if array.dtype not in FLOAT_TYPES or not array.ndim:
            raise ValueError(
                f"gather_mm: {name} has type {array.dtype} and shape {array.shape}, but needs"
                " float16, bfloat16 or float32, and at least one axis"
            )
    vector_axes = [axis for axis, array in ((-2, a), (-1, b)) if array.ndim == 1]
    if vector_axes:
        stream = _engines.resolve(stream)[1]
        a = mx.expand_dims(a, 0, stream=stream) if a.ndim == 1 else a
        b = mx.expand_dims(b, 1, stream=stream) if b.ndim == 1 else b
    try:
        y = matmul(a, ExpertWeights(b), rhs_indices, False, stream, lhs_indices)
    except ValueError as error:
        message = str(error)
        for theirs, own in _OWN_WORDS.items():
            message = re.sub(theirs, own, message)
        raise ValueError(message) from None
    return mx.squeeze(y, vector_axes, stream=stream) if vector_axes else y
