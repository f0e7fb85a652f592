"""Runs a test in a process of its own, so that a crash or a hang fails that test alone."""

import functools
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

needs_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="needs /proc, and a cap on memory that the system enforces"
)


def run_alone(function, **arguments):
    name = function.__name__
    program = (
        f"import inspect; from {function.__module__} import {name};"
        f" inspect.unwrap({name})(**{arguments!r})"
    )
    return subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", program],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def isolated(test):
    @functools.wraps(test)
    def in_own_process(**arguments):
        done = run_alone(test, **arguments)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr

    return in_own_process


def mapped_and_resident_bytes():
    pages = Path("/proc/self/statm").read_text().split()
    return [int(count) * resource.getpagesize() for count in pages[:2]]


@contextmanager
def capped(kind, most):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def with_spare_memory(spare_bytes):
    return capped(resource.RLIMIT_AS, mapped_and_resident_bytes()[0] + spare_bytes)
