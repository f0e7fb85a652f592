"""The suite must fail when a known kind of fault is planted in our shaders."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from .planting import Edit

TESTS = Path(__file__).parents[1]
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
WRONG = "elements are wrong"

SEAM = "ops/test_matmul_edges.py::test_rows_past_the_32k_seam"
K_TAIL = "ops/test_gather_qmm.py::test_every_decoder_at_ragged_lengths -k nvfp4"
COLUMNS = "ops/test_matmul_edges.py::test_ragged_columns"
BAD_IDS = "ops/test_matmul_edges.py::test_ids_out_of_range_give_zeros"
NAN_WEIGHT = "ops/test_expert_mlp.py::test_a_dropped_slots_weight_is_ignored_even_if_nan"
HEIGHTS = "ops/test_schedule.py::test_every_count_of_rows_for_an_expert"
UNTRANSPOSED = "ops/test_sweeps.py::test_untransposed_matmul -k nvfp4"
ADAPTERS = "ops/test_backward.py::test_with_adapters -k 45"
SORT = "ops/test_sort.py::test_any_count_of_experts -k 333"
FAR = "simulator/test_far_offsets.py"

# name: (the edit, the engine, the test that must catch it, how it must fail)
MUTATIONS = {
    **{
        f"clamp narrowed to short, {engine}": (
            Edit(
                "matmul/scheduler.h",
                "min(remaining, height)",
                "min(short(remaining), short(height))",
            ),
            *(engine, SEAM, "unwritten output"),
        )
        for engine in ("nax", "simdgroup")
    },
    "K tail of x unbounded, nax": (
        Edit("loops/nax.h", "k + own_k < depth", "true"),
        *("nax", K_TAIL, "out of bounds"),
    ),
    "K tail of x unbounded, simdgroup": (
        Edit("loops/simdgroup.h", "has_x = !Checked ||", "has_x = true ||"),
        *("simdgroup", K_TAIL, "out of bounds"),
    ),
    "K tail of the weights unbounded, simdgroup": (
        Edit("loops/simdgroup.h", "weights.load(!Checked ||", "weights.load(true ||"),
        *("simdgroup", K_TAIL, "out of bounds"),
    ),
    "K tail of the weights unbounded, nax": (
        Edit("matmul/staging.h", "weights.load(!Checked ||", "weights.load(true ||"),
        *("nax", K_TAIL, "out of bounds"),
    ),
    "K tail of x unbounded, untransposed": (
        Edit(
            "loops/simdgroup_untransposed.h", "!Checked || first_k + x_k", "true || first_k + x_k"
        ),
        *("simdgroup", UNTRANSPOSED, "out of bounds"),
    ),
    "K tail of the weights unbounded, untransposed": (
        Edit("loops/simdgroup_untransposed.h", "!Checked || k <", "true || k <"),
        *("simdgroup", UNTRANSPOSED, "out of bounds"),
    ),
    "weight rows past the matrix read": (
        Edit("matmul/loader.h", "min(r * row_step, matrix.rows - 1 - first)", "r * row_step"),
        *("simdgroup", COLUMNS, "out of bounds"),
    ),
    "too short a loop for a tile, simdgroup": (
        Edit("loops/simdgroup.h", "tile.rows > 8 * Height", "tile.rows > 8 * Height + 1"),
        *("simdgroup", HEIGHTS, WRONG),
    ),
    "too short a loop for a tile, nax": (
        Edit("loops/nax.h", "first_row + 31", "first_row + 30"),
        *("nax", HEIGHTS, WRONG),
    ),
    "columns past the end stored": (
        Edit("matmul/tile.h", " || first_column + column >= N", ""),
        *("simdgroup", COLUMNS, "out of bounds|race"),
    ),
    "offset of the weights in 32 bits": (
        Edit(
            "matmul/matrix.h",
            "row_in_all * size_t(row_bytes<F>())",
            "int(row_in_all) * row_bytes<F>()",
        ),
        *("nax", FAR, "out of bounds"),
    ),
    "offset of x in 32 bits": (
        Edit(
            "matmul/matrix.h",
            "size_t(row) * size_t(row_length(K))",
            "row * row_length(K)",
        ),
        *("simdgroup", FAR, "out of bounds"),
    ),
    **{
        f"barrier {nth} of {file} removed": (
            Edit(file, BARRIER, "{}", nth),
            *(engine, test, "race|unwritten memory"),
        )
        for file, engine, test, barriers in [
            ("loops/nax.h", "nax", K_TAIL, 2),
            ("loops/simdgroup.h", "simdgroup", K_TAIL, 2),
            ("loops/staged.h", "simdgroup", f"{UNTRANSPOSED} --every-tile", 2),
            ("outer_sums.metal", "nax", ADAPTERS, 3),
            ("gemm.metal", "nax", COLUMNS, 1),
            ("gemv.metal", "nax", COLUMNS, 1),
            ("sort.metal", "nax", SORT, 1),
        ]
        for nth in range(barriers)
    },
    "SIMD barrier of the sort removed": (
        Edit("sort.metal", "simdgroup_barrier(mem_flags::mem_threadgroup);", ""),
        *("nax", SORT, "race"),
    ),
    "dropped slot multiplied": (
        Edit("gemv.metal", "if (expert < 0) continue;", ""),
        *("nax", BAD_IDS, "out of bounds"),
    ),
    "dropped slot summed": (
        Edit(
            "unpermute.metal",
            "own_rows[b] < 0 ? 0.0f",
            "j + b >= p.slots_per_token ? 0.0f",
        ),
        *("nax", NAN_WEIGHT, WRONG),
    ),
    "dropped slot's row left unwritten": (
        Edit("matmul/job.h", "schedule.slots.expert(own) < 0", "false"),
        *("simdgroup", BAD_IDS, "unwritten output"),
    ),
    "only the sign of an id checked": (
        Edit("portable/slots.h", "id < uint32_t(bound)", "int(id) >= 0"),
        *("nax", BAD_IDS, "out of bounds"),
    ),
    "64-bit id narrowed before its check": (
        Edit("portable/slots.h", "if (words == 2 && ids[at + 1] != 0) return -1;", ""),
        *("nax", BAD_IDS, WRONG),
    ),
}


@functools.cache
def run_tests(selection, engine, shaders=None):
    test, *filters = selection.split()
    command = [sys.executable, "-m", "pytest", f"{TESTS}/{test}", *filters, "-m", ""]
    command += [f"--engines=sim:{engine}", "-x", "--tb=line", "-p", "no:cacheprovider"]
    overlay = {"MLX_MOE_SHADERS": str(shaders)} if shaders else {}
    return subprocess.run(command, env=os.environ | overlay, capture_output=True, text=True)


def test_every_mutation_still_applies(tmp_path):
    for edit, *_ in MUTATIONS.values():
        edit.plant(tmp_path)
        assert (tmp_path / edit.path).exists()


@pytest.mark.long
@pytest.mark.parametrize("name", MUTATIONS)
def test_suite_catches(name, tmp_path):
    edit, engine, selection, failure = MUTATIONS[name]
    unchanged = run_tests(selection, engine)
    assert unchanged.returncode == pytest.ExitCode.OK, unchanged.stdout
    if " passed" not in unchanged.stdout:
        pytest.skip(f"{selection} does not run on this machine:\n{unchanged.stdout}")

    edit.plant(tmp_path)
    mutated = run_tests(selection, engine, tmp_path)
    assert mutated.returncode == pytest.ExitCode.TESTS_FAILED, mutated.stdout
    assert re.search(f"(?m)^E .*(?:{failure})", mutated.stdout), mutated.stdout
