"""One build with AddressSanitizer and UBSan, of the extension and the CPU engine's own checks."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
FLAGS = "-Og -fsanitize=address,undefined -fno-sanitize-recover=all"

# It takes minutes, so one worker takes all the tests that need it.
on_one_worker = pytest.mark.xdist_group("sanitized")


@functools.cache
def build():
    folder = CHECKOUT / "build/sanitized"
    settings = [f"-DCMAKE_CXX_FLAGS={FLAGS}", f"-DPython_EXECUTABLE={sys.executable}"]
    if sys.platform == "linux":
        settings += ["-DCMAKE_CXX_COMPILER=g++", "-DWITH_EXTENSION=ON"]
    subprocess.run(["cmake", "-S", CHECKOUT / "tests/cpu", "-B", folder, *settings], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", str(os.cpu_count())], check=True)
    return folder
