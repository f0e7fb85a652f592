"""Each fault stops the launch with a message that says where, and its repaired twin runs."""

import mmap

import numpy as np
import pytest
from metalsim import Buffer, Options, ShaderFault, SimulatorError, execute

from .tiny import launch, run

GROUP_BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
SIMD_BARRIER = "simdgroup_barrier(mem_flags::mem_threadgroup);"
DEVICE_BARRIER = "threadgroup_barrier(mem_flags::mem_device);"
TILE = "threadgroup float tile[64]; tile[id] = x[id];"
RELAXED = "memory_order_relaxed"
SET = f"atomic_store_explicit(n + id, 0, {RELAXED});"
BUMP = f"atomic_fetch_add_explicit(n, 1, {RELAXED});"
COUNTERS = f"threadgroup atomic_int n[64]; {SET}"
THREAD = r"thread \d+ of threadgroup \(0, 0, 0\)"

# name: (body with a gap, what makes it faulty, what makes it right, message)
FAULTS = {
    "read past the end": (
        "y[id] = x[id + @];",
        *("1", "0"),
        r"out of bounds: thread 63 .* reads 4 bytes at byte 256 of buffer 0 `x` \(256 bytes\)",
    ),
    "write before the start": (
        "y[int(id) - @] = 1;",
        *("1", "0"),
        "out of bounds: thread 0 .* writes 4 bytes at byte -4 of buffer 1 `y`",
    ),
    "offset wraps at 32 bits": (
        "const @ far = 0x7FFFFFFF; y[id] = (x - 0x80000000l)[far + int(id + 1)];",
        *("int", "long"),
        "out of bounds: .* at byte -171798.* of buffer 0",
    ),
    "struct copy past the end": (
        "struct Three { float a, b, c; }; Three t = ((const device Three*)x)[@]; y[id] = t.a;",
        *("21", "20"),
        "out of bounds: .* reads 12 bytes at byte 252 of buffer 0",
    ),
    "one threadgroup variable into the next": (
        (
            "threadgroup float a[64]; threadgroup float b[64]; b[id] = 0;"
            "threadgroup float* p = a + @; p[id] = 1; y[id] = b[id];"
        ),
        *("1", "0"),
        "out of bounds: thread 63 .* byte 256 of threadgroup variable `a`",
    ),
    "a thread's own array": (
        "float own[4] = {}; y[id] = own[id % @];",
        *("5", "4"),
        f"out of bounds: {THREAD} indexes past the end",
    ),
    "misaligned device vector": (
        "y[id] = (*(const device float4*)(x + @)).x;",
        *("2", "4"),
        f"misaligned access: {THREAD} reads 16 bytes at byte 8 of buffer 0 `x`",
    ),
    "misaligned threadgroup vector": (
        "@ threadgroup float t[256]; ((threadgroup float4*)t)[id] = float4(1); y[id] = t[4 * id];",
        *("", "alignas(16)"),
        "misaligned access: .* threadgroup variable `t`",
    ),
    "write to an input": (
        "y[id] = 0; ((device float*)@)[id] = 1;",
        *("x", "y"),
        f"write to an input: {THREAD} .* buffer 0 `x`",
    ),
    "unwritten scratch": (
        "@ y[id] += 1;",
        *("", "y[id] = 0;"),
        f"read of unwritten memory: {THREAD} .* buffer 1 `y`",
    ),
    "unwritten threadgroup memory": (
        "threadgroup float t[64]; if (id != @) t[id] = 1; y[id] = t[id];",
        *("7", "64"),
        "read of unwritten memory: thread 7 .* byte 28 of threadgroup variable `t`",
    ),
    "half-written word": (
        "threadgroup uint t[64]; *(threadgroup @*)(t + id) = 1; y[id] = t[id];",
        *("ushort", "uint"),
        "read of unwritten memory",
    ),
    "unwritten atomic": (
        (
            f"threadgroup atomic_int n; if (id == @) atomic_store_explicit(&n, 0, {RELAXED});"
            f"{GROUP_BARRIER} y[id] = atomic_fetch_add_explicit(&n, 1, memory_order_relaxed);"
        ),
        *("64", "0"),
        "read of unwritten memory: .* threadgroup variable `n`",
    ),
    "unwritten output": (
        "if (id != @) y[id] = 1;",
        *("40", "64"),
        "unwritten output: no thread wrote byte 160 of buffer 1 `y`",
    ),
    "read after another SIMD group's write": (
        f"{TILE} {GROUP_BARRIER} tile[id] = 1; @ y[id] = tile[id ^ 32];",
        *(SIMD_BARRIER, GROUP_BARRIER),
        rf"race: {THREAD} .* variable `tile` .* no barrier since thread \d+",
    ),
    "read after another lane's write": (
        f"{TILE} y[id] = simd_sum(1.0f); @ y[id] = tile[id ^ 1];",
        *("", SIMD_BARRIER),
        "race: .* reads 4 bytes",
    ),
    "write after another SIMD group's read": (
        f"{TILE} {GROUP_BARRIER} y[id] = tile[0]; @ if (id == 0) tile[0] = 1;",
        *(SIMD_BARRIER, GROUP_BARRIER),
        "race: thread ",
    ),
    "write after another lane's read": (
        f"{TILE} {GROUP_BARRIER} y[id] = simd_sum(tile[simd]); @ if (lane == 31) tile[simd] = 1;",
        *("", SIMD_BARRIER),
        "race: .* writes 4 bytes",
    ),
    "two writes": (
        "threadgroup float t[64]; t[id / @] = 1; y[id] = 0;",
        *("2", "1"),
        "race: .* writes 4 bytes",
    ),
    "atomic update beside a store": (
        f"{COUNTERS} {GROUP_BARRIER} {SET} @ {BUMP} y[id] = 0;",
        *(SIMD_BARRIER, GROUP_BARRIER),
        "race: .* variable `n`",
    ),
    "atomic load beside an update": (
        f"{COUNTERS} {GROUP_BARRIER} {BUMP} @ y[id] = atomic_load_explicit(n, {RELAXED});",
        *(SIMD_BARRIER, GROUP_BARRIER),
        "race: .* variable `n`",
    ),
    "barrier for the wrong memory": (
        f"{TILE} @ y[id] = tile[id ^ 32];",
        *(DEVICE_BARRIER, GROUP_BARRIER),
        "race: ",
    ),
    "device memory inside a threadgroup": (
        "y[id] = 1; @ if (id == 0) y[0] = y[63];",
        *(GROUP_BARRIER, DEVICE_BARRIER),
        "race: thread 0 .* buffer 1 `y` .* since thread 63",
    ),
    "barrier that a SIMD group skips": (
        f"y[id] = 1; if (simd == @) return; {GROUP_BARRIER}",
        *("1", "2"),
        "divergent barrier: thread 0 .* thread 32 does not",
    ),
    "barrier that a lane skips": (
        f"y[id] = 1; if (id != @) {SIMD_BARRIER}",
        *("5", "64"),
        "divergent barrier: thread 0 .* thread 5 does not",
    ),
    "different barriers": (
        f"y[id] = 1; if (simd == @) {{ {GROUP_BARRIER} }} else {{ {GROUP_BARRIER} }}",
        *("0", "2"),
        "divergent barrier",
    ),
    "SIMD operation that a lane skips": (
        "y[id] = id == @ ? 0.0f : simd_sum(x[id]);",
        *("35", "64"),
        "divergent SIMD operation: thread 32 .* thread 35 does not",
    ),
    "different SIMD operations": (
        "y[id] = lane < @ ? simd_sum(x[id]) : simd_sum(-x[id]);",
        *("16", "32"),
        "divergent SIMD operation",
    ),
    "shuffle from no lane": ("y[id] = simd_shuffle(x[id], @);", "32", "31", "has no lane 32"),
    "division by zero": ("y[id] = 64 / (id + @);", "0", "1", "division by zero in thread 0 "),
    "shift by the width": ("y[id] = 1u << (lane + @);", "1", "0", "shift by .* thread (31|63) "),
    "too much threadgroup memory": (
        "threadgroup float a[4096]; threadgroup float b[@]; y[id] = a[id] = b[id] = 1;",
        *("4097", "4096"),
        "32784 bytes of threadgroup memory",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_caught_in_any_order_and_its_repair_runs(name):
    body, faulty, right, message = FAULTS[name]
    for seed in range(4):
        with pytest.raises(ShaderFault, match=f"^tiny: .*{message}"):
            run(body.replace("@", faulty), options=Options(seed=seed))
        y, _ = run(body.replace("@", right), options=Options(seed=seed))
        assert not np.isnan(y).any()


def test_message_quotes_the_line():
    with pytest.raises(ShaderFault, match=r"line 12: y\[id\] = x\[far\];$"):
        run("const int far = 99;\n\n  y[id] = x[far];")


@pytest.mark.parametrize("index", ["4", "id % 5", "-1"])
def test_pointer_past_a_threads_own_array(index):
    before = "METAL_FUNC float at(const thread float* values, int i) { return values[i]; }"
    body = "float own[4] = {{1, 2, 3, 4}}; y[id] = at(own, {});"
    assert (run(body.format(3), before=before)[0] == 4).all()
    with pytest.raises(ShaderFault, match=r"indexes past the end.*\n.*values\[i\]"):
        run(body.format(index), before=before)


def test_one_helper_reached_by_two_routes_is_divergent():
    with pytest.raises(ShaderFault, match="divergent SIMD operation"):
        run(
            "y[id] = lane < 16 ? total(1) : total(2);",
            before="float total(float value) { return simd_sum(value); }",
        )


@pytest.mark.parametrize(
    "body", ["y[id] = 1;", "y[group.x * 64 + id] = 1; y[64 * group.x + id] += y[id];"]
)
def test_threadgroups_that_share_output_bytes_race(body):
    with pytest.raises(ShaderFault, match=r"race: .* another threadgroup wrote|unwritten memory"):
        run(body, groups=2, outputs=128)


def test_threadgroup_memory_starts_unwritten_in_every_threadgroup():
    body = "threadgroup float t[64]; if (group.x == 0) t[id] = 1; y[group.x * 64 + id] = t[id];"
    for seed in range(4):
        with pytest.raises(ShaderFault, match=r"unwritten memory: .* threadgroup \(1, 0, 0\)"):
            run(body, groups=2, outputs=128, options=Options(seed=seed))


def test_alignment_counts_from_the_allocation():
    body = "y[id] = (*(const device float4*)x).w;"
    assert (run(body, offset=32)[0] == 3).all()
    with pytest.raises(ShaderFault, match="misaligned"):
        run(body, offset=8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threads": 1025}, "threads per threadgroup"),
        ({"groups": 0}, "grid .* is empty"),
        ({"groups": 2**26}, "too large"),
        ({"params": bytes(4097)}, "4097 bytes of parameters"),
    ],
)
def test_launch_beyond_metals_limits(settings, message):
    with pytest.raises(ShaderFault, match=message):
        run("y[id] = 1;", **settings)


@pytest.mark.parametrize(("count", "message"), [(1, "bound to buffer 1 `y`"), (32, "32 buffers")])
def test_wrong_number_of_buffers(count, message):
    with pytest.raises(ShaderFault, match=message):
        execute(launch("y[id] = 1;", [Buffer.of_bytes(bytes(4))] * count))


def test_matrix_instruction_needs_a_whole_simd_group():
    body = "simdgroup_matrix<float, 8, 8> m; simdgroup_multiply_accumulate(m, m, m, m); y[id] = 0;"
    with pytest.raises(ShaderFault, match="has no lane 16"):
        run(body, threads=48, outputs=48)


def test_function_that_is_not_simulated_is_refused():
    with pytest.raises(SimulatorError, match=r"not simulated.*quad_sum"):
        run("y[id] = quad_sum(x[id]);")


def test_without_checks_races_pass_but_bounds_and_unwritten_outputs_do_not():
    unchecked = Options(checks=False)
    assert (run("y[id] = 1;", groups=2, options=unchecked)[0] == 1).all()
    with pytest.raises(ShaderFault, match="out of bounds"):
        run("y[id] = 1;", outputs=63, options=unchecked)
    with pytest.raises(ShaderFault, match="unwritten output"):
        run("y[id] = 1;", outputs=65, options=unchecked)


def test_buffers_past_four_gigabytes():
    far = 2**30 + 16
    x, y = (
        np.frombuffer(mmap.mmap(-1, 4 * (far + 64), mmap.MAP_PRIVATE), np.float32) for _ in "xy"
    )
    x[far:] = 5
    buffers = [Buffer.of(x), Buffer.of(y, is_output=True)]
    with pytest.raises(ShaderFault, match="no thread wrote byte 0 "):
        execute(launch(f"y[{far} + id] = x[{far} + id];", buffers))
    assert (y[far:] == 5).all()
