"""What each architecture's planner picks. No GPU is needed."""

import re
from pathlib import Path

import mlx.core as mx
import pytest

from mlx_moe import _ext

# Top-k, experts, hidden and intermediate sizes.
QWEN, MIXTRAL = (8, 128, 2048, 768), (2, 8, 4096, 14336)

PLANS = [
    ("cpu", QWEN, 8, "gemv, invariant"),
    ("cpu", QWEN, 9, "gemv"),
    ("simdgroup", QWEN, 1, "gemv-split4, down gemv-split8"),
    ("simdgroup", QWEN, 8, "gemv-split4, down gemv-split8"),
    ("simdgroup", QWEN, 9, "vector-4x32, sort"),
    ("simdgroup", QWEN, 64, "simdgroup-32x64-band8, sort"),
    ("simdgroup", QWEN, 4096, "simdgroup-32x64-band8, count and sort"),
    ("nax", MIXTRAL, 8, "gemv-split4, down gemv-split8"),
    ("nax", QWEN, 63, "vector-4x32, sort"),
    ("nax", QWEN, 64, "nax-64x64x64-band32, sort"),
    ("nax", QWEN, 768, "nax-96x64x64-band32, count and sort"),
    ("nax", QWEN, 1536, "nax-128x64x128-band32, count and sort"),
    ("sm80", QWEN, 1, "gemv-split4, down gemv-split8"),
    ("sm80", QWEN, 8, "vector-4x32, sort"),
    ("sm80", QWEN, 64, "mma-16x64x64, sort"),
    ("sm80", QWEN, 4096, "mma-64x128x64-band4, count and sort"),
    ("sm90", QWEN, 4, "gemv-split4"),
    ("sm90", QWEN, 8, "wgmma-16x128x256, sort"),
    ("sm90", MIXTRAL, 2, "wgmma-16x128x256, sort"),
    ("sm90", QWEN, 128, "wgmma-32x256x256, sort"),
    ("sm90", QWEN, 512, "wgmma-96x256x128, count and sort"),
    ("sm90", MIXTRAL, 4096, "wgmma-192x192x128-band5, count and sort"),
]


@pytest.mark.parametrize(("architecture", "model", "tokens", "plan"), PLANS)
def test_plan(architecture, model, tokens, plan):
    assert str(_ext.layer_plan(architecture, tokens, *model, mx.bfloat16)) == plan


def test_float32_on_hopper_has_its_own_loop():
    assert _ext.layer_plan("sm90", 512, *QWEN, mx.float32).tile.loop == "wgmma_float32"


@pytest.mark.parametrize("architecture", ["simdgroup", "nax", "sm80", "sm90"])
def test_the_planner_picks_only_tiles_that_the_suite_runs(architecture):
    def kernel(tile):
        return tile.loop, tile.bm, tile.bn, tile.bk

    tiles = _ext.candidate_tiles(_ext.EngineKind.cuda, mx.bfloat16, True, architecture, True)
    for model in (QWEN, MIXTRAL, (10, 512, 2048, 512), (1, 1, 64, 64)):
        for tokens in (int(1.5**power) for power in range(30)):
            plan = _ext.layer_plan(architecture, tokens, *model, mx.bfloat16)
            assert {kernel(plan.tile), kernel(plan.down)} <= set(map(kernel, tiles))


def test_only_its_own_files_know_hopper():
    root = Path(__file__).parents[2]
    files = [f for name in ("csrc", "metal", "portable") for f in (root / name).rglob("*.*")]
    naming = [f.name for f in files if re.search("(?i)hopper|wgmma", f.read_text())]
    assert naming == ["sm90.cpp"]
