"""The pool and its readers, built without MLX's library, under ThreadSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

pytestmark = [
    pytest.mark.long,
    pytest.mark.xdist_group("races"),
    pytest.mark.skipif(sys.platform != "linux", reason="uses GCC's ThreadSanitizer"),
]

CHECKOUT = Path(__file__).parents[2]
HEADERS = Path(mx.__file__).parent / "include"
COMPILER = ["g++", "-std=c++20", "-fsanitize=thread", f"-I{CHECKOUT}", f"-I{HEADERS}"]
POOL = (CHECKOUT / "csrc/cache/pool.cpp").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("races")
    sources = [Path(__file__).with_name("check_pool.cpp"), CHECKOUT / "csrc/cache/file.cpp"]
    subprocess.run([*COMPILER, "-c", *sources], cwd=folder, check=True)

    def build_and_run(pool, steps):
        (folder / "pool.cpp").write_text(pool)
        subprocess.run([*COMPILER, "pool.cpp", "check_pool.o", "file.o"], cwd=folder, check=True)
        # Older sanitizers do not start under the address randomisation of newer kernels.
        command = ["setarch", "-R", "./a.out", "experts", str(steps)]
        environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
        options = {"capture_output": True, "text": True, "timeout": 300}
        return subprocess.run(command, cwd=folder, env=environment, check=False, **options)

    return build_and_run


def test_thousands_of_steps_at_the_least_budget(run):
    done = run(POOL, 1000)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("0 wrong bytes") and int(done.stdout.split()[3]) > 4000


@pytest.mark.parametrize(
    ("right", "early"),
    [("  drain();\n", ""), ("size_t(own.capacity) ? 1 : 0", "size_t(own.capacity) ? 2 : 0")],
    ids=["between calls", "between groups"],
)
def test_a_planted_early_reuse_is_caught(run, right, early):
    assert POOL.count(right) == 1
    assert "ThreadSanitizer: data race" in run(POOL.replace(right, early), 1000).stderr
