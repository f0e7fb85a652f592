"""Unpacked macOS wheels of MLX, for their shaders, headers and library."""

import subprocess
import sys
import zipfile
from pathlib import Path

from metalsim.errors import SimulatorError
from metalsim.toolchain import build_once, cache_root


def mlx_for_macos(version: str) -> Path:
    """The `mlx` folder of the mlx-metal wheel, which pip downloads once."""

    def download(folder: Path) -> None:
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", str(folder)]
        command += ["--platform", "macosx_26_0_arm64", f"mlx-metal=={version}"]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            raise SimulatorError(f"pip could not download mlx-metal {version}:\n{result.stderr}")
        (wheel,) = folder.glob("*.whl")
        with zipfile.ZipFile(wheel) as archive:
            # The precompiled shaders are most of the wheel, and only a Mac can use them.
            archive.extractall(
                folder, [n for n in archive.namelist() if not n.endswith("metallib")]
            )
        wheel.unlink()

    return build_once(cache_root() / f"mlx-metal-{version}", download) / "mlx"
