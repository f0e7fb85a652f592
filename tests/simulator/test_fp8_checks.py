"""The FP8 ops' first-use samples need the same kernels as the real call, and right ones pass."""

import mlx.core as mx
import pytest
from support import problems
from support.problems import DTYPES, fp8, normal

import mlx_moe

from .planting import Edit
from .test_self_check import every_tile, mac, passes_its_check, plant  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def gpu(request):
    return request.getfixturevalue("mac")


@pytest.mark.parametrize("width", [256, 131])
def test_casts_pass(gpu, rng, width):
    x, (codes, scales) = normal(rng, 5, width), fp8(rng, (5, width), (1, 128))
    with gpu.asked_for("simdgroup"):
        for block in ((1, 128), (128, 1), (3, 5), (1, 256), (512, 512)):
            mlx_moe.cast_back(*mlx_moe.per_block_cast(x, block=block), block=block)
        mlx_moe.per_channel_cast(codes, x_scales=scales, round_scales=True)
        mlx_moe.per_token_cast(normal(rng, 5, 2 * width), swiglu=True)
    assert any("cast_back" in entry for entry in gpu.entries)


@pytest.mark.parametrize("block", [(512, 512), (1, 128)], ids=str)
def test_a_wrong_encoder_falls_back_to_stock(gpu, request, rng, block):
    request.getfixturevalue("plant")(Edit("portable/cast.h", "(20u << 23)", "(19u << 23)"))
    x = normal(rng, 5, 256)
    with gpu.choosing(), pytest.warns(RuntimeWarning, match="cast failed its check"):
        codes = mlx_moe.per_block_cast(x, block=block)[0]
    assert codes.tolist() == mlx_moe.reference.per_block_cast(x, block=block)[0].tolist()


@pytest.mark.parametrize(
    "dtype", [DTYPES[0], *(pytest.param(d, marks=pytest.mark.long) for d in DTYPES[1:])], ids=str
)
def test_matmuls_pass(gpu, rng, dtype):
    cases = [
        ((1, 128), (1, 128), 256),
        ((1, 131), (1, 131), 131),
        ((3, 7), (128, 48), 200),
        ((1, 1), (1, 128), 256),
    ]
    for turn, (engine, tile) in enumerate(every_tile(dtype)):
        a_block, b_block, k = cases[turn % len(cases)]
        arrays = *fp8(rng, (9, k), a_block), *fp8(rng, (*[3] * (turn % 2), 8, k), b_block)
        options = {"a_block": a_block, "b_block": b_block, "dtype": dtype}
        options["indices"] = mx.arange(9) if turn % 2 else None
        assert passes_its_check(
            gpu, engine, tile, False, lambda a=arrays, o=options: mlx_moe.scaled_mm(*a, **o)
        )


@pytest.mark.parametrize(
    "dtype", [DTYPES[0], *(pytest.param(d, marks=pytest.mark.long) for d in DTYPES[1:])], ids=str
)
@pytest.mark.parametrize("fp8_activations", [False, True])
def test_layers_pass(gpu, rng, dtype, fp8_activations):
    layer, inputs = problems.fp8_layer(rng, 4, 136, 67), problems.routed(rng, 40, 2, 4, 136, dtype)
    with gpu.asked_for("nax"):
        mx.grad(
            lambda x: mlx_moe.expert_mlp(
                x, *inputs[1:], **layer, fp8_activations=fp8_activations
            ).sum()
        )(inputs[0])
    assert any("e4m3" in entry.lower() for entry in gpu.entries)
