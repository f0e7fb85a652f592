"""What goes into a simulated launch, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int, int]


@dataclass(frozen=True)
class Buffer:
    """Host memory that a launch binds. `offset` is its distance from the start of its allocation,
    which is taken to be aligned to 256 bytes. An output starts unwritten and must end written."""

    address: int
    nbytes: int
    offset: int = 0
    is_output: bool = False
    owner: object = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, array: NDArray[Any], *, is_output: bool = False, offset: int = 0) -> "Buffer":
        if not array.flags.c_contiguous:
            raise ValueError("a buffer needs a contiguous array")
        return cls(array.ctypes.data, array.nbytes, offset, is_output, array)

    @classmethod
    def of_bytes(cls, data: bytes) -> "Buffer":
        return cls.of(np.frombuffer(data, np.uint8))


@dataclass(frozen=True)
class Launch:
    """One dispatch of the kernel `entry`, a name or template-id in `source`.

    `buffers` are bound from index 0, with None for a gap, and `params` after them. `grid` counts
    threadgroups. `constants` are function constants, by index.
    """

    name: str
    entry: str
    source: str = field(repr=False)
    buffers: Sequence[Buffer | None]
    grid: Size
    threads: int | Size
    params: bytes = b""
    constants: Mapping[int, int] = field(default_factory=dict)
    newest_version: int = 410
    """The newest Metal that the source must suit, as __METAL_VERSION__ counts it."""
    barriers_must_match: bool = True
    """Metal's specification has all threads meet at the same threadgroup barrier. Apple's GPUs also
    let SIMD groups meet at different ones, and MLX's NAX shaders rely on it."""

    @classmethod
    def of(cls, given: Any) -> "Launch":
        """From the record that mlx_moe hands to its launch hook."""
        buffers = [Buffer(b.address, b.nbytes, b.offset, b.is_output) for b in given.buffers]
        x, y, z = given.grid
        grid = (x, y, z)
        return cls(
            given.name, given.entry, given.source, buffers, grid, given.threads, given.params
        )


@dataclass(frozen=True)
class Options:
    """The defaults are no kinder than an Apple GPU."""

    flush_subnormals: bool = True
    """Treat float32 and bfloat16 subnormals as zero in arithmetic."""
    tf32: bool = True
    """Cut the float32 operands of NAX to ten bits of mantissa."""
    seed: int = 0
    """Chooses the order of threadgroups, SIMD groups and lanes."""
    checks: bool = True
    """Look for races and reads of unwritten memory. The other checks always run."""


@dataclass(frozen=True)
class LaunchRecord:
    """What a launch did. The byte counts sum every thread's accesses to device memory as the source
    spells them, before any cache. A load that repeats the thread's last one counts once."""

    name: str
    entry: str
    grid: Size
    threads: int
    threadgroup_bytes: int
    loads: Mapping[str, int]
    """Bytes, by the name of the kernel's parameter."""
    bytes_stored: int
    matrix_instructions: int
    """Per SIMD group: 8 x 8 x 8 on the simdgroup engine, and 16 x 32 x 16 on NAX."""

    @property
    def bytes_loaded(self) -> int:
        return sum(self.loads.values())
