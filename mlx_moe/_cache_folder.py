"""The folder of disposable files. Each is replaced in one step, so that processes need no lock."""

import contextlib
import os
import tempfile
from pathlib import Path


def folder() -> Path:
    if given := os.environ.get("MLX_MOE_CACHE"):
        return Path(given)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mlx-moe"


def save(file: Path, contents: bytes) -> bool:
    """False if it cannot be written."""
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.write_bytes(contents)
            draft.replace(file)
        return True
    return False
