import mlx.core as mx
import numpy as np
import pytest
from support.poison import poisoned
from support.problems import DTYPES, evaluated, normal, transposed_in_memory

import mlx_moe
from mlx_moe import reference


def check(engine, logits, top_k, **options):
    ids, weights = poisoned(lambda: mlx_moe.route(logits, top_k, **options), engine)
    expected_ids, expected_weights = reference.route(logits, top_k, **options)
    np.testing.assert_array_equal(ids, expected_ids, strict=True)
    # A score that is rounded to bfloat16 can fall on either side of a boundary.
    tolerance = 2.0**-6 if options.get("rank") == "rounded" else 1e-5
    np.testing.assert_allclose(weights, expected_weights, rtol=tolerance, atol=1e-30)
    return ids, weights


def coarse(rng, *shape, dtype=mx.bfloat16):
    """Multiples of 1/8: many exact ties, and no near ones for rounding to decide."""
    return evaluated(np.round(rng.standard_normal(shape) * 8) / 8, dtype)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("ties", ["lower", "higher"])
def test_scores_types_and_ties(engine, rng, score, dtype, ties):
    check(engine, coarse(rng, 9, 72, dtype=dtype), 6, score=score, ties=ties, normalize=False)


@pytest.mark.parametrize(
    ("experts", "top_k"), [(1, 1), (8, 8), (60, 4), (160, 33), (288, 70), (1025, 8), (65536, 2)]
)
def test_any_count_of_experts(engine, rng, experts, top_k):
    check(engine, coarse(rng, 5, experts), top_k, scale=2.5)


@pytest.mark.parametrize("losing_groups", ["exclude", "zero"])
@pytest.mark.parametrize("group_rating", ["top2", "max"])
@pytest.mark.parametrize("group_ties", ["lower", "higher"])
@pytest.mark.parametrize(("experts", "groups"), [(72, 6), (40, 40), (1200, 100)])
def test_groups(engine, rng, losing_groups, group_rating, group_ties, experts, groups):
    options = {
        "losing_groups": losing_groups,
        "group_rating": group_rating,
        "group_ties": group_ties,
    }
    bias = evaluated(coarse(rng, experts, dtype=mx.float32) - 2)
    options |= {
        "groups": groups,
        "top_groups": 5,
        "bias": bias,
        "rank": "logit",
        "score": "sigmoid",
    }
    check(engine, coarse(rng, 6, experts), 5, **options)


def test_the_bias_chooses_but_does_not_weigh(engine):
    logits, bias = mx.array([[0.0, 1.0, 2.0]]), mx.array([1.0, 0.0, 0.0])
    ids, weights = check(engine, logits, 2, score="sigmoid", bias=bias, normalize=False)
    assert ids.tolist() == [[0, 2]]
    np.testing.assert_allclose(weights, [[0.5, 0.8807971]], rtol=1e-6)


def test_rounded_scores_choose_as_qwen_does(engine, rng):
    logits = evaluated(normal(rng, 200, 128) * 0.3)
    ids, _ = check(engine, logits, 8, rank="rounded", ties="higher")
    stock = np.array(mx.argpartition(mx.softmax(logits, -1, precise=True), -8)[:, -8:])
    np.testing.assert_array_equal(np.sort(ids), np.sort(stock))
    assert (np.sort(reference.route(logits, 8)[0]) != np.sort(stock)).any()


def test_expert_scale_batch_axes_and_strides(engine, rng):
    logits = transposed_in_memory(coarse(rng, 2, 3, 18))
    check(engine, logits, 4, expert_scale=normal(rng, 36, dtype=mx.float16)[::2])
    check(engine, logits[0, 0], 4)
    check(engine, logits[:0], 4)


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("groups", [{}, {"groups": 4, "top_groups": 2}], ids=str)
def test_ids_are_valid_whatever_the_logits(engine, rng, score, groups):
    logits = rng.choice([np.nan, np.inf, -np.inf, 0.0, 1.0], (20, 40))
    logits[:3] = np.array([np.nan, np.inf, -np.inf])[:, None]
    logits = evaluated(logits, mx.float32)
    ids, weights = poisoned(lambda: mlx_moe.route(logits, 8, score=score, **groups), engine)
    assert ids.min() >= 0 and ids.max() < 40
    assert all(len(set(row)) == 8 for row in ids.tolist())
    assert not weights[2].any(), "a zero sum gives zero weights"


def test_masked_experts_lose(engine):
    logits = mx.array([[-mx.inf, 0.0, -mx.inf, 1.0], [0.0, mx.inf, 0.0, 0.0]])
    ids, weights = check(engine, logits, 2)
    assert ids.tolist() == [[3, 1], [1, 0]] and weights[1].tolist() == [1, 0]


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("normalize", [True, False])
def test_gradient_against_differences(engine, rng, score, normalize):
    logits = np.stack([rng.permutation(12) / 4 - 1 for _ in range(3)])
    factors, cotangent = rng.uniform(0.5, 2, 12), rng.standard_normal((3, 4))
    options = {"score": score, "normalize": normalize, "scale": 1.5}

    def loss(route, logits, factors, cotangent):
        return (route(logits, 4, expert_scale=factors, **options)[1] * cotangent).sum()

    arrays = [mx.array(a, mx.float32) for a in (logits, factors, cotangent)]
    gradients = mx.grad(lambda *a: loss(mlx_moe.route, *a), (0, 1))(*arrays)
    for which, gradient in enumerate(gradients):
        inputs = [logits, factors]
        step = 1e-2 * rng.standard_normal(inputs[which].shape)
        ends = []
        for sign in (1, -1):
            moved = [a + sign * step if i == which else a for i, a in enumerate(inputs)]
            ends.append(loss(reference.route, *moved, cotangent))
        terms = np.array(gradient) * step
        assert abs(terms.sum() - (ends[0] - ends[1]) / 2) < 1e-3 * np.abs(terms).sum()
