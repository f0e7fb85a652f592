"""What a checkpoint's config says of its quantization, and whether that can be read."""

import json
from pathlib import Path
from typing import Any

from mlx_moe._checkpoints.files import CheckpointError
from mlx_moe._checkpoints.matrix import CONVERT

Settings = dict[str, Any]

# A loaded model's config keeps the publisher's settings under this key.
PUBLISHED = "published_quantization"

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "awq", "gptq")
# mlx-lm and mlx-vlm keep the codes of these.
_LIBRARY_METHODS = ("mxfp4", "mxfp8", "bitnet")
_COMPRESSED_FORMATS = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_MODELOPT_FORMATS = ("NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def settings_of(folder: Path, config: dict[str, Any]) -> Settings | None:
    """The publisher's settings, or None if the library's own loader reads the checkpoint."""
    if config.get(PUBLISHED):
        return dict(config[PUBLISHED])
    if config.get("quantization"):
        return None
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    if not settings and (file := folder / "hf_quant_config.json").is_file():
        settings = {"quant_method": "modelopt", **json.loads(file.read_bytes())}
    if not settings or ("quant_method" not in settings and "group_size" in settings):
        return None
    settings = {**settings.get("quantization", {}), **settings}
    method = settings["quant_method"] = str(settings.get("quant_method")).lower()
    if method in _LIBRARY_METHODS or settings.get("quant_algo") == "MXFP8":
        return None
    if what := _unreadable(method, settings):
        raise CheckpointError(f"the checkpoint is {what}, which cannot be read exactly. {CONVERT}")
    return settings


def _unreadable(method: str, settings: Settings) -> str | None:
    if method not in _METHODS:
        return f"quantized with {method!r}"
    if method == "awq":
        bits, layout = settings.get("bits", 4), str(settings.get("version", "gemm")).lower()
        return None if (bits, layout) == (4, "gemm") else f"{bits}-bit AWQ in the {layout} layout"
    if method == "gptq":
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if layout not in ("gptq", "gptq_v2") or settings.get("rotation"):
            return f"GPTQ in the {settings.get('rotation') or layout} layout"
        has_groups = settings.get("group_size", 128) > 0 and not settings.get("static_groups")
        if settings.get("desc_act") and has_groups:
            return "GPTQ with reordered groups (desc_act)"
    if method == "modelopt" and settings.get("quant_algo") not in _MODELOPT_FORMATS:
        return f"ModelOpt's {settings.get('quant_algo')}"
    if method == "compressed-tensors":
        if settings.get("format") not in _COMPRESSED_FORMATS:
            return f"compressed-tensors in the format {settings.get('format')!r}"
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            return "compressed-tensors with packed sparsity"
        if settings.get("transform_config"):
            return "compressed-tensors with rotated weights"
    return None


def weight_schemes(settings: Settings) -> list[Settings]:
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def quantizes_activations(settings: Settings) -> bool:
    groups = (settings.get("config_groups") or {}).values()
    return "activation_scheme" in settings or any(g.get("input_activations") for g in groups)
