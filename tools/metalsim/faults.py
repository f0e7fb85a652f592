"""Puts a fault that the core reports into words."""

from collections.abc import Mapping

from metalsim.core import FaultKind, Job
from metalsim.errors import ShaderFault, quote_line
from metalsim.records import Launch

_WORDS = {
    FaultKind.OUT_OF_BOUNDS: "out of bounds: {thread} {access}",
    FaultKind.MISALIGNED: "misaligned access: {thread} {access}",
    FaultKind.READ_ONLY: "write to an input: {thread} {access}",
    FaultKind.UNWRITTEN_READ: "read of unwritten memory: {thread} {access}",
    FaultKind.UNWRITTEN_OUTPUT: "unwritten output: no thread wrote {place}",
    FaultKind.RACE: "race: {thread} {access}, with no barrier since thread {other} used it",
    FaultKind.THREADGROUP_RACE: "race: {thread} {access}, which another threadgroup wrote",
    FaultKind.DIVERGENT_BARRIER: "divergent barrier: {thread} reaches it, thread {other} does not",
    FaultKind.DIVERGENT_SIMD: (
        "divergent SIMD operation: {thread} reaches it, thread {other} does not"
    ),
    FaultKind.ABSENT_LANE: "absent lane: the SIMD group of {thread} has no lane {other}",
    FaultKind.BAD_INDEX: "out of bounds: {thread} indexes past the end of an array",
    FaultKind.BAD_DIVISION: "integer division by zero in {thread}",
    FaultKind.BAD_SHIFT: "shift by a negative amount or by the type's width or more in {thread}",
    FaultKind.MISSING_RETURN: "{thread} leaves a function without returning a value",
    FaultKind.CAPACITY: "a threadgroup has more barriers or output than metalsim can track",
}


def describe(job: Job, launch: Launch, region_names: Mapping[int, str]) -> ShaderFault:
    fault = job.fault
    number = fault.address >> 56
    place = f"address {fault.address:#x}, which is in no buffer"
    if number in region_names:
        region = job.regions[number]
        place = (
            f"byte {fault.address - region.base} of {region_names[number]} ({region.size} bytes)"
        )
    words = _WORDS[FaultKind(fault.kind)].format(
        thread=f"thread {fault.thread} of threadgroup {tuple(fault.group)}",
        other=fault.other_thread,
        access=f"{'writes' if fault.is_store else 'reads'} {fault.size} bytes at {place}",
        place=place,
    )
    return ShaderFault(f"{launch.name}: {words}{quote_line(launch.source, fault.line)}")
