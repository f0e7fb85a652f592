import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import assert_close, check_layer, eps, rms
from support.problems import AFFINE4, AFFINE8, DTYPES, MXFP4, NVFP4, Format, evaluated

import mlx_moe
from mlx_moe import Activation, reference
from mlx_moe._activation import KINDS
from mlx_moe._stock import activations as stock_activations

# Each kind as it comes, and then with bounds that its inputs pass.
ACTIVATIONS = [
    *(Activation(kind) for kind in KINDS[2:]),
    Activation("swiglu", limit=0.8),
    Activation("swiglu_oai", alpha=1.5, limit=0.9),
    Activation("swiglu_capped", limit=0.5),
    Activation("situ", beta=0.7, linear_beta=1.3),
]


def small(rng, tokens=3, **options):
    return problems.routed(rng, tokens, 3, 5, 128), problems.layer(rng, 5, 128, 64, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tile_and_type(engine, tile, rng, dtype):
    layer = problems.layer(rng, 5, 320, 192, (AFFINE4, AFFINE4, AFFINE8), dtype, bias=True)
    with tile(dtype):
        check_layer(engine, *problems.routed(rng, 97, 3, 5, 320, dtype), **layer)


@pytest.mark.parametrize("tokens", [1, 2, 5, 16, 65, 300])
def test_the_chooser_at_each_size(engine, rng, tokens):
    layer = problems.layer(rng, 18, 128, 64)
    check_layer(engine, *problems.routed(rng, tokens, 4, 18, 128), **layer)


@pytest.mark.long_if_simulated
def test_each_projection_has_its_own_format(engine, tile, rng):
    layer = problems.layer(rng, 4, 160, 96, (Format("affine", 3, 32), NVFP4, MXFP4))
    with tile():
        check_layer(engine, *problems.routed(rng, 40, 2, 4, 160), **layer)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_activations(engine, rng, activation):
    (x, ids, weights), layer = small(rng, 1, bias=True)
    check_layer(engine, x, ids % 5, weights, **layer, activation=activation)


def test_every_native_kind_has_a_stock_and_a_reference_formula():
    assert set(KINDS[1:]) == set(stock_activations.FORMULAS) == set(reference.activations.FORMULAS)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.long_if_simulated
def test_a_formula_alone_to_the_last_digits(engine, kind):
    """A whole layer's tolerance would not tell the two GELUs apart."""
    identity = mlx_moe.ExpertWeights(evaluated(np.eye(64, dtype=np.float32)[None]))
    up = mlx_moe.ExpertWeights(mx.zeros((1, 64, 64)), bias=mx.full((1, 64), 1.5))
    x, layer = (
        evaluated(np.arange(-32, 32, dtype=np.float32)[None] / 4),
        {"gate": identity, "up": up},
    )
    y = mlx_moe.expert_mlp(x, mx.array([[0]]), None, **layer, down=identity, activation=kind)
    expected = reference.activate(np.array(x, np.float64), 1.5, kind)
    np.testing.assert_allclose(
        np.array(y)[0], expected, rtol=16 * eps(mx.float32, engine), atol=4e-6
    )


def test_gelu_is_the_tanh_form_and_gelu_erf_the_exact_one():
    values = [
        reference.activate(np.array(-1.0), 1.0, kind) for kind in ("gelu", "gelu_erf", "relu")
    ]
    np.testing.assert_allclose(values, [-0.15880801, -0.15865525, 0], rtol=1e-7)


@pytest.mark.long_if_simulated
def test_no_gate_and_a_ragged_output(engine, tile, rng):
    (x, ids, weights), layer = small(rng, 30, formats=(None, AFFINE4, AFFINE4), bias=True)
    layer["down"] = problems.weights(rng, (5, 67, 64), bias=True)
    with tile():
        check_layer(engine, x, ids, weights, **layer, activation="relu2")


def test_unsummed_rows_are_zero_where_dropped(engine, tile, rng):
    (x, ids, _), layer = small(rng, 70, bias=True)
    with tile():
        rows = check_layer(engine, x, ids, None, **layer)
    dropped = (np.array(ids) < 0) | (np.array(ids) >= 5)
    assert dropped.any() and not rows[dropped].any() and rows[~dropped].any(-1).all()


def test_a_dropped_slots_weight_is_ignored_even_if_nan(engine, tile, rng):
    (x, ids, weights), layer = small(rng, 20, bias=True)
    ids = evaluated(mx.concatenate([mx.full((1, 3), -1), ids[1:]]))
    weights = evaluated(mx.where((ids < 0) | (ids >= 5), mx.nan, weights))
    with tile():
        y = check_layer(engine, x, ids, weights, **layer)
    assert np.isfinite(y).all() and not y[0].any()


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("dtype", [mx.int32, mx.int64, mx.int8])
def test_expert_map(engine, rng, tokens, dtype):
    (x, _, weights), layer = small(rng, tokens)
    far = 2**32 + 1 if dtype == mx.int64 else 99
    expert_map = mx.array([4, -1, 0, far, 2, 1, -1, 3], dtype)
    ids = evaluated(rng.integers(-1, 10, (tokens, 3)))
    check_layer(engine, x, ids, weights, **layer, expert_map=expert_map)


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("tokens", [1, 40])
def test_types_need_not_match(engine, rng, tokens):
    (x, ids, weights), layer = small(rng, tokens, dtype=mx.float16, bias=True)
    check_layer(engine, x, ids, evaluated(weights, mx.float32), **layer, dtype=mx.float32)


def test_bfloat16_is_never_narrowed_to_float16(engine, tile, rng):
    (x, ids, weights), layer = small(rng, 9)
    with tile():
        y = check_layer(engine, evaluated(x * 2.0**20), ids, weights, **layer)
    assert np.isfinite(y).all() and np.abs(y).max() > 65504


def test_formats_follow_from_the_shapes(engine, rng):
    (x, ids, weights), layer = small(rng, formats=(AFFINE4, AFFINE4, AFFINE8))
    expected = check_layer(engine, x, ids, weights, **layer)
    for projection in layer.values():
        projection.bits = projection.group_size = None
    np.testing.assert_array_equal(check_layer(engine, x, ids, weights, **layer), expected)


@pytest.mark.parametrize("batch", [(), (2, 3), (0,), (2, 0)])
def test_batch_axes_and_empty_input(engine, rng, batch):
    layer = problems.layer(rng, 5, 128, 64)
    x, ids = problems.normal(rng, *batch, 128), problems.skewed_ids(rng, (*batch, 2), 5)
    check_layer(engine, x, ids, problems.normal(rng, *batch, 2), **layer)
    check_layer(engine, x, ids, None, **layer)


def test_any_strides(engine, rng):
    (x, ids, weights), layer = small(rng, 12)
    expected = check_layer(engine, x, ids, weights, **layer)
    for projection in layer.values():
        projection.weight = problems.misaligned(projection.weight)
        projection.scales = problems.transposed_in_memory(projection.scales)
    views = problems.misaligned(x), *map(problems.transposed_in_memory, (ids, weights))
    np.testing.assert_array_equal(check_layer(engine, *views, **layer), expected)


@pytest.mark.long_if_simulated
def test_one_pass_agrees_with_chunks(engine, rng):
    layer = problems.layer(rng, 16, 64, 64, (Format("affine", 2, 64),) * 3)
    inputs = problems.routed(rng, 4001, 10, 16, 64)
    whole = check_layer(engine, *inputs, **layer)
    chunks = [mlx_moe.expert_mlp(*(a[at : at + 2048] for a in inputs), **layer) for at in (0, 2048)]
    assert_close(mlx_moe.reference.to_numpy(mx.concatenate(chunks)), whole, mx.bfloat16, engine)


@pytest.mark.parametrize("tokens", [1, 90])
def test_int8_activations_cost_about_a_hundredth(rng, tokens):
    if mlx_moe._ext.instruction_sets()[0] == "baseline":
        pytest.skip("this processor has no int8 kernels")
    (x, ids, weights), layer = small(rng, tokens)
    expected = mlx_moe.reference.expert_mlp(x, ids % 5, weights, **layer)
    errors = {}
    for name in ("cpu", "cpu:int8"):
        with mlx_moe.engine(name):
            y = mlx_moe.expert_mlp(x, ids % 5, weights, **layer, dtype=mx.float32)
        errors[name] = rms(np.array(y) - expected) / rms(expected)
    assert errors["cpu"] < 0.006 and errors["cpu"] < errors["cpu:int8"] < 0.03


def test_every_height_of_a_short_tile(engine, tile, rng):
    """Engines pick a shorter loop for an expert's last rows, so each step in height gets one."""
    counts = [1, 2, 3, 8, 9, 16, 17, 33, 49, 65, 81, 97, 129, 161, 192, 193]
    ids = evaluated(rng.permutation(np.repeat(np.arange(len(counts)), counts))[:, None])
    layer = problems.layer(rng, len(counts), 1088, 64)
    with tile():
        check_layer(engine, problems.normal(rng, ids.size, 1088), ids, None, **layer)
