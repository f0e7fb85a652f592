"""Takes the place of a library's `load_model`."""

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten
from tqdm import tqdm

from mlx_moe import _ext
from mlx_moe._checkpoints import published, schemes
from mlx_moe._checkpoints.contents import has_its_own_layout
from mlx_moe._checkpoints.files import CheckpointError, Tensor, check_experts_agree, tensors_in
from mlx_moe._checkpoints.libraries import Config, Library
from mlx_moe._checkpoints.locating import refuse_gguf
from mlx_moe._models.layers import expert_layers
from mlx_moe._models.swap import Module


def model_in(loaded: Any) -> Module:
    return loaded[0] if isinstance(loaded, tuple) else loaded


def load_model(library: Library, stock: Callable[..., Any], options: dict[str, Any]) -> Any:
    """`options` are all of `stock`'s arguments, by name."""
    folder, strict = Path(options["model_path"]), options.get("strict", True)
    refuse_gguf(folder)
    config = library.config(folder, options)
    settings = schemes.settings_of(folder, config)
    tensors = tensors_in(folder, library.pattern, is_whole=strict)
    check_experts_agree(tensors)
    loaded, is_special = None, has_its_own_layout(tensors) or config.get("model_file")
    try:
        if settings and (tensors or not strict) and not is_special:
            loaded = _published(library, folder, config, settings, tensors, options)
        # mlx-vlm shows its own progress to a caller that asks.
        if loaded is None and options.get("progress_callback"):
            return stock(**options)
        loaded = loaded or stock(**options | {"lazy": True})
    except KeyError as error:
        raise CheckpointError(f"{folder} has no {error}. Download the model again") from error
    except ValueError as error:
        # MLX gives a line to each parameter that is missing.
        error.args = (textwrap.shorten(str(error), 400, placeholder=" ..."),)
        raise
    model = model_in(loaded)
    for leaf in (leaf for layer in expert_layers(model) for leaf in layer.leaves):
        if mx.issubdtype(leaf["weight"].dtype, mx.floating):
            # Some architectures leave transposed views, which every call would copy.
            leaf["weight"] = mx.contiguous(leaf["weight"])
    if not options.get("lazy"):
        read_weights(model)
    return loaded


def _published(
    library: Library,
    folder: Path,
    config: Config,
    settings: schemes.Settings,
    tensors: dict[str, Tensor],
    options: dict[str, Any],
) -> Any:
    config = _unquantized(config)
    model, sanitize = library.build(folder, config, options)
    if hasattr(model, "quantization_from_metadata"):
        return None  # mlx-vlm's mark of an architecture with a layout of its own.
    weights, saved_as = published.fill(model, sanitize, tensors, settings, library.name)
    return library.finish(model, config | saved_as, weights, options.get("strict", True))


def _unquantized(config: Config) -> Config:
    return {
        key: _unquantized(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in ("quantization", "quantization_config")
    }


def read_weights(model: Module) -> None:
    """An array at a time, so that what is read only to be rearranged is soon let go."""
    parameters: dict[str, mx.array] = dict(tree_flatten(model.parameters(), destination={}))
    arrays = [array for array in parameters.values() if not _ext.is_on_disk(array)]
    total = sum(array.nbytes for array in arrays)
    with tqdm(
        desc="mlx_moe: loading", total=total, unit="B", unit_scale=True, leave=False, disable=None
    ) as bar:
        for array in arrays:
            mx.eval(array)
            mx.clear_cache()
            bar.update(array.nbytes)
