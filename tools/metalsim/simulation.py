"""Runs the ops of mlx_moe in the simulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from metalsim.commits import CommandBuffers
from metalsim.machine import execute
from metalsim.records import Launch, LaunchRecord, Options


@dataclass
class Run:
    launches: list[LaunchRecord] = field(default_factory=list)
    command_buffers: CommandBuffers = field(default_factory=CommandBuffers)


@contextmanager
def simulate(engine: str, **options: Any) -> Iterator[Run]:
    """Ops built and evaluated inside run the Metal shaders of `engine`: "nax" or "simdgroup".

    The keywords are the fields of `Options`. Inside, MLX's own operations run on the CPU too.
    """
    # The rest of metalsim works without the extension.
    import mlx.core as mx

    from mlx_moe._engines import simulated

    chosen = Options(**options)
    run = Run()

    def hook(given: Any) -> None:
        run.launches.append(execute(Launch.of(given), chosen))
        run.command_buffers.add(given)

    with mx.stream(mx.cpu), simulated(engine, hook):
        yield run
