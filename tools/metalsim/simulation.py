"""Runs the ops of mlx_moe in the simulator."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from metalsim.machine import execute
from metalsim.records import Launch, LaunchRecord, Options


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
    with simulated(engine, lambda given: run.launches.append(execute(Launch.of(given), chosen))):
        yield run
