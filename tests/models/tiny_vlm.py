"""A tiny random language model of each mlx-vlm family that has expert layers."""

import importlib
import inspect
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx_vlm.models
from mlx.utils import tree_flatten, tree_map_with_path
from mlx_vlm.utils import update_module_configs

from mlx_moe._models.layers import expert_layers
from models import tiny


def _families():
    """Those that build stacked experts, and those that import another's language model."""
    root = Path(mlx_vlm.models.__path__[0])
    folders = [folder for folder in root.iterdir() if (folder / "__init__.py").exists()]
    sources = {f.name: "".join(file.read_text() for file in f.rglob("*.py")) for f in folders}
    found = {name for name, text in sources.items() if re.search(r"Switch(GLU|MLP|Linear)\b", text)}
    while True:
        imported = r"(Model|MoE|MoeBlock|DecoderLayer)\b"
        pattern = re.compile(
            rf"from \.\.({'|'.join(found)})(\.language|\.\1)? import (\([^)]*|.*){imported}"
        )
        more = {name for name, text in sources.items() if pattern.search(text)} - found
        if not more:
            return sorted(found)
        found |= more


# These import from a family that has experts, but their own configs have none.
_DENSE = [
    "d1",
    "lfm2",
    "lfm2_colbert",
    "lfm2_embedding",
    "lfm2_encoder",
    "lfm2_vl",
    "qwen4",
    "qwen4_text",
]
# The language model of mistral3, which is tested as that.
_PARTS = ["mistral4"]
# Pipelines for sound or images, or configs that this file does not know how to shrink.
LEFT_OUT = [
    "d1_lfm3_omni",
    "lfm3_audio",
    "lfm3_omni",
    "llada_image",
    "ming_image",
    "mistral5",
    "nemotron_voicechat",
]
FAMILIES = [name for name in _families() if name not in (*_DENSE, *_PARTS, *LEFT_OUT)]

_MROPE = {"type": "default", "rope_type": "default", "mrope_section": [2, 3, 3]}
_QWEN = {"rope_parameters": _MROPE | {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_QWEN4 = _QWEN | {
    "layer_types": ["linear_attention", "full_attention"],
    **tiny._all(32, "indexer_head_dim hc_lowrank"),
    "indexer_n_heads": 2,
    "ple_layer_ids": [],
}
_FULL_MROPE = {"rope_scaling": _MROPE | {"mrope_section": [4, 6, 6]}}
_MINIMAX = {"moe_layer_freq": [1, 1], "layer_types": None}
_SPECIAL = {
    "deepseek_v41": {
        "compress_ratios": [0, 0],
        **tiny._all([], "engram_layer_ids engram_num_embeddings"),
        **tiny._all([], "kv_source_layer_ids index_source_layer_ids"),
        **tiny._all(64, "vision_hidden_size vision_intermediate_size"),
        "vision_num_layers": 1,
    },
    "deepseek_vl_v2": {"topk_method": "greedy", "scoring_func": "softmax"},
    "ernie4_5_moe_vl": {"rope_scaling": {"mrope_section": [6, 6, 4]}}
    | {"moe_num_experts": [8, 8], "moe_intermediate_size": [64, 32], "moe_layer_start_index": 0},
    "gemma4_unified": tiny._GEMMA,
    "glm4v_moe": {"rope_scaling": _MROPE},
    "glm5_next": {
        "qk_rope_head_dim": 0,
        "layer_types": None,
        "linear_num_heads": 2,
        "linear_head_dim": 32,
    },
    "mimo_v2": tiny._SPECIAL["mimo_v2_flash"],
    "minicpmv4_7": _QWEN | {"model_type": "qwen3_5_moe_text"},
    "minimax_m3": _MINIMAX,
    "minimax_m3_vl": _MINIMAX,
    "moondream3": {"moe_start_layer": 0, "rope_dim": 16},
    "nemotron_h_nano_omni": tiny._SPECIAL["nemotron_h"],
    "qwen3_5_moe": _QWEN,
    "qwen3_omni_moe": _FULL_MROPE | {"hidden_act": "silu", "attention_dropout": 0.0},
    "qwen3_vl_moe": _FULL_MROPE,
    **tiny._all(_QWEN4, "qwen4_exp qwen4_moe qwen4_moe_text"),
    "raon1_mini": {
        "rda_config": {"rda_layers": [1], "mla_layers": [2], "num_heads": 2, "head_dim": 32}
    },
    "step3p7": {"moe_layers_enum": [0, 1]},
}
# Their own code multiplies by some linear layers' weights.
_EXPERTS_ONLY = ("ergo", "ernie5_5_moe", "mistral_large4")
_OUTER = SimpleNamespace(
    vision_config=SimpleNamespace(spatial_merge_size=2),
    **tiny._all(999, "image_token_id video_token_id vision_start_token_id image_start_token_id"),
)


def text_config(name):
    special = tiny._SPECIAL.get({"klear": "Klear"}.get(name, name), {}) | _SPECIAL.get(name, {})
    return tiny._COMMON | {"model_type": name} | special


def randomised(model, experts_only=False):
    assert sum(a.size for _, a in tree_flatten(model.parameters())) < 3e7, "it is not tiny"
    model.update(tree_map_with_path(tiny._randomised, model.parameters()))
    for part in [layer.module for layer in expert_layers(model)] if experts_only else [model]:
        tiny.quantize(part)
    mx.eval(model.parameters())
    model.eval()
    return model


def build(name):
    family, config = importlib.import_module(f"mlx_vlm.models.{name}"), text_config(name)
    has_own = find_spec(f"{family.__name__}.language")
    home = importlib.import_module(f"{family.__name__}.language") if has_own else family
    kind = getattr(family, "LanguageModel", None) or getattr(home, "LanguageModel", None)
    if name == "minicpmv4_7":
        model = home.MoELanguageModel(family.TextConfig.from_dict(config), _OUTER)
    elif name == "diffusion_gemma" or not (kind and hasattr(family, "TextConfig")):
        nested = {"text_config": config} if hasattr(family, "TextConfig") else {}
        arguments = family.ModelConfig.from_dict(config | nested)
        model = family.Model(update_module_configs(arguments, family, nested, ["text"]))
        is_whole = name == "diffusion_gemma" or not nested
        model = model if is_whole else getattr(model, "language_model", model)
    else:
        takes_outer = len(inspect.signature(kind).parameters) > 1
        model = kind(family.TextConfig.from_dict(config), *[_OUTER] * takes_outer)
    return randomised(model, name in _EXPERTS_ONLY)


def logits(model, tokens):
    # A diffusion model draws its canvas.
    mx.random.seed(0)
    output = getattr(model, "language_model", model)(tokens)
    return getattr(output, "logits", output)
