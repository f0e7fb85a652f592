"""The ways to run an expert layer, by name."""

import functools
from dataclasses import replace

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._engines import Path

Chain = tuple[Path, ...]


@functools.cache
def candidates(chain: Chain, dtype: mx.Dtype) -> dict[str, Chain]:
    """Each engine of `chain` with the chooser's tiles, each of its tiles, and stock.

    A name is the engine's, then perhaps "/" and a tile. Each candidate falls back on the rest of
    the chain. The first is what runs without tuning.
    """
    found = {path.name: chain[index:] for index, path in enumerate(chain)}
    found.setdefault("stock", (Path("stock"),))
    for path in chain:
        if path.name in ("cpu", "stock"):
            continue
        tiles = _ext.candidate_tiles(_ext.EngineKind[path.name], dtype, True)
        for tile in tiles:
            # Engines share the tiles for few tokens.
            if any(name.endswith(f"/{tile}") for name in found):
                continue
            for counts_first in (False, True) if tile.bm > 16 else (False,):
                forced = replace(path, plan=_ext.Plan(tile, counts_first))
                name = f"{path.name}/{tile}{'+count' if counts_first else ''}"
                found[name] = (forced, *found[path.name])
    return found


def engine_of(name: str) -> str:
    return name.partition("/")[0]
