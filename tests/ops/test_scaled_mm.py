import itertools
import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from support.accuracy import C, assert_close, assert_within, check_layer, eps, rms
from support.poison import poisoned
from support.problems import amid, evaluated, fp8, fp8_layer, layer, normal, routed, skewed_ids

import mlx_moe
from mlx_moe import ExpertWeights, preshuffle_scales, reference
from mlx_moe.reference import to_numpy

ROOT = Path(__file__).parents[2]


def operands(rng, rows, columns, k, a_block, b_block, experts=None):
    a = fp8(rng, (rows, k), a_block) if a_block else (normal(rng, rows, k), None)
    batch = () if experts is None else (experts,)
    b = fp8(rng, (*batch, columns, k), b_block, max(k, 1) ** -0.5)
    indices = None if experts is None else skewed_ids(rng, rows, experts)
    return (*a, *b), {"a_block": a_block, "b_block": b_block, "indices": indices}


def check(engine, arrays, options, dtype=mx.bfloat16):
    """Against the reference, and then preshuffled against plain."""
    assert mlx_moe.scaled_mm(*arrays, **options, dtype=dtype).dtype == dtype
    got = poisoned(lambda: mlx_moe.scaled_mm(*arrays, **options, dtype=dtype), engine)
    expected = reference.scaled_mm(*arrays, **options)
    # Weights may be rounded to the type of floating-point activations.
    unit = max(eps(dtype, engine), 0 if options["a_block"] else eps(arrays[0].dtype, engine))
    assert_within(got, expected, C * unit * reference.scaled_mm(*arrays, **options, absolute=True))
    if got.size >= 64 and not np.isnan(expected).any():
        assert rms(got - expected) <= max(unit, 2.0**-19) * rms(expected)
    shuffled = mlx_moe.scaled_mm(*arrays[:3], preshuffle_scales(arrays[3]), **options, dtype=dtype)
    np.testing.assert_array_equal(to_numpy(shuffled), got)
    return got


@pytest.mark.long_if_simulated
def test_every_granularity_on_every_tile(engine, tile, rng):
    with tile():
        for block_n in (1, 2, 4, 16, 32, 128):
            check(engine, *operands(rng, 19, 133, 272, (1, 128), (block_n, 128)))
        check(engine, *operands(rng, 150, 70, 256, (1, 128), (3, 128), experts=3))


@pytest.mark.long_if_simulated
def test_row_and_column_scales_on_every_tile(engine, tile, rng):
    with tile():
        check(engine, *operands(rng, 139, 133, 144, (1, 144), (1, 144)))
        check(engine, *operands(rng, 50, 70, 144, (1, 144), (1, 144), experts=3))


@pytest.mark.long_if_simulated
def test_many_rows_with_row_and_column_scales(engine, rng):
    """Hopper multiplies the codes themselves."""
    for rows, columns, k, experts in (
        (401, 133, 1000, None),
        (600, 256, 128, 3),
        (97, 8, 8200, None),
    ):
        check(engine, *operands(rng, rows, columns, k, (1, k), (1, k), experts))


@pytest.mark.long_if_simulated
def test_many_rows_with_block_scales(engine, rng):
    """Hopper multiplies the codes themselves, and scales the sum of each block."""
    for rows, columns, k, b_block, experts in (
        (401, 133, 1000, (128, 128), None),
        (600, 256, 256, (1, 128), 3),
        (97, 70, 4500, (3, 384), None),
        (97, 8, 4500, (1, 2048), None),
    ):
        check(engine, *operands(rng, rows, columns, k, (1, 128), b_block, experts))


@pytest.mark.parametrize(
    ("a_block", "b_block"),
    [
        ((21, 400), (67, 400)),
        ((2**40, 2**40), (2**40, 2**40)),
        ((4, 400), (5, 512)),
        ((1, 400), (128, 128)),
        ((128, 128), (1, 400)),
        ((3, 7), (7, 384)),
        ((1, 16), (1, 16)),
        ((1, 48), (2, 48)),
        ((2, 256), (64, 256)),
        (None, (128, 128)),
        (None, (1, 400)),
    ],
    ids=str,
)
@pytest.mark.long_if_simulated
def test_other_blocks(engine, rng, a_block, b_block):
    check(engine, *operands(rng, 21, 67, 400, a_block, b_block))
    check(engine, *operands(rng, 21, 67, 400, a_block, b_block, experts=2))


@pytest.mark.parametrize("dtype", [mx.float16, mx.float32], ids=str)
@pytest.mark.long_if_simulated
def test_results_are_as_accurate_as_their_type(engine, rng, dtype):
    """With codes from a cast. Where a few terms dwarf the rest, float32 sums round by more."""
    x, w = normal(rng, 70, 272, dtype=dtype), normal(rng, 67, 272)
    for block in ((1, 128), (1, 272)):
        a, b = (map(evaluated, reference.per_block_cast(array, block=block)) for array in (x, w))
        arrays = (*a, *b)
        check(engine, arrays, {"a_block": block, "b_block": block}, dtype)
        check(engine, (x, None, *arrays[2:]), {"a_block": None, "b_block": block}, dtype)


def test_error_is_within_twice_that_of_float32_operands(engine, rng):
    """That is the stock path on the CPU, where only the result is rounded."""
    arrays, options = operands(rng, 70, 67, 272, (1, 128), (1, 128))
    expected = reference.scaled_mm(*arrays, **options)
    least = rms(reference.rounded(expected, mx.bfloat16) - expected)
    assert rms(check(engine, arrays, options) - expected) <= 2 * least


def test_operands_outside_the_range_of_a_float16_result(engine, rng):
    (a, a_scales, b, b_scales), options = operands(rng, 70, 67, 272, (1, 128), (1, 128))
    check(engine, (a, evaluated(a_scales * 1e9), b, evaluated(b_scales / 1e9)), options, mx.float16)


@pytest.mark.parametrize("k", [1, 16, 40, 131])
def test_any_k(engine, rng, k):
    for rows in (1, 21):
        check(engine, *operands(rng, rows, 33, k, (1, 128), (1, 128)))


def test_nan_stays_in_its_row_or_column(engine, tile, rng):
    (a, a_scales, b, b_scales), options = operands(rng, 21, 33, 144, (1, 128), (1, 128), experts=3)
    options["indices"] = evaluated(mx.array([0, 2, -1] * 7))
    a[0, 143], a_scales[2], b[2, 5, 0], b_scales[1] = 0x7F, mx.nan, 0xFF, mx.nan
    arrays = amid(a, 0xFF), amid(a_scales, mx.nan), amid(b, 0xFF), amid(b_scales, mx.nan)
    with tile():
        assert np.isnan(check(engine, arrays, options)).sum() == 33 + 7


def test_indices_out_of_range_give_zeros(engine, rng):
    arrays, options = operands(rng, 6, 33, 144, (1, 144), (1, 144), experts=3)
    options["indices"] = evaluated(np.array([2, -1, 3, 2**31 - 1, 2**32, 0]))
    y = check(engine, arrays, options)
    assert not y[1:-1].any() and y[0].all()


@pytest.mark.parametrize("sizes", [(0, 5, 128), (5, 0, 128), (5, 5, 0)], ids=str)
def test_empty(engine, rng, sizes):
    assert not check(engine, *operands(rng, *sizes, (1, 128), (1, 128))).any()


@pytest.mark.long_if_stock
def test_under_compile(engine, rng):
    (*arrays, scales), options = operands(rng, 21, 33, 272, (1, 128), (1, 128), experts=3)
    compiled = mx.compile(lambda *given: mlx_moe.scaled_mm(*given, **options))
    got = to_numpy(compiled(*arrays, preshuffle_scales(scales)))
    assert_close(got, reference.scaled_mm(*arrays, scales, **options), mx.bfloat16, engine)


@pytest.mark.parametrize("experts", [60, 72, 288])
def test_layer_with_any_count_of_experts(engine, rng, experts):
    x, _, weights = routed(rng, 40, 4, experts, 144)
    ids = evaluated(np.append(rng.integers(-1, experts, 159), experts - 1).reshape(40, 4))
    check_layer(engine, x, ids, weights, **fp8_layer(rng, experts, 144, 160))


@pytest.mark.long_if_simulated
def test_layer_on_every_tile(engine, tile, rng):
    made, inputs = fp8_layer(rng, 3, 272, 144), routed(rng, 30, 2, 3, 272)
    shuffled = {name: replace(w, scales=preshuffle_scales(w.scales)) for name, w in made.items()}
    with tile():
        plain = check_layer(engine, *inputs, **made)
        np.testing.assert_array_equal(check_layer(engine, *inputs, **shuffled), plain)


@pytest.mark.parametrize("block", [(128, 128), (1, 999)], ids=str)
def test_layer_with_ragged_sizes_and_biases(engine, rng, block):
    made = fp8_layer(rng, 3, 136, 67, block)
    made["up"].bias, made["down"].bias = normal(rng, 3, 67), normal(rng, 3, 136)
    check_layer(engine, *routed(rng, 30, 2, 3, 136), **made)


def test_layer_with_fp8_activations(engine, rng):
    """With scales that are powers of two, few hidden values round to another code."""
    made, inputs = fp8_layer(rng, 3, 272, 144), routed(rng, 30, 2, 3, 272)
    for weights in made.values():
        weights.scales = evaluated(2 ** np.round(np.log2(weights.scales)))
    got = poisoned(lambda: mlx_moe.expert_mlp(*inputs, **made, fp8_activations=True), engine)
    expected = reference.expert_mlp(*inputs, **made, fp8_activations=True)
    effect = rms(expected - reference.expert_mlp(*inputs, **made))
    # The stock path also rounds gate and up to x's type.
    assert rms(got - expected) < effect * (0.5 if engine.kind == "stock" else 0.1)


@pytest.mark.parametrize("preshuffled", [False, True])
@pytest.mark.long_if_simulated
def test_layer_gradients(engine, rng, preshuffled):
    made = fp8_layer(rng, 3, 136, 144)
    x, ids, weights = routed(rng, 30, 2, 3, 136, mx.float32)
    cotangent = normal(rng, 30, 136, dtype=mx.float32)

    def with_scales(scales):
        return made | {
            "up": replace(made["up"], scales=preshuffle_scales(scales) if preshuffled else scales)
        }

    def ours(x, scales):
        return mlx_moe.expert_mlp(x, ids, weights, **with_scales(scales))

    def plain(x, scales):
        def project(rows, codes, scales):
            each = mx.repeat(mx.repeat(scales, 128, 1), 128, 2)[
                :, : codes.shape[1], : codes.shape[2]
            ]
            return (mx.from_fp8(codes, mx.float32) * each)[mx.clip(ids, 0, 2)] @ rows

        gate = project(x[:, None, :, None], made["gate"].weight, made["gate"].scales)
        hidden = gate * mx.sigmoid(gate) * project(x[:, None, :, None], made["up"].weight, scales)
        y = project(hidden, made["down"].weight, made["down"].scales).squeeze(-1)
        return (y * mx.where((ids >= 0) & (ids < 3), weights, 0)[..., None]).sum(1)

    got = mx.vjp(ours, [x, made["up"].scales], [cotangent])[1]
    with mx.stream(mx.cpu):
        expected = mx.vjp(plain, [x, made["up"].scales], [cotangent])[1]
    # On a GPU, MLX's own matmul for the scales' gradient may use TF32.
    unit = 2.0**-10 if engine.on_gpu else eps(mx.float32, engine)
    for array, right in zip(map(to_numpy, got), map(to_numpy, expected), strict=True):
        assert rms(array - right) <= 16 * unit * rms(right)


A, B = mx.zeros((5, 256), mx.uint8), mx.zeros((130, 256), mx.uint8)
GOOD = {"a": A, "a_scales": mx.ones((5, 2)), "b": B, "b_scales": mx.ones((130, 2))}
GOOD |= {"a_block": (1, 128), "b_block": (1, 128)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": A.astype(mx.float32)}, r"a has type float32.* uint8 of shape \(5, 256\)"),
        ({"b": B.astype(mx.int8)}, r"b has type int8.* uint8 of shape \(130, 256\)"),
        ({"a_scales": None}, "a_scales is None"),
        ({"a_block": None}, "a_block is None"),
        ({"a_scales": None, "a_block": None}, "a, which has no a_scales, has type uint8"),
        ({"a_block": (2, 128)}, r"a_scales has shape \(5, 2\).* \(3, 2\)"),
        ({"b_block": (128, 128)}, r"b_scales has shape \(130, 2\).* \(2, 2\)"),
        ({"b_scales": mx.ones((2, 130))}, r"b_scales has shape \(2, 130\).* \(130, 2\)"),
        ({"b_scales": mx.ones((130, 2), mx.float16)}, "b_scales .* float16.* need float32"),
        ({"b_scales": mlx_moe.PreshuffledScales(mx.ones((130, 2)))}, r"preshuffled.* \(2, 130\)"),
        ({"a_scales": mlx_moe.PreshuffledScales(mx.ones((2, 5)))}, "a_scales is a Preshuffled"),
        ({"b_block": (1, 200)}, r"b_block is \(1, 200\).* multiple of 16"),
        ({"b_block": (0, 128)}, r"b_block is \(0, 128\)"),
        ({"b": B[:, :128]}, r"b has shape \(130, 128\).* \(N, 256\)"),
        ({"b": B[None]}, r"without indices needs \(N, 256\)"),
        ({"indices": mx.zeros(5, mx.int32)}, r"with indices needs \(E, N, 256\)"),
        (
            {"b": B[None], "b_scales": mx.ones((1, 130, 2)), "indices": mx.arange(4)},
            r"needs \(5,\)",
        ),
        ({"dtype": mx.uint8}, "dtype has type uint8"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        mlx_moe.scaled_mm(**GOOD | change)


def test_bad_layer(rng):
    made, inputs = fp8_layer(rng, 2, 256, 128), routed(rng, 3, 2, 2, 256)
    packed = layer(rng, 2, 256, 128)["up"]
    for up, message in (
        (replace(made["up"], block=None), "up.block is None"),
        (replace(made["up"], block=128), "block is 128"),
        (replace(made["up"], block=(1, 128)), r"up.scales has shape \(2, 1, 2\).* \(2, 128, 2\)"),
        (replace(made["up"], bits=4), "up.bits is 4"),
        (replace(made["up"], biases=made["up"].scales), "up.biases is given"),
        (ExpertWeights(packed.weight, packed.scales, mode="fp8", block=(1, 64)), "needs e4m3"),
        (replace(packed, block=(1, 64)), "up.block is given"),
    ):
        with pytest.raises(ValueError, match=message):
            mlx_moe.expert_mlp(*inputs, **made | {"up": up})
    with pytest.raises(ValueError, match="fp8_activations needs 'fp8'"):
        mlx_moe.expert_mlp(*inputs, **made | {"up": packed}, fp8_activations=True)
    with pytest.raises(ValueError, match="needs float32"):
        preshuffle_scales(packed.scales)


def test_the_example_runs():
    example = ROOT / "examples" / "fp8_experts.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True)
    assert float(done.stdout.rpartition(":")[2]) < 0.01


def test_the_example_reads_scales_by_their_stored_type(tmp_path):
    load_experts = runpy.run_path(ROOT / "examples" / "fp8_experts.py")["load_experts"]

    def loaded(scale_type, byte):
        tensors = [("", "F8_E4M3", 0x38), ("_scale_inv", scale_type, byte)]
        header, data = {}, bytearray()
        for name, (suffix, kind, value) in itertools.product(("gate", "up", "down"), tensors):
            place = {"dtype": kind, "shape": [1, 1], "data_offsets": [len(data), len(data) + 1]}
            header[f"experts.0.{name}_proj.weight{suffix}"] = place
            data.append(value)
        text, file = json.dumps(header).encode(), tmp_path / f"{scale_type}{byte}.safetensors"
        file.write_bytes(len(text).to_bytes(8, "little") + text + data)
        return reference.dequantize(load_experts([file], "experts")["up"], 0).item()

    assert [loaded("F8_E8M0", byte) for byte in (0, 115, 254)] == [2.0**-127, 2.0**-12, 2.0**127]
    assert np.isnan(loaded("F8_E8M0", 255))
    with pytest.raises(SystemExit, match="weight_scale_inv is F8_E4M3"):
        loaded("F8_E4M3", 0x38)


def test_the_reference_does_not_read_bytes_as_numbers():
    codes = np.full((1, 1), 115, np.uint8)
    block = {"a_block": None, "b_block": (1, 1)}
    for call in (
        lambda: reference.cast_back(codes, codes, block=(1, 1)),
        lambda: reference.per_token_cast(codes),
        lambda: reference.scaled_mm(np.ones((1, 1)), None, codes, codes, **block),
        lambda: reference.scaled_mm(codes, None, codes, np.ones((1, 1)), **block),
    ):
        with pytest.raises(ValueError, match="has type uint8"):
            call()


@pytest.mark.long
def test_weights_past_31_bits(engine, rng):
    if engine.kind == "stock" or engine.is_simulated:
        pytest.skip("these would dequantize, or keep records for, billions of weights")
    engine.needs_memory(5)
    experts, block = 513, (1, 128)
    (a, a_scales, b, b_scales), options = operands(rng, 40, 1024, 4096, (1, 128), block)
    last = mx.arange(experts)[:, None, None] == experts - 1
    stacks = evaluated(mx.where(last, b, 0)), evaluated(mx.where(last, b_scales, 0))
    for rows in (1, 40):
        given = a[:rows], a_scales[:rows]
        expected = reference.scaled_mm(*given, b, b_scales, **options)
        got = mlx_moe.scaled_mm(
            *given, *stacks, **options | {"indices": mx.full(rows, experts - 1)}
        )
        assert_close(to_numpy(got), expected, mx.bfloat16, engine)
