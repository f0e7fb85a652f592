"""Samples for the matmuls, with whole tiles and ragged ones in M, N and K."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_moe import _ext
from mlx_moe._activation import KINDS
from mlx_moe._blocks import Block
from mlx_moe._self_check import casts, routing
from mlx_moe._self_check.sample import Draws, Sample, array
from mlx_moe._weights import FLOAT_TYPES, ExpertWeights, packing, resolved, row_length
from mlx_moe.reference.arrays import Array, to_numpy

_EXPERTS = 4
# More than the sort counts in one pass.
_MANY_EXPERTS = 260
# The span of a threadgroup in N, and its step along K, for the kernels whose tile names none.
_DEFAULT_BN, _DEFAULT_BK = 64, 256
# Projections are near 2 in size, so that about half of their values pass this.
_LIMIT = 1.25


class _Sizes:
    """The sizes that take a plan's kernels through their interior loops and their edges."""

    def __init__(self, plan: _ext.Plan | None, is_ragged: bool) -> None:
        assert plan is not None
        self.tile, self.down, self.is_ragged = plan.tile, plan.down, is_ragged
        self._counts_first = plan.counts_first
        self.is_tiled = plan.down.bm > 0
        tiles = plan.tile, plan.down
        self.bm = max(tile.bm for tile in tiles) or 2
        self.bn = max(tile.bn or _DEFAULT_BN for tile in tiles)
        self.bk = max(tile.bk or _DEFAULT_BK for tile in tiles)

    def plan(self, *, sorts: bool = True, counts_first: bool = False) -> _ext.Plan:
        """Counting first has a kernel of its own, so a call that needs it gets its own check."""
        return _ext.Plan(self.tile, counts_first and self._counts_first, sorts, self.down)

    def n(self, given: int, multiple: int = 1) -> int:
        return self._size(self.bn, 1, given, multiple)

    def k(self, given: int, multiple: int = 1, steps: int = 2) -> int:
        return self._size(self.bk, steps, given, multiple)

    def hidden(self, given: int, multiple: int) -> int:
        """The N of one matmul, and the K of the next."""
        return self._size(self.bk, max(1 + self.is_tiled, -(-self.bn // self.bk)), given, multiple)

    def _size(self, step: int, steps: int, given: int, multiple: int) -> int:
        period = math.lcm(step, multiple, *(() if self.is_ragged else (self.bn, self.bk)))
        whole = -(-step * steps // period) * period
        if not self.is_ragged:
            return whole + given % period or period
        # Kernels around the matmul depend on the remainder by 8.
        return whole + (8 + given % 8 if multiple == 1 else multiple)

    def skewed_ids(self, draws: Draws) -> Array:
        """[T, 2], for experts with one row, more than a tile, none and most of a tile."""
        ids = [0, *[1] * (self.bm + 3), *[3] * (self.bm - 1), -1, _EXPERTS, _EXPERTS]
        return draws.random.permutation(ids).reshape(-1, 2)

    def sparse_ids(self) -> tuple[int, Array]:
        """The count of experts, and int64 ids for one token, or for more than one sorted chunk."""
        experts = _MANY_EXPERTS if self.is_tiled else _EXPERTS
        ids = np.full((60 if self.is_tiled else 1, 5), -1)
        ids[0] = 2, experts - 1, 2**32 + 1, 0, 2
        ids[-1, 0] = experts - 1
        return experts, ids


def _multiple(*weights: ExpertWeights | None) -> int:
    """What the length of their rows has to be a multiple of."""
    return max((packing(w).group_size for w in weights if w is not None), default=1)


def _layers(call: Sample, is_ragged: bool, multiple: int = 1) -> Iterator[Sample]:
    """Every width is a multiple of `multiple`."""
    x, _, weights, gate, up, down, (kind, _, _), _, dtype, fp8_activations = call.arguments[:10]
    sizes, draws = _Sizes(call.plan, is_ragged), Draws()
    given_k, given_hidden, given_n = x.shape[-1], up.weight.shape[1], down.weight.shape[1]
    gate, up, down = (
        gate and resolved(gate, given_k),
        resolved(up, given_k),
        resolved(down, given_hidden),
    )

    def sample(
        ids: mx.array, experts: int, k: int, hidden: int, n: int, *, is_full: bool
    ) -> Sample:
        def projection(like: ExpertWeights, rows: int, length: int, size: float) -> ExpertWeights:
            shape = experts, rows, length
            return draws.weights(like, shape, size * length**-0.5, is_full=is_full)

        rows = draws.random.standard_normal((len(ids), k))
        if fp8_activations:
            # With exact products, engines do not round the hidden values to different codes.
            rows = np.clip(np.round(rows * 2), -7, 7) / 2
            rows[:, ::128] = 448 / 128
        # Only the kernels with no tile take routing weights, and they learn of them at run time.
        is_weighted = weights is not None if sizes.is_tiled else is_full == (weights is not None)
        weight_type = weights.dtype if is_full and weights is not None else mx.float32
        factors = array(draws.random.uniform(0.2, 1, ids.shape), weight_type)
        arguments = (
            array(rows, x.dtype),
            ids,
            factors if is_weighted else None,
            gate and projection(gate, hidden, k, 2),
            projection(up, hidden, k, 2),
            projection(down, n, hidden, 1),
            (kind, 1.702, _LIMIT) if is_full else (kind, 0.5, math.inf),
            None if is_full else array([*range(experts - 1, 0, -1), 1]),
            dtype,
            fp8_activations,
        )
        return Sample("expert_mlp", arguments, sizes.plan(counts_first=not is_full))

    of_k, of_hidden = (max(multiple, _multiple(*own)) for own in ((gate, up), (down,)))
    k, hidden = sizes.k(given_k, of_k), sizes.hidden(given_hidden, of_hidden)
    n = sizes.n(given_n, multiple)
    yield sample(array(sizes.skewed_ids(draws)), _EXPERTS, k, hidden, n, is_full=True)
    experts, ids = sizes.sparse_ids()
    if sizes.is_tiled:
        k = sizes.k(given_k, of_k, 0)
        hidden = sizes.k(given_hidden, of_hidden, 0) if is_ragged else hidden
    yield sample(array(ids, mx.int64), experts, k, hidden, n, is_full=False)


def expert_mlp(call: Sample, is_ragged: bool) -> Iterator[Sample]:
    yield from _layers(call, is_ragged)
    x, _, _, _, _, down, _, _, dtype, fp8_activations = call.arguments
    given_n, given_hidden = down.weight.shape[1], call.arguments[4].weight.shape[1]
    down = replace(resolved(down, given_hidden), lora=None)
    for own in FLOAT_TYPES:
        yield from routing.weighted_sums(own, given_n)
    assert call.plan is not None
    sizes = _Sizes(_ext.Plan(call.plan.down), is_ragged)
    yield from _gathers(sizes, x.dtype, down, True, given_n, given_hidden)
    if down.block is not None:
        yield from _scaled(
            sizes, x.dtype, None, down.block, dtype or x.dtype, given_n, given_hidden
        )
    if fp8_activations:
        yield from casts.encodings(x.dtype, 0, (1, 128), False)
        yield from casts.decodings(x.dtype, 0, (1, 128))


def expert_mlp_gradient(call: Sample, is_ragged: bool) -> Iterator[Sample]:
    """At a kink, rounding would decide the slope. So the matmuls are tried around a smooth
    activation, and the call's own on projections that their biases keep clear of any kink."""
    draws, smooth = Draws(), (KINDS.index("swiglu"), 0.0, math.inf)

    def sample(layer: Sample, *arguments: Any) -> Sample:
        x, ids, weights, _, _, down = arguments[:6]
        tokens = ids.shape if weights is None else ids.shape[:-1]
        cotangent = draws.normal(*tokens, down.weight.shape[1], dtype=x.dtype)
        return Sample(call.op, (*arguments, cotangent, None, 0), layer.plan)

    def held_by_bias(own: ExpertWeights) -> ExpertWeights:
        levels = draws.random.choice([-2, -0.6, 0.6, 2], own.weight.shape[:2])
        return replace(own, bias=array(levels, mx.float32))

    for layer in _layers(call, is_ragged, 16):
        x, ids, weights, gate, up, down, activation, *rest = layer.arguments
        yield sample(layer, x, ids, weights, gate, up, down, smooth, *rest)
        small = array(to_numpy(x) / 128, x.dtype)
        gate, up = gate and held_by_bias(gate), held_by_bias(up)
        yield sample(layer, small, ids, weights, gate, up, down, activation, *rest)


def forms_of(call: Sample) -> Iterator[Sample]:
    """Unquantized weights that are a swapped view take the kernels of the other layout."""
    yield call
    if call.op == "gather_qmm" and call.arguments[1].scales is None:
        x, weights, left, right, transpose = call.arguments
        swapped = ExpertWeights(weights.weight.swapaxes(-1, -2, stream=mx.cpu))
        yield call._replace(arguments=(x, swapped, left, right, not transpose))


def gather_qmm(call: Sample, is_ragged: bool) -> Iterator[Sample]:
    x, like, _, _, transpose = call.arguments
    sizes, shape = _Sizes(call.plan, is_ragged), (like.weight.shape[-2], row_length(like))
    n, k = shape if transpose else shape[::-1]
    yield from _gathers(sizes, x.dtype, like, transpose, n, k)
    experts, ids = sizes.sparse_ids()
    draws, multiple = Draws(), _multiple(like)
    shape = (
        (sizes.n(n), sizes.k(k, multiple, 0))
        if transpose
        else (sizes.k(k, 1, 0), sizes.n(n, multiple))
    )
    rows = draws.normal(len(ids), 1, 1, shape[1 if transpose else 0], dtype=x.dtype)
    weights = draws.weights(like, (experts, *shape), 0.1, is_full=False)
    arguments = rows, weights, None, array(ids, mx.int64), transpose
    yield Sample("gather_qmm", arguments, sizes.plan(counts_first=True))
    if like.block is not None and transpose:
        yield from _scaled(sizes, x.dtype, None, like.block, x.dtype, n, k)


def _gathers(
    sizes: _Sizes, dtype: mx.Dtype, like: ExpertWeights, transpose: bool, n: int, k: int
) -> Iterator[Sample]:
    draws = Draws()
    n = sizes.n(n, 1 if transpose else _multiple(like))
    k = sizes.k(k, _multiple(like) if transpose else 1)
    shape = (n, k) if transpose else (k, n)

    # Rows that are picked by index and sorted.
    weights = draws.weights(like, (_EXPERTS, *shape), k**-0.5, is_full=True)
    weights.bias = weights.bias if transpose else None
    ids = sizes.skewed_ids(draws)
    left = draws.random.randint(0, 7, ids.shape)
    left[0, 0] = 7
    arguments = draws.normal(7, 1, k, dtype=dtype), weights, array(left), array(ids), transpose
    yield Sample("gather_qmm", arguments, sizes.plan())

    # Matrices of rows that need no sort: with an id for each, and then a dense matmul.
    unsorted = sizes.plan(sorts=False)
    rows = draws.normal(2, 3, k, dtype=dtype)
    yield Sample("gather_qmm", (rows, weights, None, array([-1, 2]), transpose), unsorted)
    weights = draws.weights(like, shape, k**-0.5, is_full=False)
    rows = draws.normal(sizes.bm + 1, k, dtype=dtype)
    yield Sample("gather_qmm", (rows, weights, None, None, transpose), unsorted)


def scaled_mm(call: Sample, is_ragged: bool) -> Iterator[Sample]:
    a, _, a_block, b, b_scales, b_block, _, _, dtype = call.arguments
    sizes, (n, k) = _Sizes(call.plan, is_ragged), b.shape[-2:]
    yield from _scaled(sizes, a.dtype, a_block, b_block, dtype, n, k)
    like = ExpertWeights(b, b_scales, mode="fp8", block=b_block)
    yield from _gathers(sizes, dtype, like, True, n, k)
    if a_block is not None:
        for own in (mx.bfloat16, mx.float32):
            yield from casts.decodings(own, k, a_block)


def _scaled(
    sizes: _Sizes,
    a_type: mx.Dtype,
    a_block: Block | None,
    b_block: Block,
    dtype: mx.Dtype,
    given_n: int,
    given_k: int,
) -> Iterator[Sample]:
    """A block that covers K has its scales applied to the sums, by the same kernel."""
    draws = Draws()
    group = b_block[1] & -b_block[1] if b_block[1] < given_k else 128
    n, k = sizes.n(given_n), sizes.k(given_k, group) + given_k % 8 * sizes.is_ragged
    ids = sizes.skewed_ids(draws).ravel()

    def sample(a_width: int | None, b_width: int, *, is_full: bool) -> Sample:
        rows = len(ids) if is_full else sizes.bm + 1
        if a_width is None:
            a, a_scales, own_block = draws.normal(rows, k, dtype=a_type), None, None
        else:
            own_block = 1 + is_full, a_width
            a, scales = draws.fp8((rows, k), own_block, 1)
            a_scales = mx.array(scales)
        block = 2, b_width
        b, scales = draws.fp8((_EXPERTS, n, k) if is_full else (n, k), block, k**-0.5)
        b_scales = mx.array(np.ascontiguousarray(scales.swapaxes(-1, -2) if is_full else scales))
        indices = array(ids) if is_full else None
        arguments = a, a_scales, own_block, b, b_scales, block, is_full, indices, dtype
        return Sample("scaled_mm", arguments, sizes.plan(sorts=is_full))

    a_width = None
    if a_block is not None:
        # The width's remainder by 8 picks the kernel that widens a.
        a_width = a_block[1] if a_block[1] < 8 else 32 + a_block[1] % 8
        a_width = k if a_block[1] >= given_k else a_width
    yield sample(a_width, k if b_block[1] >= given_k else group, is_full=True)
    yield sample(a_width, group, is_full=False)
    yield sample(k, k if group == 128 else group, is_full=False)
