"""Carries out one launch: checks it against Metal's limits, lays out its memory and runs it."""

import ctypes
import math
import mmap
import threading
from functools import cache

import numpy as np

from metalsim import core, faults
from metalsim.compiler import Kernel, Specialisation, compile_kernel
from metalsim.errors import RuleError, ShaderFault, SimulatorError
from metalsim.instrument import FIRST_VARIABLE_REGION, region_address
from metalsim.lowering import BUFFER_SLOTS
from metalsim.records import Buffer, Launch, LaunchRecord, Options, Size

_MAX_THREADGROUP_BYTES = 32 << 10
_MAX_INLINE_BYTES = 4 << 10
_LINE_POOL_BYTES = 1 << 30
_DEFAULTS = Options()

# The core has one set of fibers.
_core_in_use = threading.Lock()


class _Zeros:
    """Zeroed memory that costs nothing until it is touched."""

    def __init__(self, nbytes: int) -> None:
        self._pages = np.frombuffer(mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE), np.uint8)
        self.address: int = self._pages.ctypes.data


@cache
def _workspace() -> tuple[_Zeros, _Zeros]:
    """Stacks for the threads and the scheduler, and the pool of stamps for outputs."""
    return _Zeros((core.MAX_THREADS + 1) * core.STACK_BYTES), _Zeros(_LINE_POOL_BYTES)


@cache
def _load(wanted: Specialisation) -> tuple[Kernel, int]:
    core.load_core()
    kernel = compile_kernel(wanted)
    try:
        library = ctypes.CDLL(str(kernel.library))
    except OSError as error:
        raise SimulatorError(
            f"{wanted.entry} calls a function that is not simulated: {error}"
        ) from None
    return kernel, ctypes.c_uint64.from_buffer(library.metalsim_entry).value


def execute(launch: Launch, options: Options = _DEFAULTS) -> LaunchRecord:
    """Runs a launch on the CPU. Raises RuleError or ShaderFault if its shader is at fault."""
    constants = tuple(sorted(launch.constants.items()))
    wanted = Specialisation(launch.source, launch.entry, constants, launch.newest_version)
    try:
        kernel, entry = _load(wanted)
    except RuleError as error:
        raise RuleError(f"{launch.name}: {error}") from None
    threads = (launch.threads, 1, 1) if isinstance(launch.threads, int) else launch.threads
    buffers = [*launch.buffers, *([Buffer.of_bytes(launch.params)] if launch.params else [])]
    if reason := _broken_limit(launch, kernel, threads, buffers):
        raise ShaderFault(f"{launch.name}: {reason}")

    with _core_in_use:
        job = core.Job.in_dll(core.load_core(), "metalsim_job")
        ctypes.memset(ctypes.byref(job), 0, ctypes.sizeof(job))
        job.entry, job.grid, job.threads = entry, tuple(launch.grid), tuple(threads)
        job.seed, job.check_races = options.seed, options.checks
        job.flush_subnormals, job.tf32 = options.flush_subnormals, options.tf32
        job.barriers_must_match = launch.barriers_must_match
        job.stacks, job.line_pool = (memory.address for memory in _workspace())
        job.line_pool_bytes = _LINE_POOL_BYTES
        shadows = [*_bind_buffers(job, buffers), *_bind_variables(job, kernel)]
        core.load_core().metalsim_run()
        del shadows
        if job.fault.kind:
            raise faults.describe(job, launch, _region_names(kernel))
        return LaunchRecord(
            name=launch.name,
            entry=launch.entry,
            grid=launch.grid,
            threads=math.prod(threads),
            threadgroup_bytes=_threadgroup_bytes(kernel),
            loads={
                name: job.regions[index + 1].bytes_loaded
                for index, name in kernel.buffer_names.items()
            },
            bytes_stored=job.bytes_stored,
            matrix_instructions=job.matrix_instructions,
        )


def _threadgroup_bytes(kernel: Kernel) -> int:
    # Metal allots threadgroup memory in multiples of 16 bytes.
    return sum(-(-variable.size // 16) * 16 for variable in kernel.variables)


def _broken_limit(
    launch: Launch, kernel: Kernel, threads: Size, buffers: list[Buffer | None]
) -> str | None:
    if not 1 <= math.prod(threads) <= core.MAX_THREADS or min(threads) < 1:
        return f"{threads} threads per threadgroup, where Metal allows 1 to {core.MAX_THREADS}"
    if not all(
        0 < groups * size < 2**32 for groups, size in zip(launch.grid, threads, strict=True)
    ):
        return f"the grid {launch.grid} is empty, or too large for a thread's 32-bit position"
    if (used := _threadgroup_bytes(kernel)) > _MAX_THREADGROUP_BYTES:
        return f"{used} bytes of threadgroup memory, where Metal allows {_MAX_THREADGROUP_BYTES}"
    if len(buffers) > BUFFER_SLOTS:
        return f"{len(buffers)} buffers, where Metal allows {BUFFER_SLOTS}"
    if len(launch.params) > _MAX_INLINE_BYTES:
        return f"{len(launch.params)} bytes of parameters, where Metal allows {_MAX_INLINE_BYTES}"
    for index, name in kernel.buffer_names.items():
        if index >= len(buffers) or buffers[index] is None:
            return f"nothing is bound to buffer {index} `{name}`"
    return None


def _bind_buffers(job: core.Job, buffers: list[Buffer | None]) -> list[_Zeros]:
    shadows = []
    for index, buffer in enumerate(buffers):
        if buffer is None:
            continue
        region = job.regions[index + 1]
        region.base = region_address(index + 1, buffer.offset)
        region.size, region.host = buffer.nbytes, buffer.address
        if buffer.is_output:
            lines = buffer.nbytes // core.LINE_BYTES + 1
            shadows.append(_Zeros(lines * (8 + 4)))
            region.finished, region.lines = shadows[-1].address, shadows[-1].address + lines * 8
    return shadows


def _bind_variables(job: core.Job, kernel: Kernel) -> list[_Zeros]:
    total = sum(variable.size for variable in kernel.variables)
    values, stamps = _Zeros(total), _Zeros(2 * total * core.STAMP_BYTES)
    job.threadgroup_stamps, job.threadgroup_stamp_count = stamps.address, 2 * total
    start = 0
    for number, variable in enumerate(kernel.variables, FIRST_VARIABLE_REGION):
        region = job.regions[number]
        region.base, region.size = variable.address, variable.size
        region.host = values.address + start
        region.writers = stamps.address + start * core.STAMP_BYTES
        region.readers = region.writers + total * core.STAMP_BYTES
        start += variable.size
    return [values, stamps]


def _region_names(kernel: Kernel) -> dict[int, str]:
    names = {index + 1: f"buffer {index} `{name}`" for index, name in kernel.buffer_names.items()}
    for number, variable in enumerate(kernel.variables, FIRST_VARIABLE_REGION):
        names[number] = f"threadgroup variable `{variable.name}`"
    return names
