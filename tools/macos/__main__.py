"""Cross-builds for arm64 macOS, to catch what would stop the first build on a Mac.

The products prove that the code compiles and links. They are not meant to be run or shipped.
"""

import argparse
import os
import shlex
import shutil
import struct
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

from metalsim.toolchain import CORE_FLAGS, CORE_SOURCE, MACOS_LINKER, ZIG
from metalsim.wheels import mlx_for_macos

TOOLS = Path(__file__).resolve().parents[1]
_ARM64_MACH_O = struct.pack("<II", 0xFEEDFACF, 0x0100000C)


def _run(*command: str | Path) -> None:
    if subprocess.run(command, check=False).returncode != 0:
        sys.exit(f"failed: {shlex.join(map(str, command))}")


def _script(path: Path, *command: str) -> Path:
    """CMake wants each tool as one executable."""
    path.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    path.chmod(0o755)
    return path


def _python_headers(build: Path) -> Path:
    """This machine's. Debian's pyconfig.h only chooses among real ones, and knows of no Mac."""
    installed = Path(sysconfig.get_path("include"))
    headers = Path(shutil.copytree(installed, build / "python", dirs_exist_ok=True))
    real = installed.parent / str(sysconfig.get_config_var("MULTIARCH")) / installed.name
    if (real / "pyconfig.h").exists():
        shutil.copy2(real / "pyconfig.h", headers)
    return headers


def build_extension(source: Path, build: Path) -> list[Path]:
    mlx = mlx_for_macos(version("mlx"))
    compiler = ["env", f"PYTHONPATH={TOOLS}", sys.executable, "-m", "macos.compiler"]
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Darwin",
        "CMAKE_SYSTEM_PROCESSOR": "arm64",
        "CMAKE_CXX_COMPILER": _script(build / "c++", *compiler),
        "CMAKE_AR": _script(build / "ar", ZIG, "ar"),
        "CMAKE_RANLIB": _script(build / "ranlib", ZIG, "ranlib"),
        "CMAKE_CXX_SCAN_FOR_MODULES": "OFF",
        # Only installing would call it.
        "CMAKE_INSTALL_NAME_TOOL": shutil.which("false"),
        # Lets CMake run this machine's Python.
        "CMAKE_CROSSCOMPILING_EMULATOR": shutil.which("env"),
        "Python_EXECUTABLE": sys.executable,
        "Python_INCLUDE_DIR": _python_headers(build),
        "MLX_ROOT": mlx,
    }
    definitions = (f"-D{name}={value}" for name, value in settings.items())
    _run("cmake", "-S", source, "-B", build, "-G", "Ninja", *definitions)
    _run("cmake", "--build", build, "--parallel", str(os.cpu_count() or 1))
    return sorted(build.glob("*.so"))


def build_simulator_core(build: Path) -> Path:
    code, library = build / "metalsim-core.o", build / "metalsim-core.dylib"
    flags = ["--target=arm64-apple-macos14", "-nostdinc", "-fPIC", *CORE_FLAGS]
    _run(ZIG, "clang", *flags, "-c", CORE_SOURCE, "-o", code)
    _run(ZIG, *MACOS_LINKER, code, "-o", library)
    return library


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m macos", description=__doc__)
    parser.add_argument("--source", type=Path, default=TOOLS.parent)
    parser.add_argument("--build", type=Path, default=TOOLS.parent / "build" / "macos")
    arguments = parser.parse_args()
    build = arguments.build.resolve()
    build.mkdir(parents=True, exist_ok=True)
    # The cmake and ninja packages, even where the environment is not activated.
    os.environ["PATH"] = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]

    modules = build_extension(arguments.source, build)
    if not any(b"@rpath/libmlx.dylib" in module.read_bytes() for module in modules):
        sys.exit("the build made no module that links against MLX")
    for product in [*modules, build_simulator_core(build)]:
        if not product.read_bytes().startswith(_ARM64_MACH_O):
            sys.exit(f"{product} is not for arm64 macOS")
        print(f"built for arm64 macOS: {product}")


if __name__ == "__main__":
    main()
