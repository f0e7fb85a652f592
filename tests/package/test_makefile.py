"""`make` finds a Python that will do, or says what it needs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

MAKEFILE = Path(__file__).parents[2] / "Makefile"
TOO_OLD = "#!/bin/sh\nexit 1\n"
# Passes the check of its version, and makes an environment that says who made it.
RECENT = """#!/bin/sh
if [ "$2" = venv ]; then
  mkdir -p .venv/bin && cp "$0" .venv/bin/python && echo "$0" > .venv/maker
fi
"""


@pytest.fixture
def make(tmp_path):
    folder = tmp_path / "bin"
    folder.mkdir()
    for tool in ("cp", "find", "mkdir", "touch"):
        (folder / tool).symlink_to(shutil.which(tool))

    def make(pythons, *arguments):
        for name, script in pythons.items():
            (folder / name).write_text(script)
            (folder / name).chmod(0o755)
        command = [shutil.which("make"), "-f", MAKEFILE, ".venv/.created", *arguments]
        environment = {"PATH": os.fspath(folder)}
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return make


@pytest.mark.parametrize("arguments", [(), ("PYTHON=python3",)], ids=["found", "named"])
def test_an_old_python_is_refused_and_leaves_nothing(make, tmp_path, arguments):
    done = make({"python3": TOO_OLD}, *arguments)
    assert done.returncode != 0 and "Python 3.10 or later" in done.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_newer_python_beside_the_systems_is_used(make, tmp_path):
    assert make({"python3": TOO_OLD, "python3.12": RECENT}).returncode == 0
    assert (tmp_path / ".venv/maker").read_text().strip().endswith("python3.12")
