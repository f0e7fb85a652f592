"""One suite for every engine.

A test that takes `engine` runs once on each. One that takes `tile` as well runs once on each tile
that the planner has for each, whatever it would have picked for these sizes. With `--every-tile`,
or the mark `every_tile`, it also runs on those that only a tuner picks.
"""

import zlib

import mlx.core as mx
import numpy as np
import pytest
from support import targets

LONG_MARKS = {"stock": "long_if_stock", **dict.fromkeys(targets.SIMULATED, "long_if_simulated")}


def pytest_addoption(parser):
    parser.addoption("--engines", help=f"comma-separated, out of {', '.join(targets.names())}")
    parser.addoption("--every-tile", action="store_true", help="the tuner's candidates too")


def wants_every_tile(node):
    return node.config.getoption("--every-tile") or bool(node.get_closest_marker("every_tile"))


def pytest_generate_tests(metafunc):
    if "engine" not in metafunc.fixturenames:
        return
    wanted = metafunc.config.getoption("--engines")
    names = wanted.split(",") if wanted else targets.names()
    if unknown := set(names) - set(targets.names()):
        raise pytest.UsageError(f"this machine has no engine {', '.join(unknown)}")

    def case(name, *others):
        mark = LONG_MARKS.get(name)
        is_long = mark and metafunc.definition.get_closest_marker(mark)
        return pytest.param(name, *others, marks=[pytest.mark.long] if is_long else [])

    if "tile" not in metafunc.fixturenames:
        metafunc.parametrize("engine", [case(name) for name in names], indirect=True)
        return
    every = wants_every_tile(metafunc.definition)
    pairs = [
        case(name, place) for name in names for place in range(targets.most_tiles(name, every))
    ]
    metafunc.parametrize(("engine", "tile"), pairs, indirect=True)


@pytest.fixture
def engine(request):
    with targets.entered(request.param) as target:
        yield target


@pytest.fixture
def tile(request, engine):
    """Call it with the problem's type and layout, for a block in which that tile is forced."""
    return targets.ForcedTile(engine, request.param, wants_every_tile(request.node))


@pytest.fixture(autouse=True)
def rng(request):
    seed = zlib.crc32(request.node.name.encode())
    mx.random.seed(seed)
    return np.random.default_rng(seed)
