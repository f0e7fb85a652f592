"""A kernel that fails its check at first use gives one warning, and the next path takes over."""

import contextvars
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import mlx.core as mx
import pytest
from metalsim import Launch, execute
from support import problems, targets
from support.accuracy import assert_close
from support.problems import DECODERS, DTYPES, FORMATS

import mlx_moe
from mlx_moe import _engines, _ext, _self_check, _shaders, reference
from mlx_moe._activation import KINDS
from mlx_moe._self_check import trial
from mlx_moe._self_check.sample import Sample

from .planting import Edit

# Each fault, in one engine's file or in the epilogue that both share.
NAX, SIMDGROUP, SHARED = "loops/nax.h", "loops/simdgroup.h", "matmul/tile.h"
NAX_IS_WRONG = Edit(NAX, "sums[e + 1]", "sums[e]")
SIMDGROUP_IS_WRONG = Edit(SIMDGROUP, "sums[m][n].y", "sums[m][n].x")


def broken(file):
    return Edit(file, "namespace moe {", "namespace moe { not Metal")


class Mac:
    """Stands in for a GPU, and keeps the entry points that it has run."""

    def __init__(self):
        self.entries = []
        self.nax_threads = 1024

    def __call__(self, given):
        if "NaxLoop" in given.entry and given.threads > self.nax_threads:
            raise RuntimeError(f"this GPU gives it {self.nax_threads} threads")
        execute(Launch.of(given))
        self.entries.append(given.entry)

    @contextmanager
    def choosing(self, engine="nax"):
        with mx.stream(mx.cpu), _engines.simulated(engine, self, as_on_a_mac=True):
            yield

    @contextmanager
    def asked_for(self, engine):
        named = _engines.Path(engine, simulated=True, self_checks=True)
        with self.choosing(engine), _engines.using((named,)):
            yield

    def path_of(self, call):
        """Evaluates an op whose checks are done, and says which path ran it."""
        y = call()
        self.entries.clear()
        mx.eval(y)
        entries = " ".join(self.entries)
        return "nax" if "NaxLoop" in entries else "simdgroup" if entries else "stock"


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(_self_check, "_passed", set())
    monkeypatch.setattr(_self_check, "_failures", {})
    monkeypatch.setattr(_self_check, "_warned", set())
    _shaders.use_sources()
    yield Mac()
    _shaders.use_sources()


@pytest.fixture
def plant(mac, tmp_path):
    def plant(*edits):
        for edit in edits:
            edit.plant(tmp_path)
        _shaders.use_sources(tmp_path)

    return plant


@pytest.fixture
def matmul(rng):
    """A matmul large enough for tiles, as a function of the module that computes it."""
    arrays, options = problems.quantized(problems.weights(rng, (3, 40, 128)))
    x, ids = problems.normal(rng, 60, 1, 128), problems.skewed_ids(rng, 60, 3)
    return lambda module=mlx_moe, x=x: module.gather_qmm(x, *arrays, None, ids, **options)


def assert_right(y, matmul):
    assert_close(reference.to_numpy(y), matmul(reference), mx.bfloat16, targets.Target("sim:nax"))


@contextmanager
def warnings_seen():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen


def test_sound_kernels_are_checked_once_and_in_silence(mac, matmul):
    with mac.choosing(), warnings_seen() as seen:
        y = matmul()
        assert any("NaxLoop" in entry for entry in mac.entries)
        mac.entries.clear()
        matmul()
        assert mac.entries == []
        assert mac.path_of(matmul) == "nax"
        assert_right(y, matmul)
    assert seen == []


@pytest.mark.parametrize(
    ("edits", "reasons", "path"),
    [
        ([broken(NAX)], ["does not compile"], "simdgroup"),
        ([NAX_IS_WRONG], ["differs from the CPU's"], "simdgroup"),
        ([broken(NAX), SIMDGROUP_IS_WRONG], ["does not compile", "differs"], "stock"),
        ([broken("sort.metal")], ["does not compile"], "stock"),
        ([Edit(SHARED, "row < rows}", "row < rows - 1}")], None, "stock"),
    ],
    ids=["nax broken", "nax wrong", "both fail", "shared kernel broken", "last row missing"],
)
def test_each_failure_warns_once_and_falls_back(mac, plant, matmul, edits, reasons, path):
    plant(*edits)
    with mac.choosing(), warnings_seen() as seen:
        assert_right(matmul(), matmul)
        first = len(seen)
        assert mac.path_of(matmul) == path
    assert len(seen) == first >= 1
    assert all(warning.category is RuntimeWarning for warning in seen)
    for warning, reason in zip(seen, reasons or [], strict=bool(reasons)):
        assert reason in str(warning.message)


def test_kernel_over_its_thread_limit_falls_back(mac, matmul):
    mac.nax_threads = 64
    with mac.choosing(), pytest.warns(RuntimeWarning, match="nax engine.*64 threads") as seen:
        assert_right(matmul(), matmul)
        assert mac.path_of(matmul) == "simdgroup"
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [("nax", broken(NAX), "does not compile"), ("simdgroup", SIMDGROUP_IS_WRONG, "differs")],
)
def test_engine_asked_for_by_name_raises_every_time(mac, plant, matmul, name, edit, reason):
    plant(edit)
    with mac.asked_for(name):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"on the {name} engine: .*{reason}"):
                matmul()


@pytest.mark.parametrize("transform", [mx.compile, mx.grad], ids=["compile", "grad"])
def test_first_use_can_be_inside_a_transform(mac, plant, matmul, rng, transform):
    plant(NAX_IS_WRONG)
    x = problems.normal(rng, 60, 1, 128)

    def total(x):
        return matmul(x=x).astype(mx.float32).square().sum()

    with mac.choosing(), pytest.warns(RuntimeWarning, match="differs"):
        got = reference.to_numpy(transform(total)(x)).reshape(1, -1)
    with mlx_moe.engine("cpu"):
        expected = reference.to_numpy(transform(total)(x)).reshape(1, -1)
    assert_close(got, expected, mx.bfloat16, targets.Target("sim:nax"))


def small_layer(rng, tokens, **options):
    layer, inputs = problems.layer(rng, 4, 64, 64), problems.routed(rng, tokens, 2, 4, 64)
    return lambda: mlx_moe.expert_mlp(*inputs, **layer, **options)


# Each fault is in a branch that the first call does not take, but that a later one could.
ROUTE, ACTIVATIONS, SLOTS = (
    f"portable/{name}.h" for name in ("route_params", "activations", "slots")
)
HIDDEN_FAULTS = {
    "sigmoid with its sign flipped": ("route", Edit(ROUTE, "exp(-logit));", "exp(logit));")),
    "softplus with no root": ("route", Edit(ROUTE, "return Math::sqrt(", "return (")),
    "ties always to the lower": ("route", Edit(ROUTE, "ties_to_higher != 0 ? index", "false ? 0")),
    "group ties always to the lower": (
        "route",
        Edit(ROUTE, "p.group_ties_to_higher != 0", "false"),
    ),
    "groups rated by two": ("route", Edit(ROUTE, "best_of == 1 ||", "")),
    "losers excluded": ("route", Edit(ROUTE, "p.losers_score_zero != 0", "false")),
    "always normalized": ("route", Edit(ROUTE, "p.normalize == 0", "false")),
    "gpt-oss with no clamp": ("swiglu_oai", Edit(ACTIVATIONS, "value >= limit,", "false,")),
    "no clamp from below": ("swiglu", Edit(ACTIVATIONS, "value <= limit,", "false,")),
    "expert map ignored": ("swiglu", Edit(SLOTS, "map_size < 0 || id < 0 ?", "true ?")),
    "high words ignored": ("swiglu", Edit(SLOTS, "words == 2", "false")),
    "left indices ignored": ("swiglu", Edit(SLOTS, "p.source_words == 0", "true")),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=() if name.startswith(("sigmoid", "gpt-oss")) else pytest.mark.long
        )
        for name in HIDDEN_FAULTS
    ],
)
def test_a_fault_in_any_branch_is_found(mac, plant, rng, name):
    kind, edit = HIDDEN_FAULTS[name]
    logits = problems.normal(rng, 2, 8)
    call = (
        partial(mlx_moe.route, logits, 2)
        if kind == "route"
        else small_layer(rng, 1, activation=kind)
    )
    with mac.asked_for("simdgroup"):
        call()
        plant(edit)
        with pytest.raises(RuntimeError, match=r"differs from the CPU's|out of bounds"):
            call()


@pytest.mark.parametrize("name", ["simdgroup-8x128-band8", "nax-128x64x128-band32"])
def test_samples_have_whole_and_ragged_tiles(rng, name):
    tiles = _ext.candidate_tiles(_ext.EngineKind[name.partition("-")[0]], mx.bfloat16, True)
    tile = next(tile for tile in tiles if str(tile) == name)
    bm, bn, bk = tile.bm, tile.bn, tile.bk or 64
    layer, (x, ids, weights) = problems.layer(rng, 4, 512, 512), problems.routed(rng, 1, 2, 4, 512)
    plan = _ext.Plan(tile)
    arguments = x, ids, weights, *layer.values(), (1, 0.0, 1.0), None, None, False
    first = next(iter(trial.SAMPLERS["expert_mlp"](Sample("expert_mlp", arguments, plan), True)))
    x, ids, _, _, up, down = first.arguments[:6]
    rows = [(ids == expert).sum().item() for expert in range(len(up.weight))]
    assert {0, 1} < set(rows) and max(rows) > bm and max(rows) % bm
    n, hidden, k = down.weight.shape[1], up.weight.shape[1], x.shape[1]
    assert n > bn and n % bn and hidden > max(bn, 2 * bk) and k > 2 * bk
    # A row is a whole number of groups of 64.
    assert bk <= 64 or (k % bk and hidden % bk)
    assert bn <= 64 or hidden % bn


@pytest.mark.parametrize("error", [AssertionError(), MemoryError(), KeyError("size")], ids=repr)
def test_a_surprise_in_the_check_falls_back(mac, matmul, monkeypatch, error):
    def sampler(*_):
        raise error

    monkeypatch.setitem(trial.SAMPLERS, "gather_qmm", sampler)
    with mac.choosing(), pytest.warns(RuntimeWarning, match=type(error).__name__):
        assert_right(matmul(), matmul)
        assert mac.path_of(matmul) == "stock"


def test_a_second_thread_waits_for_the_first_ones_check(mac, matmul, monkeypatch):
    trials, run, second_is_here = [], trial.run, threading.Event()

    def slow(*arguments):
        trials.append(second_is_here.wait(30))
        run(*arguments)

    class Lock:
        own = threading.Lock()

        def __enter__(self):
            if self.own.locked():
                second_is_here.set()
            self.own.acquire()

        def __exit__(self, *_):
            self.own.release()

    monkeypatch.setattr(trial, "run", slow)
    monkeypatch.setattr(_self_check, "_lock", Lock())
    with mac.choosing(), warnings_seen() as seen, ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(contextvars.copy_context().run, lambda: assert_right(matmul(), matmul))
            for _ in range(2)
        ]
        assert [job.result() for job in jobs] == [None, None]
    assert (trials, seen) == ([True], [])


def test_the_check_sets_no_default(mac, rng, monkeypatch):
    call = small_layer(rng, 1)
    with mac.asked_for("simdgroup"), monkeypatch.context() as patch:
        for setter in ("stream", "set_default_device", "set_default_stream"):
            patch.delattr(mx, setter)
        call()
    assert mac.entries


def test_every_op_has_samples():
    ops = {name.removeprefix("plan_") for name in dir(_ext) if name.startswith("plan_")}
    assert ops == set(trial.SAMPLERS)


def passes_its_check(mac, engine, tile, counts_first, build):
    """Building is enough to run the check, which raises if a right kernel fails it."""
    mac.entries.clear()
    with mac.asked_for(engine), _engines.planned(_ext.Plan(tile, counts_first)):
        build()
    return mac.entries != []


def every_tile(dtype, transpose=True, *, every=False):
    """Each tile once, since the engines share those that use no matrix instruction."""
    return {
        repr(tile): (engine, tile)
        for engine in ("nax", "simdgroup")
        for tile in targets.tiles(engine, dtype, transpose, every=every)
    }.values()


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_right_layers_pass_their_check(mac, rng, format):
    """Every format meets every tile. Types and activations take turns, so all pairs meet too."""
    start = FORMATS.index(format)
    for turn, (engine, tile) in enumerate(every_tile(mx.bfloat16), start):
        dtype, kind = DTYPES[turn % 3], KINDS[1:][(turn + start // 3) % len(KINDS[1:])]
        layer = problems.layer(rng, 4, 128, 128, (format,) * 3, dtype, bias=turn % 2 == 0)
        inputs = problems.routed(rng, 5, 2, 4, 128, dtype)
        build = partial(mlx_moe.expert_mlp, *inputs, **layer, activation=kind)
        assert passes_its_check(mac, engine, tile, turn % 2 == 1, build)


def training_step(
    rng, tokens, ranks, formats=(problems.AFFINE4,) * 3, dtype=mx.bfloat16, **options
):
    layer = problems.adapted(rng, problems.layer(rng, 4, 128, 64, formats, dtype), ranks)
    x, ids, weights = problems.routed(rng, tokens, 2, 4, 128, dtype)
    return partial(
        mx.grad(lambda x: mlx_moe.expert_mlp(x, ids, weights, **layer, **options).sum()), x
    )


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "tokens", "ranks", "format", "dtype", "kind"),
    [
        ("nax", 40, (8, 8, 8), problems.AFFINE4, mx.bfloat16, "swiglu"),
        ("simdgroup", 40, (0, 5, 16), problems.NVFP4, mx.float16, "relu"),
        ("simdgroup", 1, (4, 8, 0), problems.UNQUANTIZED, mx.bfloat16, "swiglu_oai"),
        ("simdgroup", 70, (0, 0, 0), problems.MXFP4, mx.bfloat16, "swiglu_capped"),
    ],
    ids=str,
)
def test_right_training_steps_pass_their_check(mac, rng, name, tokens, ranks, format, dtype, kind):
    with mac.asked_for(name):
        training_step(rng, tokens, ranks, (format,) * 3, dtype, activation=kind)()
    assert any("activation_gradient" in entry for entry in mac.entries)


@pytest.mark.long
@pytest.mark.parametrize(
    "edit",
    [
        Edit("matmul/lora.h", "(is_gate ? 0 : GateRank)", "0"),
        Edit("portable/dual.h", "sigmoid * (1.0f - sigmoid)", "sigmoid"),
        Edit("outer_sums.metal", "weight * given", "given"),
    ],
    ids=["up takes the gate's term", "a wrong slope", "no routing weight"],
)
def test_a_fault_in_a_training_step_is_found(mac, plant, rng, edit):
    plant(edit)
    with mac.asked_for("simdgroup"), pytest.raises(RuntimeError, match="differs from the CPU's"):
        training_step(rng, 1, (8, 8, 8))()


@pytest.mark.long
def test_the_tuners_candidates_pass_their_check(mac, rng):
    """One that failed would only be left out, and nobody would know."""
    layer, inputs = problems.layer(rng, 4, 512, 256), problems.routed(rng, 5, 2, 4, 512)
    tiles = every_tile(mx.bfloat16, every=True)
    checked = [
        passes_its_check(mac, engine, tile, False, partial(mlx_moe.expert_mlp, *inputs, **layer))
        for engine, tile in tiles
    ]
    # Tiles that differ only in what they learn at run time share their kernels.
    assert sum(checked) > len(every_tile(mx.bfloat16))


@pytest.mark.long
@pytest.mark.parametrize("format", DECODERS, ids=str)
@pytest.mark.parametrize("transpose", [True, False])
def test_right_matmuls_pass_their_check(mac, rng, format, transpose):
    tiles = every_tile(mx.bfloat16, transpose)
    for turn, (engine, tile) in enumerate(tiles, DECODERS.index(format)):
        dtype = DTYPES[turn % 3]
        arrays, options = problems.quantized(problems.weights(rng, (4, 128, 128), format, dtype))
        x, ids = problems.normal(rng, 9, 1, 128, dtype=dtype), problems.skewed_ids(rng, 9, 4)
        build = partial(mlx_moe.gather_qmm, x, *arrays, None, ids, transpose, **options)
        assert passes_its_check(mac, engine, tile, False, build)


@pytest.mark.parametrize(
    "dtype", [DTYPES[0], *(pytest.param(d, marks=pytest.mark.long) for d in DTYPES[1:])], ids=str
)
@pytest.mark.parametrize("tokens", [1, 40])
def test_right_unquantized_matmuls_pass_their_check(mac, rng, dtype, tokens):
    layer = problems.layer(rng, 4, 128, 64, (problems.UNQUANTIZED,) * 3, dtype)
    x, ids, weights = problems.routed(rng, tokens, 3, 4, 128, dtype)
    with mac.asked_for("nax"):
        for b in (layer["up"].weight.swapaxes(-1, -2), layer["down"].weight):
            mac.entries.clear()
            mlx_moe.gather_mm(x[:, None, None], b, None, ids)
            assert mac.entries
        mlx_moe.expert_mlp(x, ids, weights, **layer)


@pytest.mark.parametrize("name", ["nax", "simdgroup"])
def test_a_dense_matmul_is_checked_with_a_sort_too(mac, rng, name):
    made = problems.weights(rng, (40, 128))
    with mac.asked_for(name):
        mlx_moe.gather_qmm(problems.normal(rng, 70, 128), made.weight, made.scales, made.biases)
    assert all(any(name in entry for entry in mac.entries) for name in ("gemm", "sort_for_tiles"))


@pytest.mark.parametrize(
    "dtype", [DTYPES[0], *(pytest.param(d, marks=pytest.mark.long) for d in DTYPES[1:])], ids=str
)
def test_right_routing_kernels_pass_their_check(mac, rng, dtype):
    x = problems.normal(rng, 9, 16, dtype=dtype)
    with mac.asked_for("simdgroup"):
        ids, weights = mlx_moe.route(x, 2)
        routing = mlx_moe.sort_experts(ids, 16)
        mx.grad(lambda w: mlx_moe.unpermute(mlx_moe.permute(x, routing), routing, w).sum())(weights)
    names = {entry.partition("<")[0].removeprefix("moe::") for entry in mac.entries}
    assert names >= {"route", "sort_experts", "permute", "unpermute", "unpermute_gradient"}
