"""Each way to install, in a clean environment outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

# One worker takes them all, so that the wheel is built once.
pytestmark = [pytest.mark.long, pytest.mark.xdist_group("install")]

CHECKOUT = Path(__file__).parents[2]
STALE = ("mlx_moe/shaders/metal/stale.metal", "mlx_moe/_ext.stale.so", "build/stale.o")


def run(*command, cwd, status=0):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "MLX_MOE"))}
    done = subprocess.run(command, cwd=cwd, env=clean, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stderr if status else done.stdout


class Environment:
    def __init__(self, folder):
        self.folder = folder
        run(sys.executable, "-m", "venv", folder, cwd=folder)

    def run(self, program, *arguments, status=0):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, status=status)

    def install(self, url, extras="[cpu]"):
        self.run("pip", "install", f"mlx-moe-kernels{extras} @ {url}")

    def check_compare(self):
        report = json.loads(self.run("mlx-moe", "compare", "--json", "--tokens", "1"))
        assert {"cpu", "stock MLX"} <= {row["engine"] for row in report["results"]}

    def follow_the_import_errors_advice(self, complaint):
        message = self.run("python", "-c", "import mlx_moe", status=1).splitlines()[-1]
        assert re.match(f"ImportError: .*{complaint}", message)
        self.run(*shlex.split(re.search("`(pip install .*?)`", message)[1]))
        self.run("python", "-c", "import mlx_moe")


@pytest.fixture
def environment(tmp_path):
    yield Environment(tmp_path)
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the checkout's files, with the leavings of an earlier build."""
    copy = tmp_path_factory.mktemp("source") / "mlx_moe"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "build"))
    for name in STALE:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).touch()
    git = ("git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Test"]):
        run(*git, *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the source archive, which is thereby tested too."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--outdir", folder, source, cwd=folder)
    (product,) = folder.glob("*.whl")
    return product


def test_wheel_holds_the_package_and_the_shaders_and_nothing_else(source, wheel):
    shaders = run("git", "ls-files", "metal", "cuda", "portable", cwd=source).split()
    expected = {f"mlx_moe/shaders/{name}" for name in shaders} | {"mlx_moe/_built_for.py"}
    expected |= set(run("git", "ls-files", "mlx_moe", cwd=source).split())
    names = {n for n in zipfile.ZipFile(wheel).namelist() if not re.search(r"dist-info/|/$", n)}
    assert {"mlx_moe/py.typed", "mlx_moe/_ext.pyi"} <= expected <= names
    (extension,) = names - expected
    assert re.fullmatch(r"mlx_moe/_ext\.cpython-.*\.so", extension)


def test_no_build_file_targets_the_building_machine(source):
    names = run("git", "ls-files", "*CMakeLists.txt", "pyproject.toml", cwd=source).split()
    assert not [name for name in names if "=native" in (source / name).read_text()]


def test_wheel_runs_and_explains_a_wrong_mlx(wheel, environment):
    environment.install(wheel.as_uri(), extras="")
    if sys.platform == "linux":
        environment.follow_the_import_errors_advice("needs a back end")
    environment.run("pip", "install", "mlx[cpu]==0.32.0")
    environment.follow_the_import_errors_advice(r"installed 0\.32\.0")
    environment.check_compare()


def test_git_url_runs(source, environment):
    # Older releases of pip refuse a URL with no host.
    environment.install(f"git+file://localhost{source}")
    environment.check_compare()
