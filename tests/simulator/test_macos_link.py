"""The cross-build's link must be able to fail, or it proves nothing about MLX's symbols."""

import subprocess
import sys
from importlib.metadata import version

import pytest
from macos.compiler import __file__ as compiler
from metalsim.wheels import mlx_for_macos


@pytest.mark.long
@pytest.mark.parametrize(
    ("function", "exported"), [("bool is_nax_available", True), ("int gpu_core_count", False)]
)
def test_only_symbols_that_mlx_exports_link(function, exported, tmp_path, monkeypatch):
    name = function.split()[1]
    source = tmp_path / "probe.cpp"
    source.write_text(
        f"namespace mlx::core::metal {{ {function}(); }}\n"
        f"int probe() {{ return mlx::core::metal::{name}(); }}\n"
    )
    library = mlx_for_macos(version("mlx")) / "lib" / "libmlx.dylib"
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    command = [sys.executable, compiler, "-bundle", source, library, "-o", tmp_path / "probe.so"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode == 0) == exported, result.stderr
    assert (name in result.stderr) != exported
