"""The tuner and its cache. No test depends on which candidate is really the fastest."""

import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import mlx.core as mx
import pytest
from metalsim import simulate

import mlx_moe
from mlx_moe import _engines, _ext, _self_check, _shaders
from mlx_moe._models.layers import expert_layers
from mlx_moe._tuning import cache, tuner
from mlx_moe._tuning.candidates import Space, tiles_of
from mlx_moe._tuning.search import search
from models import tiny
from models.processes import started


@pytest.fixture
def runs(monkeypatch, quiet):
    """Lets stock win from 16 tokens on, and counts the sizes that were timed."""
    timed = []

    def seconds_per_call(chains, budget):
        tokens = len(next(iter(chains.values()))(1))
        timed.extend({tokens} - set(timed[-1:]))
        stock = 1e-7 if tokens >= 16 else 2e-6
        return {name: stock if name == "stock" else 1e-6 for name in chains}

    monkeypatch.setattr(tuner.timing, "seconds_per_call", seconds_per_call)
    return timed


def stock_products(model, tokens, monkeypatch):
    calls, product = [], mx.gather_qmm
    with monkeypatch.context() as spy:
        spy.setattr(mx, "gather_qmm", lambda *a, **o: calls.append(1) or product(*a, **o))
        model(tiny.tokens(1, tokens))
    return len(calls)


def test_a_real_run_times_every_candidate_and_keeps_the_logits(quiet):
    model, batch = tiny.build(), tiny.tokens(2, 13)
    stock = model(batch)
    problem = tuner.problems(model, expert_layers(model))[0]
    seconds = dict(problem.timings(tuner.Effort((1, 16), 0.01)))
    assert {problem.space.default, "stock"} <= set(seconds[1]) and 16 in seconds
    cache.write(problem.name, {tokens: tuner.fastest(seconds[tokens]) for tokens in seconds})
    assert len(mlx_moe.patch(model).tuned) == 2
    tiny.assert_same_logits(model(batch), stock)


def test_stock_runs_where_it_wins_unless_an_engine_is_named(runs, monkeypatch):
    model = tiny.build()
    report = mlx_moe.patch(model, tune=True)
    assert runs == list(tuner.QUICK.tokens) and "16: stock" in str(report)
    assert [stock_products(model, n, monkeypatch) for n in (1, 5, 12, 3000)] == [0, 0, 6, 6]
    best = mlx_moe.engines()[0]
    with mlx_moe.engine(best):
        assert stock_products(model, 16, monkeypatch) == 0
    monkeypatch.setenv("MLX_MOE_ENGINE", best)
    assert stock_products(model, 16, monkeypatch) == 0 and not mlx_moe.status(model).tuned


@pytest.mark.parametrize("stalled_round", range(3))
def test_one_stalled_round_makes_no_winner(stalled_round, quiet, monkeypatch):
    rounds = []

    def seconds_per_call(chains, budget):
        rounds.append(1)
        ours = 1e-2 if len(rounds) == stalled_round + 1 else 1e-6
        return {name: 1e-5 if name == "stock" else ours for name in chains}

    monkeypatch.setattr(tuner.timing, "seconds_per_call", seconds_per_call)
    report = mlx_moe.patch(tiny.build(), tune=True)
    assert report.tuned and "stock" not in str(report)


def test_a_busy_machine_caches_nothing(tuning_cache, tmp_path):
    model, spin = tiny.build(), [sys.executable, "-uSc", "print(1)\nwhile True: pass"]
    with ExitStack() as stack:
        logs = [tmp_path / f"{n}.log" for n in range(2 * _ext.thread_count())]
        for log in logs:
            stack.enter_context(started(spin, log))
        while not all(log.read_text() for log in logs):
            pass
        report = mlx_moe.patch(model, tune=True)
    if mx.default_device() == mx.gpu:
        pytest.skip("the scheduler may still find the two cores that a GPU needs")
    assert report.patched and not report.tuned and not tuning_cache.exists()


def test_tuning_runs_under_the_wired_limit(runs, monkeypatch):
    limits, info = [], mx.device_info()
    monkeypatch.setattr(
        mx, "device_info", lambda *_: info | {"max_recommended_working_set_size": 9}
    )
    monkeypatch.setattr(mx, "set_wired_limit", lambda size: limits.append((size, len(runs))) or 1)
    mlx_moe.patch(tiny.build(), tune=True)
    assert limits == [(9, 0), (1, len(tuner.QUICK.tokens))]


def test_the_cache_serves_the_same_shape_only(runs):
    mlx_moe.patch(tiny.build(), tune=True)
    runs.clear()
    assert mlx_moe.patch(tiny.build(), tune=True).tuned and mlx_moe.patch(tiny.build()).tuned
    assert not mlx_moe.patch(tiny.build(), tune=False).tuned and not runs
    mlx_moe.patch(tiny.build(num_experts=8), tune=True)
    assert runs


def test_only_an_apple_gpu_tunes_unasked(runs):
    mlx_moe.patch(tiny.build())
    assert bool(runs) == (mx.metal.is_available() and mx.default_device() == mx.gpu)


@pytest.mark.parametrize(
    "content",
    [b"", b"\xff\x00", b"[]", b'{"winners": {}}', b'{"winners": 3}', b'{"winners": {"1": []}}']
    + [json.dumps({"winners": w}).encode() for w in ({"1": "abacus"}, {"0": "stock"})],
)
def test_a_damaged_cache_costs_a_retune(content, runs, tuning_cache):
    report = mlx_moe.patch(tiny.build(), tune=True)
    (file,) = tuning_cache.iterdir()
    sound = file.read_bytes()
    file.write_bytes(content)
    assert mlx_moe.patch(tiny.build(), tune=True) == report
    assert runs == 2 * list(tuner.QUICK.tokens) and file.read_bytes() == sound


def test_another_version_retunes(runs, monkeypatch):
    mlx_moe.patch(tiny.build(), tune=True)
    monkeypatch.setattr(cache, "MLX_VERSION", "9.9")
    mlx_moe.patch(tiny.build(), tune=True)
    assert runs == 2 * list(tuner.QUICK.tokens)


def test_a_cache_that_cannot_be_written(runs, tuning_cache):
    tuning_cache.write_text("a file, where the folder should be")
    model = tiny.build()
    report = mlx_moe.patch(model, tune=True)
    runs.clear()
    assert report.tuned and mlx_moe.patch(model, tune=True) == report and not runs


def test_a_reader_never_sees_half_a_file(tuning_cache):
    versions = [dict.fromkeys(range(1, size), "stock") for size in (3, 3000)]

    def work(winners):
        for _ in range(50):
            assert cache.write("shape", winners)
            assert cache.read("shape", ["stock"]) in versions

    with ThreadPoolExecutor() as pool:
        list(pool.map(work, versions))
    assert len(list(tuning_cache.iterdir())) == 1


def test_winners_lapse_when_the_layer_changes(runs, monkeypatch):
    model = tiny.build()
    mlx_moe.patch(model, tune=True)
    model.set_dtype(mx.bfloat16)
    assert stock_products(model, 16, monkeypatch) == 0


APPLE = tuple(_engines.Path(name) for name in ("nax", "simdgroup", "stock"))


def test_apple_candidates_keep_their_fallbacks():
    space = Space(APPLE, mx.bfloat16)
    assert list(space.engines) == ["nax", "simdgroup", "stock"] and len(space.tiles) > 15
    for first, down in itertools.product(space.tiles, repeat=2):
        forced, *rest = space.paths(space.name(first, down))
        assert (str(forced.plan.tile), str(forced.plan.down)) == (first, down)
        assert rest[0].plan is None and rest[0].name == forced.name and rest[-1].name == "stock"
        assert forced.name == "nax" or "nax" not in first + down


def test_gate_and_up_and_down_are_chosen_apart():
    space, timed = Space(APPLE, mx.bfloat16), set()
    wanted = "nax-128x64x64-band32", "simdgroup-16x128-band8"

    def time(names):
        timed.update(names)
        tiles = {name: tiles_of(name) for name in names}
        return {
            n: 3 - (t[0] == wanted[0]) - 0.5 * (t[1] == wanted[1]) + 0.1 * ("+" in n)
            for n, t in tiles.items()
        }

    seconds = search(space, ["nax", *map(space.name, space.tiles)], time)
    assert tuner.fastest(seconds) == space.name(*wanted) and len(timed) <= 3 * len(space.tiles)


@contextmanager
def simulated_mac(engine, monkeypatch):
    """Kernels check themselves and fall back, and nobody has named an engine."""
    with mx.stream(mx.cpu), simulate(engine) as run:
        with _engines.simulated(engine, _ext._launch_hook, as_on_a_mac=True):
            chain = _engines.current()
        monkeypatch.setattr(_engines, "_automatic", lambda on_gpu: chain)
        with _engines.using(None):
            yield run


@pytest.mark.long
def test_every_apple_candidate_is_timed_and_right(monkeypatch, quiet):
    model, x = tiny.build(dtype=mx.bfloat16), mx.random.normal((9, 64), mx.bfloat16)
    layer, ids = expert_layers(model)[0], mx.argsort(x[:, :16])[:, :3]
    expected = layer.module(x, ids)
    mx.eval(expected)
    mlx_moe.patch(model, tune=False)
    with simulated_mac("nax", monkeypatch):
        problem = tuner.problems(model, [layer])[0]
        seconds = dict(problem.timings(tuner.Effort((9,), 0.001)))[9]
        assert set(map(problem.space.name, problem.space.tiles)) < set(seconds)
        for name in seconds:
            layer.module._winners = problem.winners({9: name})
            assert tiny.row_errors(layer.module(x, ids), expected).max().item() < 0.03, name


@pytest.mark.long
def test_a_winning_tile_runs_forward_but_not_backward(monkeypatch):
    with simulated_mac("simdgroup", monkeypatch) as run:
        layer = mlx_moe.nn.SwitchGLU(64, 64, 16)
        tiny.quantize(layer)
        problem = tuner.problems(layer, expert_layers(layer))[0]
        x, ids = mx.random.normal((9, 64)), mx.array([[3]] * 9)

        def gradient():
            return mx.grad(lambda x: layer(x, ids).sum())(x)

        untuned = layer(x, ids), gradient()
        mx.eval(untuned)
        layer._winners = problem.winners({9: "simdgroup/simdgroup-8x128-band8"})
        mx.eval(layer(x, ids))
        run.launches.clear()
        tiny.assert_same_logits(layer(x, ids), untuned[0])
        assert any("SimdgroupLoop<8, 128>" in launch.entry for launch in run.launches)
        assert mx.array_equal(gradient(), untuned[1])


def test_tuning_keeps_a_tokens_bits_in_small_batches(monkeypatch, quiet):
    """One token's winner serves up to eight, and only a GEMV may be that."""
    monkeypatch.setattr(
        tuner.timing,
        "seconds_per_call",
        lambda chains, _: {n: 1e-9 * (1 + ("/" not in n)) for n in chains},
    )
    with simulated_mac("simdgroup", monkeypatch):
        layer = mlx_moe.nn.SwitchGLU(512, 64, 4)
        tiny.quantize(layer)
        problem = tuner.problems(layer, expert_layers(layer))[0]
        timings = dict(problem.timings(tuner.Effort((1, 2, 8), 0.01)))
        assert list(timings) == [1] and all("gemv" in n for n in timings[1] if "/" in n)
        layer._winners = problem.winners({1: "simdgroup/gemv", 16: "simdgroup/vector-4x32"})
        x, ids = mx.random.normal((8, 512)), mx.array([[3, 1]] * 8)
        alone = layer(x[:1], ids[:1])
        assert all(mx.array_equal(layer(x[:n], ids[:n])[:1], alone) for n in (2, 5, 8))


@pytest.mark.long
@pytest.mark.parametrize("best", ["nax", "simdgroup"])
def test_the_first_patch_on_a_mac_compiles_few_kernels(best, monkeypatch, quiet, capsys):
    monkeypatch.setattr(
        tuner.timing, "seconds_per_call", lambda chains, _: dict.fromkeys(chains, 1e-6)
    )
    model = tiny.build(dtype=mx.bfloat16)
    mx.eval(model.parameters())
    # These forget which kernels have passed their check.
    _shaders.use_sources()
    monkeypatch.setattr(_self_check, "_passed", set())
    with simulated_mac(best, monkeypatch) as run:
        assert mlx_moe.patch(model, tune=True).tuned
    entries = {launch.entry for launch in run.launches}
    assert 4 < len(entries) <= 10, "\n".join(sorted(entries))
    assert capsys.readouterr().err.count("\n") == 1
