"""Seeded searches over shapes, formats, strides and patterns of ids."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from support import problems
from support.accuracy import check_layer, check_matmul
from support.problems import AFFINE4, DTYPES, FORMATS, NVFP4, evaluated

PATTERNS = {
    "uniform": lambda rng, slots, experts: rng.integers(0, experts, slots),
    "one expert": lambda rng, slots, experts: np.full(slots, rng.integers(experts)),
    "most empty": lambda rng, slots, experts: rng.choice([0, experts - 1], slots),
    "one row each": lambda rng, slots, experts: rng.permutation(slots),
    "all dropped": lambda rng, slots, experts: rng.choice([-1, experts], slots),
    "skewed": lambda rng, slots, experts: rng.geometric(0.4, slots) - 2,
}
LAYOUTS = [lambda array: array, problems.misaligned, problems.transposed_in_memory]
SEARCH = settings(
    max_examples=25,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
WIDTHS = [
    pytest.param(False, id="few kernels"),
    pytest.param(True, id="all", marks=pytest.mark.long),
]


def common(draw, wide, engine):
    """Every new format and type compiles a shader, so the quick search keeps to a few."""
    wide = wide or engine.kind == "cpu"
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    formats = st.sampled_from(FORMATS if wide else [AFFINE4])
    dtype = draw(st.sampled_from(DTYPES if wide else DTYPES[:1]))
    experts, tokens, top_k = (draw(st.integers(1, most)) for most in (20, 150, 4))
    ids = PATTERNS[draw(st.sampled_from(list(PATTERNS)))](rng, tokens * top_k, experts)
    ids = draw(st.sampled_from(LAYOUTS))(evaluated(ids.reshape(tokens, top_k)))
    return rng, formats, dtype, experts, ids


@pytest.mark.parametrize("wide", WIDTHS)
@SEARCH
@seed(0)
@given(data=st.data())
def test_gather_qmm(engine, wide, data):
    draw = data.draw
    rng, formats, dtype, experts, ids = common(draw, wide, engine)
    format, transpose = draw(formats), draw(st.booleans())
    n, k = draw(st.integers(1, 150)), format.group * draw(st.integers(1, 5))
    made = problems.weights(rng, (experts, n, k), format, dtype)
    made.weight = draw(st.sampled_from(LAYOUTS))(made.weight)
    shape = (len(ids), 1, draw(st.integers(1, 3)), k if transpose else n)
    x = draw(st.sampled_from(LAYOUTS))(problems.normal(rng, *shape, dtype=dtype))
    left = evaluated(rng.integers(0, len(ids), ids.shape)) if draw(st.booleans()) else None
    check_matmul(engine, x, made, left, ids, transpose, sorted_indices=draw(st.booleans()))


@pytest.mark.parametrize("wide", WIDTHS)
@SEARCH
@seed(0)
@given(data=st.data())
def test_expert_mlp(engine, wide, data):
    draw = data.draw
    rng, formats, dtype, experts, ids = common(draw, wide, engine)
    gate, up, down = draw(formats), draw(formats), draw(formats)
    width = max(gate.group, up.group) * draw(st.integers(2, 5))
    hidden = down.group * draw(st.integers(4 if down == NVFP4 else 2, 5))
    layer = problems.layer(
        rng, experts, width, hidden, (gate, up, down), dtype, bias=draw(st.booleans())
    )
    x = draw(st.sampled_from(LAYOUTS))(problems.normal(rng, len(ids), width, dtype=dtype))
    weights = evaluated(rng.uniform(0.1, 1, ids.shape), dtype) if draw(st.booleans()) else None
    check_layer(engine, x, ids, weights, **layer)
