"""`load`."""

import json
from pathlib import Path
from typing import Any

from mlx_moe import _engines
from mlx_moe._checkpoints.hook import budget_for, reading_only
from mlx_moe._checkpoints.libraries import MLX_LM, MLX_VLM, Library
from mlx_moe._checkpoints.locating import located, require_mlx_lm
from mlx_moe._checkpoints.settling import settle
from mlx_moe._models.patching import patch
from mlx_moe._streaming.sizes import ExpertMemory


def load(
    path: str | Path, *, expert_memory: ExpertMemory = "auto", vision: bool = False, **options: Any
) -> tuple[Any, ...]:
    """Loads and patches a model from a folder or the hub. Returns it and its tokenizer.

    The checkpoint can be in MLX's layout or in its publisher's. `options` are those of
    `mlx_lm.load`. With `vision`, or for an architecture that mlx-lm lacks, they are those of
    `mlx_vlm.load`, and its processor takes the tokenizer's place.

    With `expert_memory`, a count of bytes or a size such as "8G", the experts stay in the
    checkpoint's files, and a cache of that size holds those in use. "auto" does that only for a
    model that does not fit in memory, and None never does.
    """
    budget, is_lazy = budget_for(expert_memory), bool(options.get("lazy"))
    loaded = load_unpatched(path, MLX_VLM if vision else None, options | {"lazy": True})
    settle(loaded[0], budget, is_lazy=is_lazy)
    patch(loaded[0], tune=False if is_lazy else None, dense=True)
    return loaded


def load_unpatched(
    path: str | Path, library: Library | None, options: dict[str, Any]
) -> tuple[Any, ...]:
    """Without a `library`, with the first that has the architecture."""
    _engines.current()
    if library is MLX_LM or not MLX_VLM.is_installed:
        require_mlx_lm()
    config = json.loads((located(path, options.get("revision")) / "config.json").read_bytes())
    config |= options.get("model_config") or {}
    why = (
        "vision needs" if library else f"mlx-lm has no {config.get('model_type')!r}, so this needs"
    )
    library = library or (MLX_LM if MLX_LM.is_installed and MLX_LM.has(config) else MLX_VLM)
    if not library.is_installed:
        raise ImportError(f"{why} mlx-vlm: run `pip install 'mlx-moe-kernels[vlm]'`")
    with reading_only():
        return tuple(library.utils.load(str(path), **options))
