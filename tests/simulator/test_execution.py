"""Right shaders give right answers and counts, with the harshness that was asked for."""

import struct
import subprocess
import sys

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from metalsim import Buffer, Launch, Options, SimulatorError, execute, simulate

import mlx_moe

from .tiny import run

X = np.random.default_rng(0).integers(-50, 50, (2, 32)).astype(np.float32)
LANE = np.arange(32)
ROW = np.ones((1, 32))

EXPRESSIONS = {
    "simd_sum(v)": X.sum(1, keepdims=True) * ROW,
    "simd_max(v)": X.max(1, keepdims=True) * ROW,
    "simd_min(int(v))": X.min(1, keepdims=True) * ROW,
    "simd_prefix_inclusive_sum(v)": X.cumsum(1),
    "simd_prefix_exclusive_sum(int(v))": X.cumsum(1) - X,
    "simd_broadcast(v, 3)": X[:, 3:4] * ROW,
    "simd_shuffle(v, 31 - lane)": X[:, ::-1],
    "simd_shuffle_xor(float2(0, v), 5).y": X[:, LANE ^ 5],
    "simd_shuffle_up(v, 2)": X[:, np.where(LANE < 2, LANE, LANE - 2)],
    "simd_shuffle_down(v, 2)": X[:, np.where(LANE > 29, LANE, LANE + 2)],
    "simd_vote::vote_t(simd_ballot(v > 0)) >> (31 - lane) & 1": X[:, ::-1] > 0,
    "simd_any(id == 40) + 2 * simd_all(id != 40)": np.array([[2], [1]]) * ROW,
    "popcount(lane) + 100 * clz(lane)": [
        [i.bit_count() + 100 * (32 - i.bit_length()) for i in range(32)]
    ]
    * 2,
    "ctz(lane)": [[(i & -i).bit_length() - 1 if i else 32 for i in range(32)]] * 2,
    "float4(int2(v, 1), 2, 3).x + float2(short2(7, v)).y": 2 * X,
    "bfloat(v * 1.37f)": (X * np.float32(1.37)).astype(ml_dtypes.bfloat16),
    "half(v) * 1.37h + 0.1h": X.astype(np.float16) * np.float16(1.37) + np.float16(0.1),
    "as_type<float>(as_type<uint>(v) ^ 0x80000000u)": -X,
    "table[lane % 3]": [np.array([4, 5, 6])[LANE % 3]] * 2,
}


def test_functions_match_numpy():
    lines = (f"y[{64 * i} + id] = {expression};" for i, expression in enumerate(EXPRESSIONS))
    y, _ = run(
        "const float v = x[id];\n" + "\n".join(lines),
        before="constant constexpr int table[3] = {4, 5, 6};",
        x=X,
        outputs=64 * len(EXPRESSIONS),
    )
    for got, (expression, expected) in zip(y.reshape(-1, 2, 32), EXPRESSIONS.items(), strict=True):
        np.testing.assert_array_equal(got, np.array(expected, np.float32), expression)


def test_positions_parameters_and_function_constants():
    source = """#include <metal_stdlib>
    struct Params { int base; };
    constant int scale [[function_constant(7)]];
    kernel void place(const constant Params& p [[buffer(1)]], device int* y [[buffer(0)]],
                      uint3 at [[thread_position_in_grid]], ushort3 size [[threads_per_grid]]) {
      const Params copy = p;
      y += (at.z * size.y + at.y) * size.x + at.x;
      *y = copy.base + scale * (at.x + 10 * at.y + 100 * at.z);
    }"""
    y = np.zeros((4, 9, 10), np.int32)
    launch = ("place", "place", source, [Buffer.of(y, is_output=True)], (2, 3, 2), (5, 3, 2))
    record = execute(Launch(*launch, params=struct.pack("i", 7), constants={7: 2}))
    z, row, column = np.indices(y.shape)
    np.testing.assert_array_equal(y, 7 + 2 * (column + 10 * row + 100 * z))
    assert (record.grid, record.threads) == ((2, 3, 2), 30)
    with pytest.raises(SimulatorError, match="function constant 7 has no value"):
        execute(Launch(*launch, params=struct.pack("i", 7)))


def test_counters():
    body = """threadgroup float t[64]; t[id] = ((const device float2*)x)[lane].y;
    simdgroup_matrix<float, 8, 8> m;
    for (int i = 0; i < 3; ++i) simdgroup_multiply_accumulate(m, m, m, m);
    y[group.x * 64 + id] = t[id];"""
    _, record = run(body, groups=5, outputs=320)
    assert (record.bytes_loaded, record.bytes_stored) == (320 * 8, 320 * 4)
    assert (record.matrix_instructions, record.threadgroup_bytes) == (5 * 2 * 3, 256)


def test_a_load_that_repeats_the_last_counts_once():
    _, record = run("y[id] = x[lane] * x[lane] + x[lane + 1];")
    assert record.loads["x"] == 64 * 2 * 4


def test_subnormals_flush_by_default_and_only_inside_the_launch():
    tiny = np.full(64, 2.0**-130, np.float32)
    body = "y[id] = x[id] * 1024.0f;"
    assert (run(body, x=tiny, options=Options(flush_subnormals=False))[0] == 2.0**-120).all()
    assert (run(body, x=tiny)[0] == 0).all()
    assert (tiny * 1024 == 2.0**-120).all()


def test_nax_cuts_float32_operands_to_tf32_by_default():
    body = """using namespace mpp::tensor_ops;
    constexpr auto shape = matmul2d_descriptor(16, 32, 16, false, true, true,
                                               matmul2d_descriptor::mode::multiply_accumulate);
    matmul2d<shape, execution_simdgroup> product;
    auto a = product.get_left_input_cooperative_tensor<float, float, float>();
    auto b = product.get_right_input_cooperative_tensor<float, float, float>();
    auto c = product.get_destination_cooperative_tensor<decltype(a), decltype(b), float>();
    for (int i = 0; i < 16; ++i) a[i / 2] = x[id], b[i] = 1, c[i] = 0;
    product.run(a, b, c);
    y[id] = c[0] / 16;"""
    value = 1 + 2.0**-10 + 2.0**-11 + 2.0**-12
    settings = {
        "before": "#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>",
        "x": [value] * 64,
    }
    assert (run(body, **settings)[0] == 1 + 2.0**-10).all()
    assert (run(body, **settings, options=Options(tf32=False))[0] == value).all()


def test_seed_shuffles_simd_groups_and_lanes():
    body = """threadgroup atomic_int n;
    if (id == 0) atomic_store_explicit(&n, 0, memory_order_relaxed);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    y[id] = atomic_fetch_add_explicit(&n, 1, memory_order_relaxed);"""
    arrivals = [run(body, options=Options(seed=seed))[0] for seed in [*range(16), 0]]
    assert all(sorted(order) == list(range(64)) for order in arrivals)
    assert {order.argmin() for order in arrivals} == {0, 31, 32, 63}
    np.testing.assert_array_equal(arrivals[0], arrivals[-1])


def test_seed_shuffles_threadgroups():
    options = (Options(seed=seed, checks=False) for seed in range(32))
    assert {run("y[id] = group.x;", groups=3, options=o)[0][0] for o in options} == {0, 1, 2}


def test_simulate_records_each_launch_and_passes_its_options_on():
    def identity_times(value, **options):
        with simulate("nax", **options) as simulation:
            x, ids = mx.full((64, 1, 64), value), mx.zeros(64, mx.int32)
            codes = mx.array(np.eye(64, dtype=np.uint8)).view(mx.uint32)[None]
            weights = (codes, mx.ones((1, 64, 1)), mx.zeros((1, 64, 1)))
            y = np.array(mlx_moe.gather_qmm(x, *weights, None, ids, bits=8, group_size=64))
        return np.unique(y).tolist(), simulation.launches

    values, (sort, product) = identity_times(1 + 2.0**-12)
    assert values == [1]
    assert "sort_for_tiles" in sort.entry and "NaxLoop" in product.entry
    assert (product.bytes_stored, product.matrix_instructions) == (64 * 64 * 4, 4 * 2 * 4)
    assert identity_times(1 + 2.0**-12, tf32=False)[0] == [1 + 2.0**-12]


def test_unset_variable_is_not_a_lucky_zero():
    assert np.isnan(run("float sum; sum += x[id]; y[id] = sum;")[0]).all()


def test_processes_can_fill_one_cold_cache_together(tmp_path, monkeypatch):
    monkeypatch.setenv("METALSIM_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    script = f"from {run.__module__} import run; print(run('y[id] = x[id];')[0].sum())"
    command = [sys.executable, "-c", script]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [worker.communicate()[0] for worker in workers] == ["2016.0\n"] * 3
    assert len(list(tmp_path.glob("*/kernel-*"))) == 1
