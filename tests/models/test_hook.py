"""`install`, and `mlx-moe run`."""

import importlib.metadata
import inspect
import subprocess
import sys

import mlx_lm
import pytest
from mlx_lm.utils import load as imported_before
from mlx_lm.utils import load_model

import mlx_moe
from mlx_moe._checkpoints.hook import installed
from mlx_moe.cli import main
from models import layouts
from models.processes import COMMAND

LINE = "mlx_moe: 2 of 2 expert layers"


@pytest.mark.parametrize("loader", [imported_before, load_model, mlx_lm.utils.sharded_load])
def test_loaders_patch_however_they_were_imported(loader, shardable, capsys):
    signature = inspect.signature(loader)
    with installed():
        assert len(mlx_moe.status(loader(shardable)[0]).fused) == 2
    assert capsys.readouterr().err.count(LINE) == 1 and inspect.signature(loader) == signature


def test_load_installs_nothing(checkpoint, capsys):
    assert mlx_moe.status(mlx_moe.load(checkpoint)[0]).patched
    assert not mlx_moe.status(mlx_lm.load(checkpoint)[0]).patched and not capsys.readouterr().err


PROGRAM = """
import multiprocessing, sys

def work(path):
    assert "mlx_lm" not in sys.modules
    from mlx_lm import load
    load(path)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work, args=sys.argv[2:])
    child.start()
    work(sys.argv[2])
    child.join()
    print(sys.argv[1])
    sys.exit(7)
"""


def test_run_hooks_a_library_that_is_imported_later_and_in_a_child(tmp_path):
    packed, _ = layouts.quantized(layouts.plain(tmp_path / "plain", "mixtral"), tmp_path, "fp8")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [*COMMAND, "run", "-m", "program", "--help", packed]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (7, "--help\n") and ended.stderr.count(LINE) == 2


def test_run_with_a_script_and_with_bad_input(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mlx_moe.cli.run._install_everywhere", lambda _: None)
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "script.py").write_text("import sys; print(sys.argv[1:]); 1 / 0")
    assert main(["run", str(tmp_path / "script.py"), "-m", "x"]) == 1
    out, err = capsys.readouterr()
    assert out == "['-m', 'x']\n" and "Traceback" in err
    for argv in ([], ["no-such-program"], ["-m", "no_such_module"]):
        assert main(["run", *argv]) == 2 and capsys.readouterr().err.count("\n") == 1


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert importlib.metadata.version("mlx-moe-kernels") in capsys.readouterr().out
