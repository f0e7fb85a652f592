"""The ways to run an expert layer, by name.

A name is an engine's, for the planner's own tiles. It may go on with "/" and a tile, "," and
another for down, and "+count" for the sort in two launches.
"""

import functools
from dataclasses import replace

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._engines import Path

Chain = tuple[Path, ...]


class Space:
    """Every candidate falls back on the rest of the chain."""

    def __init__(self, chain: Chain, dtype: mx.Dtype) -> None:
        # The first is what runs without tuning.
        self.engines = {path.name: chain[index:] for index, path in enumerate(chain)}
        self.engines.setdefault("stock", (Path("stock"),))
        self.default = chain[0].name
        # Where the planner keeps a token's bits the same in small batches, so must a winner.
        self.is_invariant = self.default != "cuda"
        self.tiles: dict[str, _ext.Tile] = {}
        self._owners: dict[str, str] = {}
        for path in chain:
            if path.name not in ("cpu", "stock"):
                for tile in _ext.candidate_tiles(_ext.EngineKind[path.name], dtype, True):
                    self.tiles.setdefault(str(tile), tile)
                    self._owners.setdefault(str(tile), path.name)
        self.paths = functools.cache(self._paths)

    def name(self, first: str, down: str | None = None) -> str:
        owners = self._owners[first], self._owners[down or first]
        engine = next(name for name in self.engines if name in owners)
        return f"{engine}/{first}" + (f",{down}" if down not in (None, first) else "")

    def _paths(self, name: str) -> Chain:
        chain = self.engines[engine_of(name)]
        if name == engine_of(name):
            return chain
        first, down = (self.tiles[tile] for tile in tiles_of(name))
        plan = _ext.Plan(first, name.endswith("+count"), down=down)
        return (replace(chain[0], plan=plan), *chain)

    def __contains__(self, name: object) -> bool:
        try:
            return isinstance(name, str) and bool(self.paths(name))
        except KeyError:
            return False


space_for = functools.cache(Space)


def engine_of(name: str) -> str:
    return name.partition("/")[0]


def tiles_of(name: str) -> tuple[str, str]:
    """For gate and up, and for down."""
    first, _, down = name.partition("/")[2].removesuffix("+count").partition(",")
    return first, down or first
