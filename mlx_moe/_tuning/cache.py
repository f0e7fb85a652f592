"""One small file per layer shape."""

import hashlib
import importlib.metadata
import json
import os
from collections.abc import Container
from pathlib import Path

import mlx.core as mx

from mlx_moe import _engines, _ext
from mlx_moe._built_for import MLX_VERSION
from mlx_moe._cache_folder import folder, save

# Goes up when winners that were chosen the earlier way should be forgotten.
_METHOD = 3


def _machine() -> list[object]:
    try:
        version = importlib.metadata.version("mlx-moe-kernels")
    except importlib.metadata.PackageNotFoundError:
        version = "source"
    device = mx.device_info(mx.default_device())
    chip = [device.get("device_name"), device.get("architecture"), os.cpu_count()]
    engines = [*_engines.engines(), *_ext.instruction_sets()]
    versions = [os.uname().release, MLX_VERSION, version, _METHOD]
    return [str(mx.default_device()), *chip, _ext.thread_count(), *engines, *versions]


def _file(shape: str) -> Path:
    digest = hashlib.sha256(repr([*_machine(), shape]).encode()).hexdigest()
    return folder() / f"{digest[:32]}.json"


def read(shape: str, names: Container[str]) -> dict[int, str] | None:
    """The winners by token count, or None if they are missing, damaged or not among `names`."""
    try:
        stored = json.loads(_file(shape).read_bytes())["winners"]
        winners = {int(tokens): name for tokens, name in stored.items()}
        is_sound = min(winners) > 0 and all(name in names for name in winners.values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
    return winners if is_sound else None


def write(shape: str, winners: dict[int, str]) -> bool:
    """False if the cache cannot be written."""
    text = json.dumps({"machine": _machine(), "shape": shape, "winners": winners}, indent=1)
    return save(_file(shape), text.encode())
