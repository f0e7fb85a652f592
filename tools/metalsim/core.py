"""Builds and loads the core, and mirrors the structs of core/state.h."""

import ctypes
import enum
from ctypes import c_uint64
from functools import cache

from metalsim.toolchain import CORE_FLAGS, CORE_SOURCE, build_shared, cached

MAX_THREADS = 1024
STACK_BYTES = 128 << 10
STAMP_BYTES = 4
LINE_BYTES = 64


class FaultKind(enum.IntEnum):
    NONE = 0
    OUT_OF_BOUNDS = enum.auto()
    MISALIGNED = enum.auto()
    READ_ONLY = enum.auto()
    UNWRITTEN_READ = enum.auto()
    UNWRITTEN_OUTPUT = enum.auto()
    RACE = enum.auto()
    THREADGROUP_RACE = enum.auto()
    DIVERGENT_BARRIER = enum.auto()
    DIVERGENT_SIMD = enum.auto()
    ABSENT_LANE = enum.auto()
    BAD_INDEX = enum.auto()
    BAD_DIVISION = enum.auto()
    BAD_SHIFT = enum.auto()
    MISSING_RETURN = enum.auto()
    CAPACITY = enum.auto()


def _words(names: str) -> list[tuple[str, type[c_uint64]]]:
    return [(name, c_uint64) for name in names.split()]


class Region(ctypes.Structure):
    _fields_ = _words(
        "base size host writers readers finished lines bytes_loaded last_load last_loader"
    )


class Fault(ctypes.Structure):
    _fields_ = (
        *_words("kind line"),
        ("group", c_uint64 * 3),
        *_words("thread other_thread address size is_store"),
    )


class Job(ctypes.Structure):
    _fields_ = (
        ("entry", c_uint64),
        ("grid", c_uint64 * 3),
        ("threads", c_uint64 * 3),
        *_words("seed check_races flush_subnormals tf32 barriers_must_match"),
        *_words("stacks line_pool line_pool_bytes"),
        *_words("threadgroup_stamps threadgroup_stamp_count"),
        *_words("bytes_stored matrix_instructions"),
        ("fault", Fault),
        ("regions", Region * 256),
    )


@cache
def load_core() -> ctypes.CDLL:
    folder = cached("core", "", lambda f: build_shared(f / "core.so", *CORE_FLAGS, CORE_SOURCE))
    # Globally, because kernels bind to its hooks.
    return ctypes.CDLL(str(folder / "core.so"), ctypes.RTLD_GLOBAL)
