"""Gathers a parameter's rows from the checkpoint's matrices, and changes no code or scale."""

from dataclasses import replace

import mlx.core as mx
import numpy as np

from mlx_moe._checkpoints.placement import Placement
from mlx_moe._weights import ExpertWeights

# The kernels take FP8 blocks whose width is a multiple of this, or a whole row.
_FP8_STEP = 16


def _format(weights: ExpertWeights) -> tuple[object, ...]:
    columns = weights.block and weights.block[1]
    return weights.mode, weights.bits, weights.group_size, columns, weights.global_scale is None


def can_stack(placement: Placement) -> bool:
    first = placement.runs[0].matrix.weights
    if any(_format(run.matrix.weights) != _format(first) for run in placement.runs):
        return False
    if first.block is not None:
        return first.block[1] % _FP8_STEP == 0 or first.block[1] >= placement.shape[-1]
    return first.global_scale is None or _global_scale_rows(placement) is not None


def _shared_rows(weights: ExpertWeights) -> int:
    """How many rows in turn have one block's scales, or one global scale."""
    if weights.block is not None:
        return int(weights.block[0])
    assert weights.global_scale is not None
    has_halves = weights.global_scale.ndim == 2
    return weights.weight.shape[-2] // (2 if has_halves else 1)


def _is_shared_by(placement: Placement, rows: int) -> bool:
    """Whether each `rows` rows of the parameter shared their scale in the checkpoint."""
    owners: dict[int, int] = {}
    keys = []
    for matrix, run in placement.runs:
        stack, row = np.divmod(np.arange(run.start, run.stop, run.step), matrix.shape[-2])
        owner = owners.setdefault(id(matrix), len(owners))
        keys.append((owner << 40) + (stack << 20) + row // _shared_rows(matrix.weights))
    table = np.concatenate(keys).reshape(-1, height := placement.shape[-2])
    return bool((table == table[:, np.arange(height) // rows * rows]).all())


def _global_scale_rows(placement: Placement) -> int | None:
    """An expert has one, or a joined gate and up have one each."""
    height = placement.shape[-2]
    choices = [height, height // 2] if len(placement.shape) == 3 and height % 2 == 0 else [height]
    return next((rows for rows in choices if _is_shared_by(placement, rows)), None)


def stacked(placement: Placement) -> ExpertWeights:
    """Lazily."""
    first = placement.runs[0].matrix.weights

    def gathered(name: str, every: int | None = None) -> mx.array:
        """With `every`, rows share this field, and one in so many is kept."""
        tables: dict[int, mx.array] = {}
        for matrix, _ in placement.runs:
            if id(matrix) in tables:
                continue
            array = getattr(matrix.weights, name)
            if name == "global_scale":
                array = array.reshape(*matrix.shape[:-2], -1, 1)
            if every:
                array = array[..., mx.arange(matrix.shape[-2]) // _shared_rows(matrix.weights), :]
            tables[id(matrix)] = array.reshape(-1, array.shape[-1])
        parts = [tables[id(m)][rows.start : rows.stop : rows.step] for m, rows in placement.runs]
        whole = mx.concatenate(parts).reshape(*placement.shape[:-1], -1)
        # A slice would keep all of `whole`.
        return mx.contiguous(
            whole[..., mx.arange(0, whole.shape[-2], every), :] if every else whole
        )

    weights = replace(first, weight=gathered("weight"))
    if first.block is None:
        weights.scales = gathered("scales")
    else:
        rows = min(first.block[0], placement.shape[-2])
        weights.block = (rows if _is_shared_by(placement, rows) else 1, first.block[1])
        weights.scales = gathered("scales", weights.block[0])
    if first.biases is not None:
        weights.biases = gathered("biases")
    if first.global_scale is not None:
        scales = gathered("global_scale", _global_scale_rows(placement)).squeeze(-1)
        weights.global_scale = scales.squeeze(-1) if scales.shape[-1] == 1 else scales
    return weights
