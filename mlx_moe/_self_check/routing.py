"""Samples for the router, the sort and the moves of rows."""

import math
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlx_moe import _ext
from mlx_moe._ext import Rank, RouteOptions, Score
from mlx_moe._self_check.sample import Draws, Sample, array
from mlx_moe._weights import FLOAT_TYPES

_TOKENS = 53
_ROWS = 90


def route(call: Sample, _: bool) -> Iterator[Sample]:
    """Every score with every rank. The other options take turns."""
    dtype, draws = call.arguments[0].dtype, Draws()
    kinds = [(score, rank) for score in Score for rank in Rank]
    for turn, (score, rank) in enumerate(kinds):
        # The last has more experts than a SIMD group keeps, and more winners than it has lanes.
        is_last = turn == len(kinds) - 1
        experts, top_k, groups, top_groups = (1100, 35, 55, 9) if is_last else (72, 5, 6, 3)
        # Logits are equal or far apart, so no near tie is left for rounding to decide.
        logits = draws.random.randint(-24, 12, (5, experts)) / 8 + 1 / 32
        logits[0] = np.resize(logits[0, : experts // groups], experts)
        if score != Score.softmax:
            logits[1, :2] = np.nan, -np.inf
        has_bias, has_groups, has_factors = turn % 2 == 1, turn % 4 != 1, turn % 4 < 2
        options = RouteOptions(
            score, rank, turn % 4 in (1, 2), turn >= 4, 2 - (turn in (2, 4, 7)), turn in (3, 7)
        )
        # A bias that sinks every value below zero lets the losing groups' zeros win.
        bias = draws.random.standard_normal(experts) / 4 - (turn == 3)
        arguments = (
            array(logits, dtype),
            top_k,
            array(bias, FLOAT_TYPES[turn // 2 % 3]) if has_bias else None,
            groups if has_groups else None,
            top_groups if has_groups else None,
            turn % 3 != turn // 3,
            1 + turn / 2,
            draws.normal(experts, dtype=FLOAT_TYPES[turn % 3]) if has_factors else None,
            options,
        )
        yield Sample("route", arguments)


def sort_experts(call: Sample, _: bool) -> Iterator[Sample]:
    op, draws, tile = call.arguments[0], Draws(), _ext.Tile()
    for counts_first in (False, True):
        plan = _ext.Plan(tile, counts_first)
        ids = array(draws.ids(700, 3, bound=300))
        yield Sample("sort_experts", (op, ids, 300, 4, 900, 1500, None, False), plan)
    wide = draws.ids(40, 2, bound=9) + (draws.random.randint(0, 8, (40, 2)) == 0) * 2**32
    expert_map = array(draws.random.permutation(9) - 2)
    arguments = op, array(wide, mx.int64), 6, 1, None, None, expert_map, True
    yield Sample("sort_experts", arguments, _ext.Plan(tile))


def permute(call: Sample, _: bool) -> Iterator[Sample]:
    # The kernel depends only on the widest word that divides a row.
    (x, _table, sources), draws = call.arguments, Draws()
    row_bytes = 48 + math.prod(x.shape[len(sources) :]) * x.itemsize % 16
    values, table = draws.bytes(_TOKENS, row_bytes), draws.ids(_ROWS, bound=_TOKENS)
    yield Sample("permute", (array(values, mx.uint8), array(table), (_TOKENS,)))


def unpermute(call: Sample, _: bool) -> Iterator[Sample]:
    return weighted_sums(call.arguments[0].dtype, call.arguments[0].shape[1])


def weighted_sums(dtype: mx.Dtype, width: int) -> Iterator[Sample]:
    """One kernel takes widths that are a multiple of 8, and another the rest."""
    draws, slots = Draws(), (11, 5)
    rows = draws.normal(_ROWS, 136 + width % 8, dtype=dtype)
    tables = array(draws.ids(_ROWS, bound=math.prod(slots))), array(draws.ids(*slots, bound=_ROWS))
    for weights in (*(draws.normal(*slots, dtype=own) for own in FLOAT_TYPES), None):
        yield Sample("unpermute", (rows, *tables, weights))


def unpermute_gradient(call: Sample, is_ragged: bool) -> Iterator[Sample]:
    for sample in unpermute(call, is_ragged):
        rows, row_to_slot, _, weights = sample.arguments
        if weights is not None:
            cotangent = Draws().normal(len(weights), rows.shape[1], dtype=rows.dtype)
            yield Sample("unpermute_gradient", (rows, row_to_slot, weights, cotangent))
