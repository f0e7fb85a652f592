import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import mlx_moe

ROOT = Path(__file__).parents[2]


def test_import_waits_for_no_large_module():
    program = "import sys, mlx_moe; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "mlx_moe._ext" in modules
    assert not modules & {"numpy", "mlx.nn", "mlx_lm", "tqdm"}


def imports_by_module():
    """Those inside functions too. Importing `a.b` from `a` counts only as one of `a.b`."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for pattern in ("*.py", "*.pyi")
        for path in (ROOT / "mlx_moe").rglob(pattern)
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in files else node.module for name in names)

    # A stub's imports never run.
    sources = {module: path for module, path in files.items() if path.suffix == ".py"}
    return {module: set(imported(path)) & files.keys() for module, path in sources.items()}


def test_no_import_cycles():
    graph = imports_by_module()
    assert "mlx_moe._self_check" in graph["mlx_moe._dispatch"]
    TopologicalSorter(graph).prepare()


def test_the_reference_uses_no_logic_that_it_checks():
    graph = imports_by_module()
    used = {
        name for module in graph if module.startswith("mlx_moe.reference") for name in graph[module]
    }
    # These define the types of its arguments.
    types = {"mlx_moe._activation", "mlx_moe._blocks", "mlx_moe._weights"}
    assert {name for name in used if not name.startswith("mlx_moe.reference")} == types


def test_version():
    declared = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    assert mlx_moe.__version__ == declared[1]
