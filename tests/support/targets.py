"""The engines under test: this machine's own, the stock path, and the simulated Metal engines."""

import os
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import mlx.core as mx
import pytest

import mlx_moe
from mlx_moe import _engines, _ext

SIMULATED = ("sim:nax", "sim:simdgroup")


def names():
    gpus = [name for name in mlx_moe.engines() if name != "cpu"]
    return [*gpus, *(f"cpu:{name}" for name in _ext.instruction_sets()), "stock", *SIMULATED]


def kind_of(name):
    return name.removeprefix("sim:").partition(":")[0]


def tiles(name, dtype=mx.bfloat16, transpose=True, *, every=False):
    """The tiles that the planner picks, and then perhaps those that only a tuner does."""
    if kind_of(name) in ("cpu", "stock"):
        return [None]
    kind = _ext.EngineKind[kind_of(name)]
    return _ext.candidate_tiles(kind, dtype, transpose, defaults_only=not every)


def most_tiles(name, every):
    return max(len(tiles(name, dtype, every=every)) for dtype in (mx.bfloat16, mx.float32))


@dataclass
class Target:
    name: str
    run: object = None

    @property
    def kind(self):
        return kind_of(self.name)

    @property
    def is_simulated(self):
        return self.name in SIMULATED

    @property
    def on_gpu(self):
        return self.kind != "cpu" and not self.is_simulated and mx.default_device() == mx.gpu

    @property
    def stream(self):
        return mx.gpu if self.on_gpu else mx.cpu

    @property
    def has_tiles(self):
        return self.kind not in ("cpu", "stock")

    def needs_memory(self, gigabytes):
        info = mx.device_info(mx.gpu) if self.on_gpu else {}
        host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        # Two workers may each be in a large test.
        available = info.get("total_memory", info.get("max_recommended_working_set_size", host)) / 2
        if available < gigabytes * 2**30:
            pytest.skip(
                f"needs {gigabytes} GiB, and this machine has {available / 2**30:.0f} to spare"
            )


@dataclass
class ForcedTile:
    """One of an engine's tiles, by its place among those for a type and layout."""

    target: Target
    place: int
    every: bool

    def exists(self, dtype=mx.bfloat16, transpose=True):
        return self.place < len(tiles(self.target.name, dtype, transpose, every=self.every))

    def __call__(self, dtype=mx.bfloat16, transpose=True, **plan):
        if not self.exists(dtype, transpose):
            pytest.skip("this engine has fewer tiles for this type and layout")
        tile = tiles(self.target.name, dtype, transpose, every=self.every)[self.place]
        return nullcontext() if tile is None else _engines.planned(_ext.Plan(tile, **plan))

    def backward(self):
        """For the matmuls that have no transpose, after a projection that has one."""
        if not self.target.has_tiles or not self.exists(transpose=False):
            return self(transpose=False)
        first, down = (
            tiles(self.target.name, transpose=t, every=self.every) for t in (True, False)
        )
        return _engines.planned(_ext.Plan(first[self.place], down=down[self.place]))


@contextmanager
def entered(name):
    if name in SIMULATED:
        from metalsim import simulate

        with simulate(kind_of(name)) as run:
            yield Target(name, run)
    else:
        with mlx_moe.engine(name):
            yield Target(name)
