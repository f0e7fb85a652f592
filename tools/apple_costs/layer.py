"""A whole layer's cycles, from its loops' and from how its routing falls into tiles."""

import numpy as np
from numpy.typing import NDArray

from apple_costs.loops import KLoop, Matmul
from mlx_moe._bench.layers import Model, routing


def rows_by_expert(model: Model, tokens: int) -> NDArray[np.int64]:
    ids = np.array(routing(model, tokens, np.random.default_rng(0)))
    counts = np.bincount(ids.ravel())
    return counts[counts > 0]


def _our_cycles(matmul: Matmul, rows: int) -> float:
    """Per weight of one expert. Its tiles share its rows as metal/matmul/scheduler.h says."""
    tile = matmul.tile
    step = min(8, tile.bm)
    tiles = -(-rows // tile.bm)
    height = -(-rows // (tiles * step)) * step
    heights = [min(height, rows - index * height) for index in range(tiles)]
    return sum(next(loop for loop in matmul.loops if loop.rows >= own).cycles for own in heights)


def ours(first: Matmul, down: Matmul, counts: NDArray[np.int64]) -> float:
    """Per weight of one projection. Gate and up are twice down's work."""
    return sum(2 * _our_cycles(first, rows) + _our_cycles(down, rows) for rows in counts.tolist())


def stock(loop: KLoop, counts: NDArray[np.int64]) -> float:
    return float(3 * loop.cycles * np.ceil(counts / loop.rows).sum())
