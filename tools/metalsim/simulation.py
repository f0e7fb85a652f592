"""Runs the ops of mlx_moe in the simulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from metalsim.machine import execute
from metalsim.records import Buffer, Launch, LaunchRecord, Options


@dataclass
class Run:
    launches: list[LaunchRecord] = field(default_factory=list)


@contextmanager
def simulate(engine: str, **options: Any) -> Iterator[Run]:
    """Ops built and evaluated inside run the Metal shaders of `engine`: "nax" or "simdgroup".

    The keywords are the fields of `Options`.
    """
    # The rest of metalsim works without the extension.
    from mlx_moe._engines import simulated

    chosen = Options(**options)
    run = Run()

    def carry_out(given: Any) -> None:
        buffers = [Buffer(b.address, b.nbytes, b.offset, b.is_output) for b in given.buffers]
        x, y, z = given.grid
        launch = Launch(
            given.name, given.entry, given.source, buffers, (x, y, z), given.threads, given.params
        )
        run.launches.append(execute(launch, chosen))

    with simulated(engine, carry_out):
        yield run
