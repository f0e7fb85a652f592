"""The CPU engine, built without MLX: under sanitizers, for NEON, and its thread pool."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from support import sanitized as with_sanitizers

pytestmark = [pytest.mark.long, with_sanitizers.on_one_worker]

ARM_COMPILER = "aarch64-linux-gnu-g++"

needs_x86_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="needs x86-64 Linux"
)


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"{program} is not installed")


def run(*command, status=0, **environment):
    done = subprocess.run(
        command,
        check=False,
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def build(folder, flags, *options):
    require("cmake")
    run("cmake", "-S", Path(__file__).parent, "-B", folder, f"-DCMAKE_CXX_FLAGS={flags}", *options)
    run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    return folder


@pytest.fixture(scope="module")
def sanitized():
    require("cmake")
    return with_sanitizers.build()


def test_matmuls_under_sanitizers(sanitized):
    report = run(sanitized / "check_matmul", "1000", MLX_MOE_THREADS="3")
    assert report.startswith("1000 of 1000 cases passed")


def test_casts_under_sanitizers(sanitized):
    assert run(sanitized / "check_cast", MLX_MOE_THREADS="3") == "150 casts passed\n"


@needs_x86_linux
def test_neon_matmuls_and_casts(tmp_path):
    require(ARM_COMPILER, "qemu-aarch64")
    build(
        tmp_path,
        "-O2 -march=armv8.2-a+dotprod -static",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}",
    )
    report = run("qemu-aarch64", tmp_path / "check_matmul", "400")
    assert report == "400 of 400 cases passed on neon\n"
    assert run("qemu-aarch64", tmp_path / "check_cast") == "150 casts passed\n"


@needs_x86_linux
@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_wide_code_exports_only_its_entry(sanitized, name):
    """The linker may hand a shared inline function to callers on a processor that cannot run it."""
    require("nm")
    (compiled,) = sanitized.rglob(f"{name}.cpp.o")
    symbols = run("nm", "--defined-only", "--extern-only", "--demangle", compiled).splitlines()
    functions = [line.split(maxsplit=2)[2] for line in symbols if line.split()[1] in "TW"]
    assert [function.split("(")[0] for function in functions] == [f"moe::cpu::run_{name}"]


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_thread_pool(sanitized, threads):
    assert run(sanitized / "check_parallel", MLX_MOE_THREADS=str(threads)) == f"{threads} threads\n"


def test_thread_count_follows_affinity(sanitized):
    require("taskset")
    core = str(min(os.sched_getaffinity(0)))
    report = run("taskset", "-c", core, sanitized / "check_parallel", MLX_MOE_THREADS="")
    assert report == "1 threads\n"


@pytest.mark.parametrize("setting", ["0", "-2", "two", "2.5", "99999"])
def test_bad_thread_count_is_refused(sanitized, setting):
    report = run(sanitized / "check_parallel", status=2, MLX_MOE_THREADS=setting)
    assert f"MLX_MOE_THREADS is '{setting}'" in report
