import mlx.core as mx
import numpy as np
import pytest
from support.poison import poisoned
from support.problems import evaluated, skewed_ids, transposed_in_memory

import mlx_moe
from mlx_moe import reference

EXAMPLE = [[2, 0], [2, -1], [0, 2]]


def check(engine, op, *arguments, **options):
    got = poisoned(lambda: getattr(mlx_moe, op)(*arguments, **options), engine, [512 * 1025])
    for array, expected in zip(got, getattr(reference, op)(*arguments, **options), strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
    return [array.tolist() for array in got]


def test_the_manuals_example(engine):
    assert check(engine, "sort_experts", mx.array(EXAMPLE), 3, block_size=2) == [
        [0, 2, 0, 1, 2, -1, -1, -1],
        [1, 4, 0, 2, 5, -1, -1, -1],
        [[2, 0], [3, -1], [1, 4]],
        [0, 2, 2, 6],
        [2, 0, 3],
    ]
    aligned = check(engine, "align_block_size", mx.array(EXAMPLE), 2, 3)
    assert aligned == [[1, 4, 0, 2, 5, 6, 6, 6], [0, 2, 2, -1], [6]]


@pytest.mark.parametrize("experts", [1, 8, 18, 60, 72, 160, 256, 257, 288, 1025])
@pytest.mark.parametrize("tokens", [1, 333, 1500])
def test_any_count_of_experts(engine, rng, experts, tokens):
    ids = skewed_ids(rng, (tokens, 6), experts)
    check(engine, "sort_experts", ids, experts)
    check(engine, "align_block_size", ids, 24, experts)


@pytest.mark.long
def test_every_count_of_experts(engine, rng):
    for experts in range(1, 1026):
        check(engine, "sort_experts", skewed_ids(rng, (40, 5), experts), experts, block_size=3)


def test_65536_experts(engine, rng):
    check(engine, "sort_experts", skewed_ids(rng, (700, 8), 65536), 65536, block_size=2)


@pytest.mark.parametrize("bad", [(), (-1,), (8, 2**31 - 1, 2**32), (-1, 8, 2**32 + 1)], ids=str)
@pytest.mark.parametrize(
    ("capacity", "max_rows"),
    [(None, None), (None, 2039), (300, None), (300, 2039), (0, None), (None, 0)],
)
@pytest.mark.parametrize("tokens", [1024, 1300])
def test_drops_of_every_kind_together(engine, rng, bad, capacity, max_rows, tokens):
    ids = rng.choice([*range(8), *bad], (tokens, 4))
    ids[7] = bad[0] if bad else 0
    options = {"capacity": capacity, "max_rows": max_rows, "block_size": 4}
    check(engine, "sort_experts", mx.array(ids, mx.int64), 8, **options)


@pytest.mark.parametrize("name", ["int8", "uint8", "uint16", "uint32", "uint64"])
def test_any_integer_type_and_strides(engine, rng, name):
    ids = transposed_in_memory(evaluated(rng.integers(-1, 9, (50, 3)).astype(name)))
    expert_map = evaluated(np.array([3, -1, 0, 0, 7, 1, 2]).astype(name))
    check(engine, "sort_experts", ids, 4, expert_map=expert_map)
    check(engine, "align_block_size", ids, 16, 4, expert_map=expert_map)


@pytest.mark.parametrize("shape", [(0, 4), (3, 0), (7,), (2, 5, 3)])
def test_empty_input_and_other_axes(engine, rng, shape):
    check(engine, "sort_experts", skewed_ids(rng, shape, 5), 5, block_size=4)


@pytest.mark.parametrize(
    "options", [{}, {"block_size": 4, "capacity": 5}, {"max_rows": 0}], ids=str
)
def test_row_to_expert(engine, rng, options):
    ids = skewed_ids(rng, (30, 2), 50)
    got, expected = (module.sort_experts(ids, 50, **options) for module in (mlx_moe, reference))
    np.testing.assert_array_equal(got.row_to_expert, expected.row_to_expert, strict=True)
    slots = expected.row_to_slot
    assert got.row_to_expert.tolist() == np.where(slots < 0, -1, np.ravel(ids)[slots]).tolist()
    assert len(got) == 5 and mx.array_equal(mlx_moe.Routing(*got).row_to_expert, got.row_to_expert)
