"""How rows fall into tiles, and tiles into threadgroups."""

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import check_layer, check_matmul
from support.problems import AFFINE4, MXFP4, NVFP4, Format, evaluated, normal

import mlx_moe


def test_every_count_of_rows_for_an_expert(engine, tile, rng):
    """An engine has a loop for each of several heights, and shares out an expert's rows."""
    counts = [*range(1, 210, 8), 384, 385] if engine.on_gpu else [1, 9, 17, 33, 65]
    ids = evaluated(rng.permutation(np.repeat(np.arange(len(counts)), counts)))
    made = problems.weights(rng, (len(counts), 40, 64))
    with tile():
        check_matmul(engine, normal(rng, ids.size, 1, 64), made, None, ids)


@pytest.mark.long
@pytest.mark.parametrize("format", [AFFINE4, Format("affine", 3, 32), MXFP4, NVFP4], ids=str)
def test_more_tiles_than_a_gpu_holds(engine, tile, rng, format):
    """A threadgroup that stays must not mix up the scales of its tiles, however K ends."""
    if not engine.on_gpu:
        pytest.skip("only a GPU has threadgroups that take several tiles")
    experts, rows = 40, 16000
    ids = evaluated(rng.integers(-1, experts, rows))
    for k in (64, 1088, 2048):
        made = problems.weights(rng, (experts, 520, k), format)
        with tile():
            check_matmul(engine, normal(rng, rows, 1, k), made, None, ids)


@pytest.mark.parametrize("rows", [1, 5, 70, 200])
def test_unsorted_tiles_follow_runs_of_one_id(engine, tile, rng, rows):
    made, ids = problems.weights(rng, (3, 40, 64)), mx.array([2, -1, 0, 2, 3])
    with tile(sorts=False):
        y = check_matmul(engine, normal(rng, 5, rows, 64), made, None, ids)
    assert y[3].any() and not y[1].any() and not y[4].any()


def test_a_layer_on_unsorted_tiles(engine, tile, rng):
    x, _, weights = problems.routed(rng, 2, 3, 4, 64)
    ids, expert_map = mx.array([[0, 1, 4], [2, 9, 0]]), mx.array([3, -1, 0, 1, 2])
    weights = evaluated(mx.where((ids == 1) | (ids == 9), mx.nan, weights))
    layer = problems.layer(rng, 4, 64, 64)
    with tile(sorts=False):
        assert np.isfinite(
            check_layer(engine, x, ids, weights, **layer, expert_map=expert_map)
        ).all()


@pytest.mark.parametrize("shape", [(40, 64), (3, 40, 64)], ids=["one matrix", "an id for each"])
def test_rows_that_are_together_already_are_not_sorted(engine, rng, shape):
    made, x = problems.weights(rng, shape), normal(rng, 70, 64)
    ids = mx.array([2, 0]) if len(shape) == 3 else None
    check_matmul(engine, x, made, None, ids)
    if engine.is_simulated:
        before = len(engine.run.launches)
        mx.eval(mlx_moe.gather_qmm(x, made.weight, made.scales, made.biases, None, ids))
        assert [launch.entry.partition("<")[0] for launch in engine.run.launches[before:]] == [
            "moe::gemm"
        ]
