"""The C++ compiler that CMake calls: zig, with Apple's linker options put in a form that it takes.

Nothing is left for the loader to look up. A symbol that is in neither MLX's library, the C and C++
libraries nor the short lists below fails the link.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from metalsim.toolchain import MACOS_TARGET, ZIG

# What metal-cpp calls directly. It reaches the rest of Metal through these.
_OBJECTIVE_C = ["_objc_msgSend", "_objc_lookUpClass", "_sel_registerName"]


def _stub_library(path: Path, symbols: list[str]) -> str:
    fields = {
        "tbd-version": 4,
        "targets": "[ arm64-macos ]",
        "install-name": f"'/usr/lib/{path.stem}.dylib'",
        "exports": f"\n  - targets: [ arm64-macos ]\n    symbols: {json.dumps(symbols)}",
    }
    rows = (f"{name}: {value}" for name, value in fields.items())
    path.write_text("\n".join(["--- !tapi-tbd", *rows, "...", ""]))
    return str(path)


def translate(arguments: list[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word.startswith("-Wl,@"):  # nanobind's list of the symbols that Python will supply.
            symbols = [name for name in Path(word[5:]).read_text().split() if name != "-U"]
            yield _stub_library(Path("libpython.tbd"), symbols)
            yield _stub_library(Path("libobjc.tbd"), _OBJECTIVE_C)
        elif word == "-bundle":
            yield "-shared"
        elif word in ("-framework", "-arch"):
            next(words)
        elif not word.startswith("-F") and word != "-Wl,-search_paths_first":
            yield word


if __name__ == "__main__":
    sdk = ["-isystem", str(Path(__file__).parent / "include")]
    os.execv(ZIG, [ZIG, "c++", "-target", MACOS_TARGET, *sdk, *translate(sys.argv[1:])])
