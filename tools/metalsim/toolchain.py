"""The compiler and linker in the ziglang package, and the cache of what they build."""

import hashlib
import os
import platform
import subprocess
from collections.abc import Callable
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from filelock import FileLock

from metalsim.errors import SimulatorError

PACKAGE = Path(__file__).parent
INCLUDE = PACKAGE / "include"
CORE_SOURCE = PACKAGE / "core" / "scheduler.cpp"
CORE_FLAGS = ["-std=c++20", "-O2", "-ffreestanding", "-fno-exceptions", "-fno-strict-aliasing"]
CORE_FLAGS += ["-fbuiltin", "-fno-stack-protector", f"-I{INCLUDE}"]

_ZIGLANG = distribution("ziglang")
ZIG = str(_ZIGLANG.locate_file("ziglang/zig"))

MACOS_TARGET = "aarch64-macos.14.0"
# Given a target, zig links against its own stub of the system library. It cannot use the one in
# Xcode 26.4 and later, which is only for arm64e.
MACOS_LINKER = ["cc", "-target", MACOS_TARGET, "-shared", "-undefined", "dynamic_lookup"]
_LINUX_LINKER = ["ld.lld", "-shared", "-Bsymbolic", "--threads=1"]

_ON_MACOS = platform.system() == "Darwin"
_ON_X86 = platform.machine() == "x86_64"
TRIPLE = f"{platform.machine()}-{'apple-macos14' if _ON_MACOS else 'unknown-linux-gnu'}"
TARGET_FLAGS = [
    f"--target={TRIPLE}",
    *(["-march=x86-64-v3"] if _ON_X86 else []),
    "-fPIC",
    "-nostdinc",
]


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "metalsim"
    return Path(os.environ.get("METALSIM_CACHE") or default).absolute()


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


@cache
def _simulator_version() -> str:
    files = [*PACKAGE.glob("*.py"), *PACKAGE.glob("core/*"), *INCLUDE.rglob("*")]
    texts = [path.read_text("utf-8") for path in sorted(files) if path.is_file()]
    return digest(_ZIGLANG.version, *TARGET_FLAGS, *texts)


def build_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """Has `build` fill `folder`, unless this or another process has done so."""
    done = folder / "done"
    if not done.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not done.exists():
                build(folder)
                done.touch()
    return folder


def cached(kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """A folder of things built from `key` by this version of the simulator."""
    return build_once(cache_root() / _simulator_version() / f"{kind}-{digest(key)}", build)


def zig(*arguments: str | Path, text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [ZIG, *arguments], input=text, capture_output=True, encoding="utf-8", check=False
    )


def clang(*arguments: str | Path, text: str = "") -> subprocess.CompletedProcess[str]:
    return zig("clang", *TARGET_FLAGS, *arguments, text=text)


def build_shared(library: Path, *arguments: str | Path, text: str = "") -> None:
    """Compiles one file into a library whose undefined symbols are bound when it is loaded."""
    code = library.with_suffix(".o")
    _require_success(clang("-c", "-o", code, *arguments, text=text))
    _require_success(zig(*(MACOS_LINKER if _ON_MACOS else _LINUX_LINKER), "-o", library, code))
    code.unlink()


def _require_success(result: subprocess.CompletedProcess[str]) -> None:
    if result.returncode != 0:
        raise SimulatorError(f"zig {result.args[1]} failed:\n{result.stderr}")
