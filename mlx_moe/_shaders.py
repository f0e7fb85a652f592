"""Turns shader files into the single text that a run-time compiler takes."""

import functools
import os
import re
from pathlib import Path

import mlx.core as mx

from mlx_moe import _ext

_INCLUDE = re.compile(r'^#include "([^"]+)"$', re.MULTILINE)
# Metal takes its source as ASCII, and MLX's copyright lines are not.
_DROPPED = re.compile(r"^#pragma once$|^// Copyright.*$", re.MULTILINE)


def use_sources(root: Path | None = None) -> None:
    """Has later ops read the shaders from `root`, or from their usual place."""
    installed = Path(_ext.__file__).parent / "shaders"
    roots = [
        root or Path(os.environ.get("MLX_MOE_SHADERS", installed)),
        installed,
        Path(mx.__file__).parent / "include",
    ]

    def found(name: str) -> Path | None:
        return next((folder / name for folder in roots if (folder / name).is_file()), None)

    def flattened(name: str, seen: set[str]) -> str:
        if name in seen:
            return ""
        seen.add(name)
        path = found(name)
        if path is None:
            raise FileNotFoundError(f"the shader {name} is in none of {[str(r) for r in roots]}")
        text = _DROPPED.sub("", path.read_text(encoding="utf-8"))
        return _INCLUDE.sub(lambda match: flattened(match[1], seen), text)

    @functools.cache
    def source(files: tuple[str, ...], optional_files: tuple[str, ...], for_cuda: bool) -> str:
        seen: set[str] = set()
        names = [*["cuda/prelude.h"] * for_cuda, *files, *filter(found, optional_files)]
        text = "\n".join(flattened(name, seen) for name in names)
        # On CUDA an entry point is called by a function that unpacks its arguments.
        return text.replace("[[kernel]]", "__forceinline__") if for_cuda else text

    _ext.set_source_reader(source)
