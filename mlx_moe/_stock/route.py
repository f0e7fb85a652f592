"""The router."""

import mlx.core as mx

from mlx_moe._ext import Rank, RouteOptions, Score
from mlx_moe._stock.sums import sums_by_id

_LARGEST = float(mx.finfo(mx.float32).max)


def _normalized(values: mx.array) -> mx.array:
    total = values.sum(-1, keepdims=True)
    return values / mx.where(total == 0, 1, total)


def _scores(logits: mx.array, options: RouteOptions) -> mx.array:
    wide = logits.astype(mx.float32)
    if options.score == Score.softmax:
        wide = mx.minimum(wide, _LARGEST)
        peak = mx.stop_gradient(mx.maximum(wide.max(-1, keepdims=True), -_LARGEST))
        scores = _normalized(mx.exp(wide - peak))
    elif options.score == Score.sigmoid:
        scores = mx.sigmoid(wide)
    else:
        scores = mx.sqrt(mx.logaddexp(wide, 0))
    return (
        scores.astype(logits.dtype).astype(mx.float32) if options.rank == Rank.rounded else scores
    )


def _weights(
    scores: mx.array, ids: mx.array, normalize: bool, scale: float, expert_scale: mx.array | None
) -> mx.array:
    weights = mx.take_along_axis(scores, ids, -1)
    weights = (_normalized(weights) if normalize else weights) * scale
    return weights if expert_scale is None else weights * expert_scale[ids]


def _descending(values: mx.array, ties_to_higher: bool) -> mx.array:
    """MLX's sort is stable."""
    return mx.argsort(values)[..., ::-1] if ties_to_higher else mx.argsort(-values)


def route(
    logits: mx.array,
    top_k: int,
    bias: mx.array | None,
    groups: int | None,
    top_groups: int | None,
    normalize: bool,
    scale: float,
    expert_scale: mx.array | None,
    options: RouteOptions,
) -> list[mx.array]:
    if not logits.size:
        return [mx.zeros((*logits.shape[:-1], top_k), dtype) for dtype in (mx.int32, mx.float32)]
    scores = _scores(logits, options)
    values = logits.astype(mx.float32) if options.rank == Rank.logit else scores
    values = mx.stop_gradient(values if bias is None else values + bias)
    values = mx.where(mx.isnan(values), -mx.inf, values)

    if groups is not None and top_groups is not None and top_groups < groups:
        grouped = mx.unflatten(values, -1, (groups, -1))
        ratings = mx.topk(grouped, min(options.group_best_of, grouped.shape[-1])).sum(-1)
        ratings = mx.where(mx.isnan(ratings), -mx.inf, ratings)
        lost = mx.argsort(_descending(ratings, options.group_ties_to_higher)) >= top_groups
        # An excluded expert must come after even one whose value is -inf.
        if options.losers_score_zero:
            values = mx.where(lost[..., None], 0, grouped).flatten(-2)
        else:
            values = mx.where(lost[..., None], -mx.inf, mx.maximum(grouped, -_LARGEST)).flatten(-2)

    ids = mx.stop_gradient(
        _descending(values, options.ties_to_higher)[..., :top_k].astype(mx.int32)
    )
    return [ids, _weights(scores, ids, normalize, scale, expert_scale)]


def route_gradients(
    logits: mx.array,
    ids: mx.array,
    cotangent: mx.array,
    normalize: bool,
    expert_scale: mx.array | None,
    options: RouteOptions,
) -> tuple[mx.array, mx.array]:
    """For the logits and the experts' scales.

    They go through the scores' logarithms, since the square of a small sum of scores underflows.
    """
    scores = _scores(logits, options)
    shares = _weights(scores, ids, normalize, 1.0, None)
    for_expert_scale = sums_by_id(cotangent * shares, ids, logits.shape[-1])
    if expert_scale is not None:
        cotangent = cotangent * expert_scale[ids]
    if normalize:
        cotangent = cotangent - (cotangent * shares).sum(-1, keepdims=True)
    for_logs = cotangent * shares

    chosen = mx.take_along_axis(logits, ids, -1).astype(mx.float32)
    if options.score == Score.sigmoid:
        for_logs = for_logs * mx.sigmoid(-chosen)
    elif options.score == Score.sqrt_softplus:
        # Below this, the sigmoid and the softplus are both the exponential.
        chosen = mx.maximum(chosen, -20)
        for_logs = for_logs * mx.sigmoid(chosen) / (2 * mx.logaddexp(chosen, 0))
    for_logits = mx.put_along_axis(mx.zeros(logits.shape), ids, for_logs, -1)
    if options.score == Score.softmax and not normalize:
        for_logits = for_logits - scores * for_logs.sum(-1, keepdims=True)
    return for_logits, for_expert_scale
