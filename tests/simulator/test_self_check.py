"""A kernel that fails its check at first use gives one warning, and the next path takes over."""

import warnings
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

from .planting import Edit

# Each fault, in one engine's file or in the epilogue that both share.
NAX, SIMDGROUP, SHARED = "engines/nax.h", "engines/simdgroup.h", "matmul/tile.h"
NAX_IS_WRONG = Edit(NAX, "strips[i].frag_at(0, j)[e + 1]", "strips[i].frag_at(0, j)[e]")
SIMDGROUP_IS_WRONG = Edit(SIMDGROUP, "two[1]", "two[0]")


def broken(file):
    return Edit(file, "namespace moe {", "namespace moe { not Metal")


class Mac:
    """Stands in for a GPU, and keeps the entry points that it has run."""

    def __init__(self):
        self.entries = []
        self.nax_threads = 1024

    def __call__(self, given):
        if "NaxEngine" in given.entry and given.threads > self.nax_threads:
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
        return "nax" if "NaxEngine" in entries else "simdgroup" if entries else "stock"


@pytest.fixture
def mac(monkeypatch):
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
def product(rng):
    """A product large enough for tiles, as a function of the module that computes it."""
    arrays, options = problems.quantized(problems.weights(rng, (3, 40, 128)))
    x, ids = problems.normal(rng, 60, 1, 128), problems.skewed_ids(rng, 60, 3)
    return lambda module=mlx_moe, x=x: module.gather_qmm(x, *arrays, None, ids, **options)


def assert_right(y, product):
    assert_close(reference.to_numpy(y), product(reference), mx.bfloat16, targets.Target("sim:nax"))


@contextmanager
def warnings_seen():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        yield seen


def test_sound_kernels_are_checked_once_and_in_silence(mac, product):
    with mac.choosing(), warnings_seen() as seen:
        y = product()
        assert any("NaxEngine" in entry for entry in mac.entries)
        mac.entries.clear()
        product()
        assert mac.entries == []
        assert mac.path_of(product) == "nax"
        assert_right(y, product)
    assert seen == []


@pytest.mark.parametrize(
    ("edits", "reasons", "path"),
    [
        ([broken(NAX)], ["does not compile"], "simdgroup"),
        ([NAX_IS_WRONG], ["differs from the CPU's"], "simdgroup"),
        ([broken(NAX), SIMDGROUP_IS_WRONG], ["does not compile", "differs"], "stock"),
        ([broken("sort.metal")], ["does not compile"], "stock"),
        ([Edit(SHARED, "row >= rows", "row >= rows - 1")], None, "stock"),
    ],
    ids=["nax broken", "nax wrong", "both fail", "shared kernel broken", "last row missing"],
)
def test_each_failure_warns_once_and_falls_back(mac, plant, product, edits, reasons, path):
    plant(*edits)
    with mac.choosing(), warnings_seen() as seen:
        assert_right(product(), product)
        first = len(seen)
        assert mac.path_of(product) == path
    assert len(seen) == first >= 1
    assert all(warning.category is RuntimeWarning for warning in seen)
    for warning, reason in zip(seen, reasons or [], strict=bool(reasons)):
        assert reason in str(warning.message)


def test_kernel_over_its_thread_limit_falls_back(mac, product):
    mac.nax_threads = 64
    with mac.choosing(), pytest.warns(RuntimeWarning, match="nax engine.*64 threads") as seen:
        assert_right(product(), product)
        assert mac.path_of(product) == "simdgroup"
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("name", "edit", "reason"),
    [("nax", broken(NAX), "does not compile"), ("simdgroup", SIMDGROUP_IS_WRONG, "differs")],
)
def test_engine_asked_for_by_name_raises_every_time(mac, plant, product, name, edit, reason):
    plant(edit)
    with mac.asked_for(name):
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"on the {name} engine: .*{reason}"):
                product()


@pytest.mark.parametrize("transform", [mx.compile, mx.grad], ids=["compile", "grad"])
def test_first_use_can_be_inside_a_transform(mac, plant, product, rng, transform):
    plant(NAX_IS_WRONG)
    x = problems.normal(rng, 60, 1, 128)

    def total(x):
        return product(x=x).astype(mx.float32).square().sum()

    with mac.choosing(), pytest.warns(RuntimeWarning, match="differs"):
        got = reference.to_numpy(transform(total)(x)).reshape(1, -1)
    with mlx_moe.engine("cpu"):
        expected = reference.to_numpy(transform(total)(x)).reshape(1, -1)
    assert_close(got, expected, mx.bfloat16, targets.Target("sim:nax"))


def passes_its_check(mac, engine, tile, counts_first, build):
    """Building is enough to run the check, which raises if a right kernel fails it."""
    mac.entries.clear()
    with mac.asked_for(engine), _engines.planned(_ext.Plan(tile, counts_first)):
        build()
    return mac.entries != []


def every_tile(dtype, transpose=True):
    """Each tile once, since the engines share those that use no matrix instruction."""
    return {
        repr(tile): (engine, tile)
        for engine in ("nax", "simdgroup")
        for tile in targets.tiles(engine, dtype, transpose)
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


@pytest.mark.long
@pytest.mark.parametrize("format", DECODERS, ids=str)
@pytest.mark.parametrize("transpose", [True, False])
def test_right_products_pass_their_check(mac, rng, format, transpose):
    tiles = every_tile(mx.bfloat16, transpose)
    for turn, (engine, tile) in enumerate(tiles, DECODERS.index(format)):
        dtype = DTYPES[turn % 3]
        arrays, options = problems.quantized(problems.weights(rng, (4, 128, 128), format, dtype))
        x, ids = problems.normal(rng, 9, 1, 128, dtype=dtype), problems.skewed_ids(rng, 9, 4)
        build = partial(mlx_moe.gather_qmm, x, *arrays, None, ids, transpose, **options)
        assert passes_its_check(mac, engine, tile, False, build)


@pytest.mark.parametrize("name", ["nax", "simdgroup"])
def test_a_dense_matmul_is_checked_with_a_sort_too(mac, rng, name):
    made = problems.weights(rng, (40, 128))
    with mac.asked_for(name):
        mlx_moe.gather_qmm(problems.normal(rng, 70, 128), made.weight, made.scales, made.biases)
    assert all(any(name in entry for entry in mac.entries) for name in ("gemm", "sort_for_tiles"))


def test_right_sort_passes_its_check(mac, rng):
    with mac.asked_for("simdgroup"):
        mlx_moe.sort_experts(problems.skewed_ids(rng, (9, 2), 4), 4)
    assert any("sort_experts" in entry for entry in mac.entries)
