"""Sort, project, unsort."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from mlx_moe import _ext, _graph
from mlx_moe._gradient import Named, Pullback, composing, with_gradient
from mlx_moe._stock.sums import unbroadcast

# MLX has a tiled kernel only for sorted rows. mlx-lm sorts from this many, too.
_SORT_FROM = 64


class Slots(NamedTuple):
    """Matrices [..., M, K] and their experts, with batch axes that broadcast."""

    rows: mx.array
    experts: mx.array
    is_sorted: bool = False


def by_expert(project: Callable[[Slots], mx.array], x: mx.array, experts: mx.array) -> mx.array:
    """`project` of the matrices `x` [..., M, K], in expert order if that pays: [..., M, N].

    The batch axes of `x` need to broadcast to the shape of `experts`.
    """
    if experts.size < _SORT_FROM or x.shape[-2] > 1:
        return project(Slots(x, experts))
    order, batch = mx.argsort(experts.flatten()), x.shape[:-2]
    if batch == (*experts.shape[:-1], 1):
        sources = order // experts.shape[-1]
    else:
        positions = mx.arange(math.prod(batch)).reshape(batch)
        sources = mx.broadcast_to(positions, experts.shape).flatten()[order]
    rows, inverse = x.reshape(-1, *x.shape[-2:])[sources], mx.argsort(order).reshape(experts.shape)
    if _ext.is_traced(x):
        backward, inputs = composing("the sort", _unsorted_gradient), {"x": x, "inverse": inverse}
        (rows,) = with_gradient("the sort", [rows], backward, inputs, _graph.stream())
    return project(Slots(rows, experts.flatten()[order], is_sorted=True))[inverse]


def _unsorted_gradient(pullback: Pullback) -> Named:
    """MLX's own would scatter a token's rows into x's type."""
    x, inverse = pullback.inputs["x"], pullback.inputs["inverse"]
    return {"x": unbroadcast(pullback.cotangents[0][inverse], x.shape)}
