"""A tiny random model of each mlx-lm architecture that has expert layers."""

import importlib
import json
import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.models
import pytest
from mlx.utils import tree_flatten, tree_map, tree_map_with_path
from mlx_lm.tuner.utils import linear_to_lora_layers
from mlx_lm.utils import save_model
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

VOCABULARY = 96

IS_OLD_MLX_LM = tuple(map(int, mlx_lm.__version__.split(".")[:2])) < (0, 32)
needs_stock_gradients = pytest.mark.skipif(
    IS_OLD_MLX_LM, reason="under this MLX, mlx-lm's own routers have no gradient before 0.32"
)


def _architectures():
    """The files that build an expert layer, and those that import such a file's models."""
    sources = {f.stem: f.read_text() for f in Path(mlx_lm.models.__path__[0]).glob("*.py")}
    del sources["switch_layers"]
    found = {name for name, text in sources.items() if re.search(r"Switch(GLU|MLP)\(", text)}
    while True:
        names = "|".join(found)
        pattern = re.compile(rf"from \.({names}) import|from \. import.*\b({names})\b")
        more = {name for name, text in sources.items() if pattern.search(text)} - found
        if not more:
            return sorted(found, key=str.lower)
        found |= more


ARCHITECTURES = _architectures()


def _all(value, names):
    return dict.fromkeys(names.split(), value)


# Each model takes the keys that it knows.
_COMMON = {
    **_all(64, "hidden_size model_dim intermediate_size ffn_hidden_size intermediate_size_mlp"),
    **_all(64, "dense_intermediate_size shared_intermediate_size share_expert_dim"),
    **_all(64, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    **_all(64, "moe_intermediate_size expert_ffn_hidden_size"),
    **_all(32, "head_dim v_head_dim swa_head_dim swa_v_head_dim global_head_dim index_head_dim"),
    **_all(32, "kv_lora_rank q_lora_rank o_lora_rank linear_key_head_dim linear_value_head_dim"),
    **_all(16, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    **_all(16, "num_experts n_routed_experts num_local_experts moe_num_experts"),
    **_all(3, "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts"),
    **_all(4, "n_group num_expert_group"),
    **_all(2, "topk_group num_hidden_layers num_layers o_groups index_n_heads"),
    **_all(2, "num_attention_heads num_key_value_heads num_heads num_attention_groups"),
    **_all(2, "swa_num_attention_heads swa_num_key_value_heads layer_group_size"),
    **_all(2, "linear_num_value_heads linear_num_key_heads full_attention_interval"),
    **_all(1, "n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts"),
    **_all(1, "decoder_sparse_step moe_layer_freq group_norm_size interleave_moe_layer_step"),
    **_all(0, "first_k_dense_replace num_dense_layers"),
    **_all(4, "linear_conv_kernel_dim mamba_d_conv conv_kernel conv_L_cache"),
    **_all(128, "sliding_window sliding_window_size attention_chunk_size index_topk"),
    **_all(256, "max_position_embeddings model_max_length"),
    **_all(1e-5, "rms_norm_eps norm_eps layer_norm_epsilon layernorm_epsilon post_norm_eps"),
    **_all(1e4, "rope_theta swa_rope_theta"),
    **_all(1.0, "logits_scaling embedding_multiplier residual_multiplier output_multiplier"),
    **_all(False, "attention_bias use_bias mlp_bias conv_bias tie_word_embeddings use_cla"),
    **_all(True, "norm_topk_prob use_qk_norm use_expert_bias use_mixed_mlp_moe"),
    **_all(VOCABULARY, "vocab_size num_vocab"),
    "moe_hidden_size": 32,
    "attention_multiplier": 0.2,
    "routed_scaling_factor": 1.5,
    "partial_rotary_factor": 0.5,
    "mlp_only_layers": [],
    "rope_scaling": None,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "layer_types": ["sliding_attention", "full_attention"],
}

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_KDA = {
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    }
}
_LONGCAT = {
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 4,
    **_all(True, "mla_scale_q_lora mla_scale_kv_lora"),
}
_GEMMA = {
    "enable_moe_block": True,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
_MISTRAL = {
    "rope_parameters": _ROPE | {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 64}
}

_SPECIAL = {
    "deepseek_v2": {
        "topk_method": "group_limited_greedy",
        "rope_scaling": {"type": "yarn", "factor": 2.0},
    },
    "deepseek_v41": {
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": 1.0,
        "compress_ratios": (0, 0),
    },
    "exaone_moe": {"is_moe_layer": [True, True]},
    "gemma4": _GEMMA,
    "gemma4_text": _GEMMA,
    "glm_moe_dsa": {"rope_parameters": _ROPE},
    "granitemoe": {"tie_word_embeddings": True},
    "granitemoehybrid": {"layer_types": ["attention"] * 2},
    "hunyuan": {
        "cla_share_factor": 2,
        "rope_scaling": {"type": "dynamic", "factor": 1, "alpha": 2},
    },
    "jamba": {
        **_all(1, "attn_layer_offset expert_layer_period"),
        **_all(2, "attn_layer_period mamba_expand"),
        "expert_layer_offset": 0,
        "mamba_d_state": 8,
    },
    "kimi_k3": _KDA | {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 1.5},
    "kimi_linear": _KDA,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4": {"num_experts_per_tok": 1, "num_hidden_layers": 4},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT
    | _all(2, "ngram_vocab_size_ratio emb_neighbor_num emb_split_num"),
    "mellum": {"rope_parameters": dict.fromkeys(_COMMON["layer_types"], _ROPE)},
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [1, 1],
        **_all(True, "add_swa_attention_sink_bias add_full_attention_sink_bias"),
    },
    "minimax_m3_vl": {"moe_layer_freq": None, "layer_types": None, "swiglu_limit": 1.0},
    "mistral3": _MISTRAL | {"model_type": "mistral4"},
    "mistral4": _MISTRAL,
    "muse_spark": {
        "num_shared_experts": 0,
        "rope_parameters": _ROPE,
        "layer_rope_theta": [1e4, 0],
        "final_logit_softcapping": 30.0,
    },
    "nemotron_h": {
        "hybrid_override_pattern": list("ME*E"),
        "layer_types": None,
        **_all(32, "mamba_head_dim ssm_state_size moe_latent_size"),
        **_all(2, "mamba_num_heads n_groups"),
        **_all(False, "mamba_proj_bias use_conv_bias"),
    },
    "phimoe": {
        "rope_scaling": {"type": "longrope", "short_mscale": 1.0, "long_mscale": 1.0}
        | _all(16 * [1.0], "short_factor long_factor")
    },
    "prism_hadamard_qwen35": {"hidden_size": 128},
    "step3p5": {"swiglu_limits": [0, 1.0], "moe_layers_enum": "0,1"},
}
_OUTER = {
    "prism_hadamard_qwen35": {
        "tensor_namespace": "mlx-vlm-qwen3_5",
        "quantization": {"bits": 2, "group_size": 128, "mode": "affine"},
        "modules": [
            {
                "path": "model.layers.1.self_attn.v_proj",
                "embedding": False,
                "dtype": "float16",
                "block": 0,
            }
        ],
    }
}


def config_of(name, **changes):
    config = _COMMON | {"model_type": name} | _SPECIAL.get(name, {}) | changes
    fields = importlib.import_module(f"mlx_lm.models.{name}").ModelArgs.__dataclass_fields__
    outer = {"model_type": name} | _OUTER.get(name, {})
    return outer | {"text_config": config} if "text_config" in fields else config


def _randomised(path, array):
    """Routers and biases start as zeros, with which every expert would tie."""
    if not mx.issubdtype(array.dtype, mx.floating):
        return array
    if array.ndim <= 1 or path.endswith(".bias"):
        return array + 0.1 * mx.random.normal(array.shape)
    size = 1 if "embed_tokens" in path else array.shape[-1] ** -0.5
    return size * mx.random.normal(array.shape)


def quantize(model):
    def fits(path, module):
        # Muse Spark casts the head's input to the type of its weight.
        if path == "lm_head" and "muse_spark" in type(model).__module__:
            return False
        # On CUDA, stock has no quantized matmul for latent attention's heads at these sizes.
        if type(module).__name__ == "MultiLinear" and mx.cuda.is_available():
            return False
        return hasattr(module, "to_quantized") and module.weight.shape[-1] % 32 == 0

    nn.quantize(model, group_size=32, bits=4, class_predicate=fits)


def lazy(name, **changes):
    module = importlib.import_module(f"mlx_lm.models.{name}")
    return module.Model(module.ModelArgs.from_dict(config_of(name, **changes)))


def build(name="qwen3_moe", dtype=mx.float32, quantized=True, **changes):
    model = lazy(name, **changes)
    model.update(tree_map_with_path(_randomised, model.parameters()))
    model.set_dtype(dtype)
    if quantized:
        quantize(model)
    mx.eval(model.parameters())
    return model.eval()


def tokens(*shape):
    return mx.random.randint(0, VOCABULARY, shape)


def row_errors(got, expected):
    got, expected = got.astype(mx.float32), expected.astype(mx.float32)
    return mx.linalg.norm(got - expected, axis=-1) / mx.linalg.norm(expected, axis=-1)


def assert_same_logits(got, expected, tolerance=1e-4):
    """For float32 models. On a GPU, TF32 rounds enough for a few tokens to change experts."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    errors = row_errors(got, expected)
    if mx.default_device() == mx.gpu:
        assert mx.median(errors).item() < 1e-2
    else:
        assert errors.max().item() < tolerance


def add_lora(model, layers=None, **config):
    """With low-rank terms that are not zero."""
    model.freeze()
    config = {"rank": 4, "scale": 2.0, "dropout": 0.0} | config
    linear_to_lora_layers(model, layers or len(model.layers), config)
    for module in model.modules():
        if "lora_b" in module:
            module.lora_b = 0.1 * mx.random.normal(module.lora_b.shape)
    return config


def save_adapter(model, folder, kind="lora"):
    """Changes the model, and saves the change."""
    config = {"fine_tune_type": kind, "num_layers": len(model.layers)}
    if kind == "lora":
        config["lora_parameters"] = add_lora(model)
    else:
        model.unfreeze(keys="scales")
        model.update(tree_map(lambda array: 1.1 * array, model.trainable_parameters()))
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    weights = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)


def gradient_tolerance():
    """A GPU may take float32 as TF32."""
    return 2e-2 if mx.default_device() == mx.gpu else 1e-3


def steady_routing():
    """Changes to a config for tests that one rerouted token would fail.

    TF32 reroutes a few on a GPU, so there every token takes every expert.
    """
    counts = "num_experts n_routed_experts num_local_experts num_experts_per_tok top_k_experts"
    return _all(4, counts) | _all(1, "n_group topk_group") if mx.default_device() == mx.gpu else {}


def gradients(model, batch):
    def loss():
        logits = model(batch[:, :-1]).astype(mx.float32)
        return nn.losses.cross_entropy(logits, batch[:, 1:], reduction="mean")

    found = dict(tree_flatten(nn.value_and_grad(model, loss)()[1]))
    mx.eval(found)
    return found


def gradient_error(got, expected):
    """The worst over the parameters."""
    assert got.keys() == expected.keys() and got
    return max(row_errors(got[n].flatten(), expected[n].flatten()).item() for n in expected)


def save(folder, name="qwen3_moe", quantized=True, dtype=mx.float32, **changes):
    """A checkpoint that `mlx_lm.load` reads, in which each printable character is a token."""
    mx.random.seed(0)
    model = build(name, dtype, quantized, **changes)
    save_model(folder, model)
    config = config_of(name, **changes)
    if quantized:
        config["quantization"] = {"group_size": 32, "bits": 4}
    (folder / "config.json").write_text(json.dumps(config))
    characters = [chr(code) for code in range(33, 33 + VOCABULARY - 2)]
    vocabulary = {token: index for index, token in enumerate(["<end>", " ", *characters])}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(BPE(vocabulary, [])),
        eos_token="<end>",
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )
    tokenizer.save_pretrained(folder)
    return folder
