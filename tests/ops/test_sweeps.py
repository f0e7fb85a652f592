"""Every pair of format, type, activation and tile."""

import itertools

import pytest
from support import problems
from support.accuracy import check_layer, check_matmul
from support.problems import DTYPES, FORMATS

from mlx_moe import Activation

pytestmark = pytest.mark.long

ACTIVATIONS = [
    Activation("swiglu"),
    Activation("swiglu_oai"),
    Activation("swiglu_capped", limit=1.0),
    Activation("geglu"),
    Activation("situ", linear_beta=2.0),
    Activation("relu2"),
]


def paired(format, tile):
    """The types and activations that one format meets on one tile.

    Across the tiles, which number three or more for a shader, a format meets them all. Across the
    formats, so does each tile, and each type meets each activation.
    """
    place = FORMATS.index(format)
    turns = range(len(ACTIVATIONS)) if tile is None else (2 * tile, 2 * tile + 1)
    return [(DTYPES[(place // 6 + turn) % 3], ACTIVATIONS[(place + turn) % 6]) for turn in turns]


@pytest.fixture
def affordable(engine, format):
    if engine.is_simulated and format.bits != 4 and format.group > 32:
        pytest.skip("the simulator is slow to compile, so it meets larger groups only with 4 bits")


def test_the_sweep_has_every_pair():
    tiles = range(3)
    cases = [(f, r, *pair) for f in FORMATS for r in tiles for pair in paired(f, r)]
    factors = (FORMATS, tiles, DTYPES, ACTIVATIONS)
    for a, b in itertools.combinations(range(4), 2):
        met = {(str(case[a]), str(case[b])) for case in cases}
        assert len(met) == len(factors[a]) * len(factors[b])


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_layer(affordable, engine, tile, rng, format):
    k = 256 + format.group
    for dtype, activation in paired(format, tile.place if engine.has_tiles else None):
        if not tile.exists(dtype):
            continue
        layer = problems.layer(rng, 3, k, k, (format,) * 3, dtype, bias=True)
        with tile(dtype):
            inputs = problems.routed(rng, 75, 2, 3, k, dtype)
            check_layer(engine, *inputs, **layer, activation=activation)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_untransposed_matmul(affordable, engine, tile, rng, format):
    dtype = DTYPES[(FORMATS.index(format) + tile.place) % 3]
    made = problems.weights(rng, (3, 75, 128 + format.group), format, dtype)
    x, ids = problems.normal(rng, 150, 1, 75, dtype=dtype), problems.skewed_ids(rng, 150, 3)
    with tile(dtype, transpose=False):
        check_matmul(engine, x, made, None, ids, transpose=False)
