"""The router."""

from typing import Any

import numpy as np

from mlx_moe.reference.arrays import Array, rounded, wide


def _scores(logits: Array, score: str) -> Array:
    result: Array
    if score == "softmax":
        largest = float(np.finfo(np.float32).max)
        logits = np.minimum(logits, largest)
        result = np.exp(logits - np.fmax.reduce(logits, -1, keepdims=True, initial=-largest))
        return _normalized(result)
    result = (
        np.exp(-np.logaddexp(0, -logits)) if score == "sigmoid" else np.logaddexp(0, logits) ** 0.5
    )
    return result


def _normalized(values: Array) -> Array:
    total = values.sum(-1, keepdims=True)
    return np.where(total == 0, 0, values / total)


def _descending(values: Array, ties: str, last: Array | bool = False) -> Array:
    indices = np.arange(values.shape[-1]) * (-1 if ties == "higher" else 1)
    values = np.where(np.isnan(values), -np.inf, values)
    return np.lexsort(np.broadcast_arrays(indices, -values, last))


@np.errstate(all="ignore")
def route(
    logits: Any,
    top_k: int,
    *,
    score: str = "softmax",
    bias: Any = None,
    groups: int | None = None,
    top_groups: int | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    expert_scale: Any = None,
    rank: str = "score",
    ties: str = "lower",
    group_rating: str = "top2",
    group_ties: str = "lower",
    losing_groups: str = "exclude",
) -> tuple[Array, Array]:
    """Experts are ranked by float32 values, as the op ranks them."""
    scores = rounded(_scores(wide(logits), score), "float32")
    scores = rounded(scores, logits.dtype) if rank == "rounded" else scores
    values = wide(logits) if rank == "logit" else scores
    values = (values if bias is None else values + wide(bias)).astype(np.float32)

    lost: Array | bool = False
    if groups is not None and top_groups is not None:
        size = values.shape[-1] // groups
        grouped = np.where(np.isnan(values), -np.inf, values).reshape(
            *values.shape[:-1], groups, size
        )
        ratings = np.sort(grouped)[..., -2 if group_rating == "top2" else -1 :].sum(-1)
        lost = (_descending(ratings, group_ties).argsort() >= top_groups).repeat(size, -1)
        if losing_groups == "zero":
            values, lost = np.where(lost, 0, values), False

    ids = _descending(values, ties, lost)[..., :top_k]
    weights = np.take_along_axis(scores, ids, -1)
    weights = (_normalized(weights) if normalize else weights) * scale
    return ids.astype(np.int32), weights if expert_scale is None else weights * wide(expert_scale)[
        ids
    ]
