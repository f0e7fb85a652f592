"""The state that the machine has to be in for its timings to hold later."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx

from mlx_moe import _ext

_SPIN_SECONDS = 0.02
_QUIET_SHARE = 0.8
_ATTEMPTS = 3


class Busy(Exception):
    """Other processes hold the cores, which stalls our threads more than stock's one."""


def _share_of_a_core(_: int) -> float:
    block = bytes(2**18)
    start, used = time.perf_counter(), time.thread_time()
    while (elapsed := time.perf_counter() - start) < _SPIN_SECONDS:
        hashlib.sha256(block)  # It lets other Python threads run.
    return (time.thread_time() - used) / elapsed


def require_quiet() -> None:
    # A GPU needs one thread to build the graph, and one to feed it.
    threads = min(2 if _ext.is_on_gpu(None) else _ext.thread_count(), os.cpu_count() or 1)
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(_ATTEMPTS):
            share = sum(pool.map(_share_of_a_core, range(threads))) / threads
            if share >= _QUIET_SHARE:
                return
    raise Busy(f"other processes leave the tuner {share:.0%} of the cores that it needs")


@contextlib.contextmanager
def wired() -> Iterator[None]:
    """Keeps the weights resident on a Mac, as mlx-lm does while it generates."""
    limit = mx.device_info().get("max_recommended_working_set_size")
    if limit is None:
        yield
        return
    earlier = mx.set_wired_limit(int(limit))
    try:
        yield
    finally:
        mx.synchronize()
        mx.set_wired_limit(earlier)
