import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import assert_within
from support.poison import poisoned
from support.problems import DTYPES, evaluated, normal, skewed_ids

import mlx_moe
from mlx_moe import reference
from mlx_moe.reference import to_numpy


def table(rng, shape=(45, 3), **options):
    routing = mlx_moe.sort_experts(skewed_ids(rng, shape, 6), 6, **{"block_size": 4} | options)
    mx.eval(routing)
    return routing


def check_permute(engine, x, routing, **options):
    got = poisoned(lambda: mlx_moe.permute(x, routing, **options), engine)
    expected = reference.permute(x, routing, **options)
    assert (got.shape, got.tobytes()) == (expected.shape, expected.tobytes())
    return got


def assert_rounded(got, expected, magnitudes, dtype):
    """Summed in float32, and rounded once."""
    bound = mx.finfo(dtype).eps / 2 * np.abs(expected) + 2.0**-21 * magnitudes
    assert_within(to_numpy(got), expected, bound + 2.0**-25 * (dtype == mx.float16))


def check_unpermute(engine, rows, routing, weights):
    got = poisoned(lambda: mlx_moe.unpermute(rows, routing, weights), engine)
    sizes = reference.unpermute(rows.abs(), routing, None if weights is None else weights.abs())
    assert_rounded(got, reference.unpermute(rows, routing, weights), sizes, rows.dtype)
    return got


@pytest.mark.parametrize(
    ("dtype", "row"),
    [
        (mx.bfloat16, (264,)),
        (mx.float16, (3,)),
        (mx.uint8, (131,)),
        (mx.float32, ()),
        (mx.int64, (3, 5)),
        (mx.bool_, (2,)),
        (mx.float32, (0,)),
    ],
    ids=str,
)
def test_permute_moves_any_type(engine, rng, dtype, row):
    check_permute(engine, evaluated(rng.integers(0, 200, (45, *row)), dtype), table(rng))


def test_a_large_x_is_copied_in_passes(engine, rng):
    routing = mlx_moe.sort_experts(skewed_ids(rng, (1100, 2), 6), 6)
    check_permute(engine, normal(rng, 1100, 4104), routing)


def test_weights_travel_with_their_rows(engine, rng):
    check_permute(engine, normal(rng, 45, 3, dtype=mx.float32), table(rng), per_slot=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 67, 2056])
@pytest.mark.parametrize("weighted", [True, False])
def test_unpermute_ignores_nan_in_padding_and_dropped_weights(engine, rng, dtype, width, weighted):
    routing = table(rng, (21, 6), capacity=30, max_rows=70)
    rows = normal(rng, routing.row_to_slot.size, width, dtype=dtype)
    rows = evaluated(mx.where(routing.row_to_slot[:, None] < 0, mx.nan, rows))
    weights = evaluated(mx.where(routing.slot_to_row < 0, mx.nan, normal(rng, 21, 6)))
    assert np.isfinite(check_unpermute(engine, rows, routing, weights if weighted else None)).all()


def test_a_token_with_no_slot_left_is_zero(engine, rng):
    routing = mlx_moe.sort_experts(mx.array([[0, 1], [-1, 7], [0, 1], [1, 0]]), 2, capacity=2)
    y = check_unpermute(engine, normal(rng, 8, 16), routing, None)
    assert y.any(-1).tolist() == [True, False, True, False]


@pytest.mark.parametrize("slots", [(0, 2), (4, 0), (9,), (2, 5, 3)])
def test_empty_input_other_axes_and_strides(engine, rng, slots):
    routing = table(rng, slots)
    x = problems.transposed_in_memory(normal(rng, *(slots[:-1] or slots), 128))
    rows = problems.misaligned(evaluated(check_permute(engine, x, routing), mx.bfloat16))
    check_unpermute(engine, rows, routing, normal(rng, *slots))


def test_a_table_of_garbage_reads_nothing_outside(engine, rng):
    routing = table(rng)
    wild = [evaluated(rng.choice([-7, 1, 2**31 - 1, 2**32 + 1, 999], a.shape)) for a in routing]
    routing = mlx_moe.Routing(*wild)
    rows = evaluated(check_permute(engine, normal(rng, 45, 8), routing), mx.bfloat16)
    check_unpermute(engine, rows, routing, None)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float32], ids=str)
@pytest.mark.parametrize("width", [5, 520])
def test_gradients(engine, rng, dtype, width):
    routing = table(rng, max_rows=100)
    x, weights = normal(rng, 45, width, dtype=dtype), normal(rng, 45, 3, dtype=mx.float32)
    rows = normal(rng, routing.row_to_slot.size, width, dtype=dtype)

    def gradients(op, primals, cotangent):
        return poisoned(lambda: mx.vjp(op, primals, [cotangent])[1], engine)

    (for_x,) = gradients(lambda x: mlx_moe.permute(x, routing), [x], rows)
    summed = reference.unpermute(rows, routing)
    assert_rounded(for_x, summed, reference.unpermute(rows.abs(), routing), dtype)
    (for_rows,) = gradients(lambda rows: mlx_moe.unpermute(rows, routing), [rows], x)
    spread = reference.permute(x, routing)
    np.testing.assert_array_equal(for_rows, spread)

    with_nan = evaluated(mx.where(routing.row_to_slot[:, None] < 0, mx.nan, rows))
    for_rows, for_weights = gradients(
        lambda r, w: mlx_moe.unpermute(r, routing, w), [with_nan, weights], x
    )
    expected = (
        spread.astype(np.float64) * reference.permute(weights, routing, per_slot=True)[:, None]
    )
    assert_rounded(for_rows, expected, np.abs(expected), dtype)
    terms = np.append(spread.astype(np.float64) * to_numpy(rows), np.zeros((1, width)), 0)
    terms = terms[np.array(routing.slot_to_row)]
    assert_rounded(for_weights, terms.sum(-1), np.abs(terms).sum(-1), mx.float32)

    by_row = normal(rng, routing.row_to_slot.size, dtype=mx.float32)
    (back,) = gradients(lambda w: mlx_moe.permute(w, routing, per_slot=True), [weights], by_row)
    np.testing.assert_array_equal(
        back, np.append(by_row, np.float32(0))[np.array(routing.slot_to_row)]
    )


def test_a_mask_orders_rows_by_expert_then_token(engine, rng):
    mask = mx.array([[1, 0, 1], [0, 0, 0], [1, 1, 0], [0, 0, 1]])
    routing = mlx_moe.sort_mask(mask, max_rows=5)
    assert routing.row_to_token.tolist() == [0, 2, 2, 0, 3]
    probabilities = normal(rng, 4, 3, dtype=mx.float32)
    y = check_unpermute(engine, mx.ones((5, 1)), routing, probabilities)
    np.testing.assert_allclose(y[:, 0], (probabilities * mask).sum(-1), rtol=1e-6)

    mask = evaluated(rng.random((100, 72)) < 0.1)
    got = poisoned(lambda: mlx_moe.sort_mask(mask, block_size=8, capacity=11), engine)
    for array, expected in zip(
        got, reference.sort_mask(mask, block_size=8, capacity=11), strict=True
    ):
        np.testing.assert_array_equal(array, expected, strict=True)


def test_chunks_change_places_and_come_back(engine):
    x, sizes, order = mx.arange(1.0, 8)[:, None], mx.array([2, 0, 4, 1]), mx.array([3, 0, 1, 2])
    routing = mlx_moe.sort_chunks(sizes, order, 7)
    rows = mlx_moe.permute(x, routing)
    assert rows[:, 0].tolist() == [7, 1, 2, 3, 4, 5, 6]
    assert mx.array_equal(mlx_moe.unpermute(rows, routing), x)

    arguments = (mx.array([3, -2, 4, 2]), mx.array([2, 9, 0, -1, 2]), 11)
    for array, expected in zip(
        mlx_moe.sort_chunks(*arguments), reference.sort_chunks(*arguments), strict=True
    ):
        np.testing.assert_array_equal(array, expected)


@pytest.mark.long
def test_rows_times_columns_past_32_bits(engine):
    if engine.is_simulated or engine.kind == "stock":
        pytest.skip("billions of elements take too long here, or overflow in MLX's own operations")
    if engine.kind == "cpu" and engine.name != f"cpu:{mlx_moe._ext.instruction_sets()[0]}":
        pytest.skip("the CPU's copies are the same for every instruction set")
    engine.needs_memory(11)
    rows, width = 2**18 + 1, 8192
    # On the CPU, five slots a token keep x small.
    per_token = 1 if engine.on_gpu else 5
    tokens = rows // per_token
    routing = mlx_moe.sort_experts((mx.arange(rows)[::-1] % 3).reshape(tokens, per_token), 3)
    # Small enough that float32 sums a row of their squares exactly.
    marks = (1 + mx.arange(tokens) % 43).astype(mx.bfloat16)
    x = evaluated(mx.contiguous(mx.broadcast_to(marks[:, None], (tokens, width))))

    def check_ends(array, expected):
        mx.eval(array)
        for row in (0, len(expected) - 2, len(expected) - 1):
            assert np.unique(to_numpy(array[row])).tolist() == [expected[row].item()]

    permuted = mlx_moe.permute(x, routing)
    check_ends(permuted, marks[routing.row_to_token])
    check_ends(mlx_moe.unpermute(permuted, routing), marks * per_token)
    check_ends(
        mx.vjp(lambda x: mlx_moe.permute(x, routing), [x], [permuted])[1][0], marks * per_token
    )
    weights = mx.full((tokens, per_token), 0.5)
    gradients = mx.vjp(lambda r, w: mlx_moe.unpermute(r, routing, w), [permuted, weights], [x])[1]
    check_ends(gradients[0], marks[routing.row_to_token] / 2)
    assert mx.array_equal(gradients[1][:, -1], width * marks.astype(mx.float32) ** 2)
