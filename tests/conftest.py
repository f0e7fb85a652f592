"""One suite for every engine.

A test that takes `engine` runs once on each. One that takes `tile` as well runs once on each tile
of each, whatever the chooser would have picked for its sizes.
"""

import zlib

import mlx.core as mx
import numpy as np
import pytest
from support import targets


def pytest_addoption(parser):
    parser.addoption("--engines", help=f"comma-separated, out of {', '.join(targets.names())}")


def pytest_generate_tests(metafunc):
    if "engine" not in metafunc.fixturenames:
        return
    wanted = metafunc.config.getoption("--engines")
    names = wanted.split(",") if wanted else targets.names()
    if unknown := set(names) - set(targets.names()):
        raise pytest.UsageError(f"this machine has no engine {', '.join(unknown)}")
    if "tile" not in metafunc.fixturenames:
        metafunc.parametrize("engine", names, indirect=True)
        return
    pairs = [(name, rung) for name in names for rung in range(targets.most_tiles(name))]
    metafunc.parametrize(("engine", "tile"), pairs, indirect=True)


@pytest.fixture
def engine(request):
    with targets.entered(request.param) as target:
        yield target


@pytest.fixture
def tile(request, engine):
    """Call it with the problem's type and layout, for a block in which that tile is forced."""
    return targets.Rung(engine, request.param)


@pytest.fixture(autouse=True)
def rng(request):
    seed = zlib.crc32(request.node.name.encode())
    mx.random.seed(seed)
    return np.random.default_rng(seed)
