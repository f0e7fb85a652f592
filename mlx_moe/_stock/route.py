"""The router."""

import mlx.core as mx

from mlx_moe._ext import Rank, RouteOptions, Score

_LARGEST = float(mx.finfo(mx.float32).max)


def _normalized(values: mx.array) -> mx.array:
    total = values.sum(-1, keepdims=True)
    return values / mx.where(total == 0, 1, total)


def scores_of(logits: mx.array, options: RouteOptions) -> mx.array:
    wide = logits.astype(mx.float32)
    if options.score == Score.softmax:
        wide = mx.minimum(wide, _LARGEST)
        peak = mx.stop_gradient(mx.maximum(wide.max(-1, keepdims=True), -_LARGEST))
        scores = _normalized(mx.exp(wide - peak))
    elif options.score == Score.sigmoid:
        scores = mx.sigmoid(wide)
    else:
        softplus = mx.logaddexp(wide, 0)
        # The square root's gradient is infinite at 0.
        scores = mx.sqrt(mx.where(softplus == 0, 1, softplus)) * (softplus != 0)
    return (
        scores.astype(logits.dtype).astype(mx.float32) if options.rank == Rank.rounded else scores
    )


def weights_of(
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
    scores = scores_of(logits, options)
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
    return [ids, weights_of(scores, ids, normalize, scale, expert_scale)]
