"""The matmuls, and the expert layer."""

import math
from typing import Any

import numpy as np

from mlx_moe._activation import Activation
from mlx_moe._blocks import Block
from mlx_moe._weights import MODES, ExpertWeights
from mlx_moe.reference.activations import activate
from mlx_moe.reference.arrays import Array, checked_ids, floats, rounded, wide
from mlx_moe.reference.casts import cast_back, per_token_cast
from mlx_moe.reference.formats import dequantize


def gather_qmm(
    x: Any,
    w: Any,
    /,
    scales: Any,
    biases: Any = None,
    lhs_indices: Any = None,
    rhs_indices: Any = None,
    transpose: bool = True,
    group_size: int | None = None,
    bits: int | None = None,
    mode: str = "affine",
    global_scale: Any = None,
    *,
    sorted_indices: bool = False,
    absolute: bool = False,
) -> Array:
    """With `absolute`, returns the sums of |x||w|, by which rounding errors are bounded."""
    weights = ExpertWeights(
        w, scales, biases, group_size=group_size, bits=bits, mode=mode, global_scale=global_scale
    )
    rows = np.atleast_2d(wide(x))

    def positions(ids: Any, batch: tuple[int, ...]) -> Array:
        count = math.prod(batch)
        return np.arange(count).reshape(batch) if ids is None else checked_ids(ids, count)

    left, right = np.broadcast_arrays(
        positions(lhs_indices, rows.shape[:-2]), positions(rhs_indices, w.shape[:-2])
    )
    right = np.where(left < 0, -1, right)
    rows = rows.reshape(math.prod(rows.shape[:-2]), *rows.shape[-2:])
    length = w.shape[-1] if scales is None else w.shape[-1] * 32 // (bits or MODES[mode].bits)
    y = np.zeros((*right.shape, rows.shape[-2], w.shape[-2] if transpose else length))
    for expert in np.unique(right[right >= 0]):
        matrix = dequantize(weights, expert)
        operands = rows[left[right == expert]], matrix.T if transpose else matrix
        a, b = map(np.abs, operands) if absolute else operands
        y[right == expert] = np.tensordot(a, b, 1)
    return y[0] if x.ndim == 1 else y


def gather_mm(
    a: Any,
    b: Any,
    /,
    lhs_indices: Any = None,
    rhs_indices: Any = None,
    *,
    sorted_indices: bool = False,
    absolute: bool = False,
) -> Array:
    """`absolute` is as in `gather_qmm`."""
    rows, matrices = np.atleast_2d(wide(a)), wide(b)[:, None] if b.ndim == 1 else wide(b)
    y = gather_qmm(rows, matrices, None, None, lhs_indices, rhs_indices, False, absolute=absolute)
    return y.squeeze(tuple(axis for axis, given in ((-2, a), (-1, b)) if given.ndim == 1))


def scaled_mm(
    a: Any,
    a_scales: Any,
    b: Any,
    b_scales: Any,
    *,
    a_block: Block | None,
    b_block: Block,
    indices: Any = None,
    dtype: Any = None,
    absolute: bool = False,
) -> Array:
    """The result is not rounded, whatever `dtype` is. `absolute` is as in `gather_qmm`."""
    rows = (
        wide(floats(a, "a"))
        if a_block is None
        else dequantize(ExpertWeights(a, a_scales, mode="fp8", block=a_block), 0)
    )
    weights = ExpertWeights(b, b_scales, mode="fp8", block=b_block)
    experts = np.zeros(len(rows), int) if indices is None else checked_ids(indices, b.shape[0])
    y = np.zeros((len(rows), b.shape[-2]))
    for expert in np.unique(experts[experts >= 0]):
        operands = rows[experts == expert], dequantize(weights, expert).T
        left, right = map(np.abs, operands) if absolute else operands
        y[experts == expert] = left @ right
    return y


def expert_mlp(
    x: Any,
    ids: Any,
    weights: Any,
    *,
    gate: ExpertWeights | None,
    up: ExpertWeights,
    down: ExpertWeights,
    activation: str | Activation = "swiglu",
    expert_map: Any = None,
    dtype: Any = None,
    fp8_activations: bool = False,
) -> Array:
    """The hidden activation is rounded to x's type. The result is not, whatever `dtype` is."""
    experts = checked_ids(ids, up.weight.shape[0], expert_map)
    rows = np.broadcast_to(wide(x)[..., None, :], (*experts.shape, x.shape[-1]))

    def project(inputs: Array, projection: ExpertWeights, expert: int) -> Array:
        if fp8_activations:
            inputs = wide(cast_back(*per_token_cast(inputs), block=(1, 128), dtype=x.dtype))
        outputs: Array = inputs @ dequantize(projection, expert, inputs.shape[-1]).T
        if projection.lora is not None:
            a, b, scale = projection.lora
            outputs = outputs + scale * (inputs @ wide(a[expert]).T) @ wide(b[expert]).T
        return outputs if projection.bias is None else outputs + wide(projection.bias[expert])

    y = np.zeros((*experts.shape, down.weight.shape[1]))
    for expert in np.unique(experts[experts >= 0]).tolist():
        inputs = rows[experts == expert]
        first = project(inputs, up, expert)
        if gate is None:
            hidden = activate(first, 1.0, activation)
        else:
            hidden = activate(project(inputs, gate, expert), first, activation)
        y[experts == expert] = project(rounded(hidden, x.dtype), down, expert)
    if weights is None:
        return y
    summed: Array = (y * np.where(experts >= 0, wide(weights), 0)[..., None]).sum(-2)
    return summed
