"""From the router's logits to ids and weights."""

import functools

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._dispatch import Op
from mlx_moe._engines import Stream
from mlx_moe._gradient import Named, Pullback, composing, with_gradient, zeros
from mlx_moe._stock import route as stock

_CHOICES = {
    "score": ("softmax", "sigmoid", "sqrt_softplus"),
    "rank": ("score", "rounded", "logit"),
    "ties": ("lower", "higher"),
    "group_ties": ("lower", "higher"),
    "group_rating": ("top2", "max"),
    "losing_groups": ("exclude", "zero"),
}


@functools.cache
def _options(*choices: object) -> _ext.RouteOptions:
    given = list(map(str, choices))
    for (name, known), value in zip(_CHOICES.items(), given, strict=True):
        if value not in known:
            raise ValueError(f"route: {name} is {value!r}, but needs to be one of {known}")
    score, rank, ties, group_ties, group_rating, losing_groups = given
    return _ext.RouteOptions(
        *(_ext.Score[score], _ext.Rank[rank], ties == "higher", group_ties == "higher"),
        *(2 if group_rating == "top2" else 1, losing_groups == "zero"),
    )


_route = Op("route", stock.route)


def route(
    logits: mx.array,
    top_k: int,
    *,
    score: str = "softmax",
    bias: mx.array | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    expert_scale: mx.array | None = None,
    rank: str = "score",
    ties: str = "lower",
    group_rating: str = "top2",
    group_ties: str = "lower",
    losing_groups: str = "exclude",
    stream: Stream = None,
) -> tuple[mx.array, mx.array]:
    """Picks each token's `top_k` experts from `logits` [..., E], best first.

    Returns int32 ids and float32 weights, both [..., top_k]. Experts are ranked by `score`
    ("softmax", "sigmoid" or "sqrt_softplus") plus `bias` [E]. With `groups`, only the best
    `top_groups` compete. The weights are the unbiased scores, over their sum if `normalize`, times
    `scale` and `expert_scale` [E].

    The other options reproduce particular models' choices:
    `rank`: "score", "rounded" (scores in the logits' type, in the weights too) or "logit";
    `ties`, `group_ties`: the "lower" or "higher" index wins;
    `group_rating`: "top2" (the sum of a group's two best values) or "max";
    `losing_groups`: "exclude", or "zero" (their experts compete with the value 0).
    """
    # The kernel takes a number, which would leave the array a gradient of zero.
    if isinstance(scale, mx.array) and _ext.is_traced(scale):
        raise ValueError("route: scale needs to be a constant; to train it, use expert_scale")
    choices = score, rank, ties, group_ties, group_rating, losing_groups
    try:
        options = _options(*choices)
    except TypeError:
        # The cache cannot hash a list, which still deserves its message.
        options = _options(*map(str, choices))

    ids, weights = _route.run(
        stream, (logits, top_k, bias, groups, top_groups, normalize, scale, expert_scale, options)
    )
    if not _ext.is_traced(weights):
        return ids, weights
    inputs = {"logits": logits, "bias": bias, "expert_scale": expert_scale}
    return _differentiable([ids, weights], inputs, options, normalize, scale, stream)


def _differentiable(
    outputs: list[mx.array],
    inputs: dict[str, mx.array | None],
    options: _ext.RouteOptions,
    normalize: bool,
    scale: float,
    stream: Stream,
) -> tuple[mx.array, mx.array]:
    def gradients(pullback: Pullback) -> Named:
        given, (ids, _), (_, cotangent), _ = pullback
        # The bias only ranks, so its gradient is zero.
        found = zeros(pullback)
        if ids.size:
            found["logits"], found["expert_scale"] = stock.route_gradients(
                given["logits"],
                mx.stop_gradient(ids),
                cotangent * float(scale),
                normalize,
                given.get("expert_scale"),
                options,
            )
        return found

    ids, weights = with_gradient("route", outputs, composing("route", gradients), inputs, stream)
    return mx.stop_gradient(ids, stream=stream), weights
