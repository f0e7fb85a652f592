"""Reaches mlx-lm and its checkpoints, with errors that fit on one line."""

import importlib
import importlib.util
from pathlib import Path
from typing import Any


def mlx_lm_module(name: str) -> Any:
    if importlib.util.find_spec("mlx_lm") is None:
        raise ImportError("this needs mlx-lm: run `pip install 'mlx-moe-kernels[lm]'`")
    return importlib.import_module(f"mlx_lm.{name}")


def located(model: str | Path, revision: str | None = None) -> Path:
    """The folder that holds the config of a local model or of one on the hub."""
    utils = mlx_lm_module("utils")
    try:
        folder: Path = utils._download(str(model), revision, allow_patterns=["config.json"])
    except Exception as error:  # The hub's errors have no common base.
        raise FileNotFoundError(
            f"model {str(model)!r} is not a folder, and could not be fetched from the hub"
            f" ({type(error).__name__})"
        ) from error
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"model {str(model)!r} has no config.json")
    return folder
