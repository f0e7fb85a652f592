"""The halves of a joined gate and up are read where they lie."""

from dataclasses import replace

import mlx.core as mx
import pytest
from support import problems
from support.accuracy import check_layer, check_matmul
from support.problems import AFFINE4, Format

import mlx_moe

HALVES = {
    "stacked": (slice(None, 64), slice(64, None)),
    "interleaved": (slice(0, None, 2), slice(1, None, 2)),
}


def part(joined, *index):
    names = ("weight", "scales", "biases", "bias")
    views = {name: array[index] for name in names if (array := getattr(joined, name)) is not None}
    mx.eval(views)
    return replace(joined, **views)


def joined_layer(rng, halves, width, format=AFFINE4):
    joined = problems.weights(rng, (4, 128, width), format, bias=True)
    gate, up = (part(joined, slice(None), rows) for rows in HALVES[halves])
    return {"gate": gate, "up": up, "down": problems.weights(rng, (4, 72, 64), format)}


@pytest.mark.parametrize("halves", HALVES)
@pytest.mark.parametrize("width", [192, 512])
def test_halves_on_every_tile(engine, tile, rng, halves, width):
    with tile():
        check_layer(
            engine, *problems.routed(rng, 20, 2, 4, width), **joined_layer(rng, halves, width)
        )


@pytest.mark.parametrize("halves", HALVES)
def test_halves_are_not_copied(engine, rng, halves):
    if engine.kind == "stock":
        pytest.skip("MLX's own operations copy them")
    layer, inputs = joined_layer(rng, halves, 2048), problems.routed(rng, 1, 2, 4, 2048)
    mx.eval(mlx_moe.expert_mlp(*inputs, **layer))
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    mx.eval(mlx_moe.expert_mlp(*inputs, **layer))
    assert mx.get_peak_memory() - before < layer["up"].scales.nbytes


@pytest.mark.parametrize(
    "index",
    [(slice(None, None, 2),), (slice(None, None, -1),), (slice(None), slice(1, None, 3))],
    ids=["every second expert", "reversed", "misaligned rows"],
)
@pytest.mark.parametrize("transpose", [True, False])
def test_other_views(engine, rng, index, transpose):
    made = part(problems.weights(rng, (6, 30, 96), Format("affine", 3, 32)), *index)
    x = problems.normal(rng, 40, 1, 96 if transpose else made.weight.shape[1])
    check_matmul(engine, x, made, None, problems.skewed_ids(rng, 40, len(made.weight)), transpose)


def test_scales_and_biases_with_different_strides(engine, rng):
    made = part(problems.weights(rng, (3, 60, 128)), slice(None), slice(None, None, 2))
    made.biases = problems.evaluated(made.biases + 0)
    check_matmul(engine, problems.normal(rng, 4, 1, 128), made, None, mx.array([0, 2, 1, 2]))
