"""`mlx-moe run`."""

import argparse
import importlib.util
import multiprocessing.spawn
import os
import runpy
import shutil
import sys
import sysconfig
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_moe._checkpoints.files import CheckpointError
from mlx_moe._checkpoints.hook import install
from mlx_moe._checkpoints.settling import reporting_caches
from mlx_moe.cli.flags import add_expert_memory


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx-moe run",
        usage="%(prog)s [-h] [--expert-memory SIZE] (SCRIPT | -m MODULE) [its arguments]",
        description="Runs a Python program, and patches every model that it loads with mlx-lm or"
        " mlx-vlm. SCRIPT is a file, or a Python command on the PATH.",
    )
    add_expert_memory(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


@dataclass
class _Installing:
    """Unpickling one installs the hook."""

    expert_memory: str

    def __reduce__(self) -> tuple[Any, ...]:
        return install, (self.expert_memory,)


def _install_everywhere(expert_memory: str) -> None:
    """For good, and in the new interpreters of `multiprocessing`, where some servers load."""
    install(expert_memory)
    prepare = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: (
        prepare(name) | {"hook": _Installing(expert_memory)}
    )


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    if not options.program:
        raise ValueError("give a script, or -m and a module")
    name = options.program[0]
    # A command of this Python's own environment comes first, since this Python will run it.
    commands = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    script = name if options.is_module or Path(name).exists() else shutil.which(name, path=commands)
    if script is None:
        raise FileNotFoundError(f"{name!r} is neither a file nor a command")
    # As Python itself would set them.
    folder = Path.cwd() if options.is_module else Path(script).resolve().parent
    sys.argv, sys.path[0] = [script, *options.program[1:]], str(folder)
    _install_everywhere(options.expert_memory)
    if options.is_module and importlib.util.find_spec(name) is None:
        raise ModuleNotFoundError(f"there is no module named {name!r}")
    try:
        with reporting_caches():
            if options.is_module:
                runpy.run_module(name, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(script, run_name="__main__")
    except CheckpointError:
        raise
    except Exception:
        # The program's own errors are its author's to read in full.
        traceback.print_exc()
        return 1
    return 0
