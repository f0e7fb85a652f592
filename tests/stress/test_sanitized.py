"""The whole extension, built with AddressSanitizer and UBSan, under the fuzz and the op tests."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import sanitized
from support.sanitized import CHECKOUT

TESTS = (
    "stress/test_fuzz.py",
    *(f"ops/test_{name}.py" for name in ("bad_input", "graph", "gradients", "expert_mlp")),
    *(f"ops/test_{name}.py" for name in ("route", "sort", "permute", "lora", "backward")),
)


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


@pytest.mark.long
@sanitized.on_one_worker
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's sanitizer library")
def test_extension_under_sanitizers(tmp_path):
    shutil.copytree(CHECKOUT / "mlx_moe", tmp_path / "mlx_moe")
    subprocess.run(["cmake", "--install", sanitized.build(), "--prefix", tmp_path], check=True)

    environment = os.environ | {
        "PYTHONPATH": sysconfig.get_path("platlib"),
        # The sanitizer finds C++'s exceptions only if their library is loaded at the start.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        # Python frees little at exit. Another test watches for leaks.
        "ASAN_OPTIONS": "detect_leaks=0",
    }

    def run(*arguments):
        # In the environment's own Python, an editable install would win over the copy.
        command = [sys._base_executable, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout

    where = "from mlx_moe import _ext; print(_ext.__file__, *_ext.instruction_sets())"
    extension, *instruction_sets = run("-c", where).decode().split()
    assert Path(extension).is_relative_to(tmp_path)
    assert b"__asan_init" in Path(extension).read_bytes()
    files = [CHECKOUT / "tests" / name for name in TESTS]
    run("-m", "pytest", "--capture=sys", f"--engines=cpu:{instruction_sets[0]}", *files)
