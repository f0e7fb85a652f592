"""Any tile that a tuner may pick is right, and so is any mixture of two."""

import numpy as np
import pytest
from support import problems, targets
from support.accuracy import check_layer, check_matmul
from support.problems import AFFINE4, NVFP4, evaluated

from mlx_moe import _engines, _ext


def ids_with_every_height(rng):
    counts = [1, 2, 3, 9, 17, 33, 65, 97, 129]
    return evaluated(rng.permutation(np.repeat(np.arange(-1, 9), [4, *counts])))


@pytest.mark.long
@pytest.mark.every_tile
def test_every_candidate(engine, tile, rng):
    ids = ids_with_every_height(rng).reshape(-1, 2)
    x, _, weights = problems.routed(rng, len(ids), 2, 9, 192)
    layer = problems.layer(rng, 9, 192, 144, (AFFINE4, AFFINE4, NVFP4), bias=True)
    with tile():
        check_layer(engine, x, ids, weights, **layer)


@pytest.mark.long
@pytest.mark.every_tile
def test_every_candidate_without_a_transpose(engine, tile, rng):
    ids, made = ids_with_every_height(rng), problems.weights(rng, (9, 75, 80), NVFP4)
    with tile(transpose=False):
        check_matmul(engine, problems.normal(rng, ids.size, 1, 75), made, None, ids, False)


@pytest.mark.long_if_simulated
def test_down_can_have_a_tile_of_its_own(engine, rng):
    if not engine.has_tiles:
        pytest.skip("this engine has no tiles")
    gemv, short, *_, tall = targets.tiles(engine.name)
    layer, inputs = problems.layer(rng, 4, 128, 64), problems.routed(rng, 30, 2, 4, 128)
    for first, down in [(gemv, tall), (tall, gemv), (short, tall)]:
        with _engines.planned(_ext.Plan(first, down=down)):
            check_layer(engine, *inputs, **layer)
