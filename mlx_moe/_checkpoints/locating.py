"""Reaches mlx-lm and a model's config, with errors that fit on one line."""

import importlib
import importlib.util
import json
from pathlib import Path
from typing import Any

from mlx_moe._checkpoints.files import CheckpointError
from mlx_moe._checkpoints.matrix import CONVERT
from mlx_moe._checkpoints.schemes import settings_of


def require_mlx_lm() -> None:
    if importlib.util.find_spec("mlx_lm") is None:
        raise ImportError("this needs mlx-lm: run `pip install 'mlx-moe-kernels[lm]'`")


def mlx_lm_module(name: str) -> Any:
    require_mlx_lm()
    return importlib.import_module(f"mlx_lm.{name}")


def _config_folder(model: str | Path, revision: str | None) -> Path:
    if Path(model).exists():
        return Path(model)
    if importlib.util.find_spec("mlx_lm"):
        # mlx-lm can be set to use another hub.
        download = mlx_lm_module("utils").snapshot_download
    else:
        download = importlib.import_module("huggingface_hub").snapshot_download
    return Path(download(str(model), revision=revision, allow_patterns=["*config.json"]))


def refuse_gguf(path: Path) -> None:
    if not (path / "config.json").is_file() or not any(path.glob("*.safetensors")):
        is_named = "gguf" in path.name.lower() or "gguf" in path.parent.parent.name.lower()
        if any(path.glob("*.gguf")) or (is_named and not (path / "config.json").is_file()):
            raise CheckpointError(f"{path} is GGUF, which cannot be read exactly. {CONVERT}")


def check_before_download(model: str | Path, revision: str | None) -> None:
    """Refuses a layout by its config alone. The library has its own words for a wrong name."""
    try:
        folder = _config_folder(model, revision)
    except Exception:  # The hub's errors have no common base.
        return
    _check(folder)


def _check(folder: Path) -> None:
    refuse_gguf(folder)
    if (file := folder / "config.json").is_file():
        try:
            settings_of(folder, json.loads(file.read_bytes()))
        except json.JSONDecodeError as error:
            raise CheckpointError(f"{folder} has a config that is not JSON: {error}") from error


def located(model: str | Path, revision: str | None = None) -> Path:
    """The folder that holds the config of a local model or of one on the hub."""
    try:
        folder = _config_folder(model, revision)
    except Exception as error:  # The hub's errors have no common base.
        raise FileNotFoundError(
            f"model {str(model)!r} is not a folder, and could not be fetched from the hub"
            f" ({type(error).__name__})"
        ) from error
    _check(folder)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"model {str(model)!r} has no config.json")
    return folder
