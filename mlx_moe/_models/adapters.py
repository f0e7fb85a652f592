"""Fuses the router and the weighted sum of the blocks that are listed here."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.nn.layers.distributed import sum_gradients

from mlx_moe._models.experts import is_a_draft, mix, rows_type
from mlx_moe._models.styles import (
    Style,
    biased,
    child,
    child_in_float32,
    normalized_input,
    own_weight,
    own_weight_in_float32,
    softmax_first,
    top_logits,
)
from mlx_moe._models.swap import Module, Swapped, class_name, restore, stock_class, swap

_GATE = child("gate")
_DEEPSEEK_V3 = biased(own_weight)

# By the class that chooses the experts: a router module, or the block itself.
STYLES: dict[str, Style] = {
    "qwen2_moe.Qwen2MoeSparseMoeBlock": softmax_first(_GATE, "lower"),
    "qwen3_moe.Qwen3MoeSparseMoeBlock": softmax_first(_GATE, "higher"),
    "qwen3_next.Qwen3NextSparseMoeBlock": softmax_first(_GATE, "higher"),
    "mellum.MellumSparseMoeBlock": softmax_first(_GATE, "higher"),
    "olmoe.OlmoeSparseMoeBlock": softmax_first(_GATE, "lower"),
    "hunyuan.MoeBlock": softmax_first(_GATE, "lower"),
    "deepseek.MoEGate": softmax_first(own_weight, "lower"),
    "deepseek_v2.MoEGate": softmax_first(own_weight, "lower"),
    "mixtral.MixtralSparseMoeBlock": top_logits(_GATE, "lower"),
    "phixtral.MOE": top_logits(_GATE, "lower"),
    "jamba.JambaSparseMoeBlock": top_logits(child("router"), "lower"),
    "gpt_oss.MLPBlock": top_logits(child("router"), "higher"),
    "granitemoe.GraniteMoeTopKGating": top_logits(child("layer"), "higher"),
    "granitemoehybrid.GraniteMoeHybridTopKGating": top_logits(child("layer"), "higher"),
    "gemma4_text.Router": top_logits(normalized_input, "higher"),
    "deepseek_v3.MoEGate": _DEEPSEEK_V3,
    "deepseek_v32.MoEGate": _DEEPSEEK_V3,
    "dots1.Dots1TopkRouter": _DEEPSEEK_V3,
    "exaone_moe.MoEGate": _DEEPSEEK_V3,
    "glm4_moe.MoEGate": _DEEPSEEK_V3,
    "glm4_moe_lite.MoEGate": _DEEPSEEK_V3,
    "mimo_v2_flash.MoEGate": _DEEPSEEK_V3,
    "nemotron_h.MoEGate": _DEEPSEEK_V3,
    "deepseek_v41.Router": biased(own_weight_in_float32),
    "minimax.MiniMaxSparseMoeBlock": biased(child_in_float32("gate"), normalizes_one=True),
    "minimax_m3_vl.SparseMoeBlock": biased(_GATE, normalizes_one=True),
    "step3p5.Step3p5MoEGate": biased(_GATE, "router_bias", normalizes_one=True),
    "mistral4.Mistral4MoE": biased(_GATE, normalizes_one=True, score="softmax"),
    "ernie4_5_moe.Ernie4_5_MoeMLP": biased(_GATE, normalizes_one=True),
    "afmoe.AfmoeMoE": biased(child("router"), "expert_bias"),
    "bailing_moe.BailingMoeGate": biased(child("gate_proj"), "expert_bias", ties="higher"),
    "bailing_moe_linear.Gate": biased(child("gate_proj"), "expert_bias"),
    "bailing_hybrid.Gate": biased(child("gate_proj"), "expert_bias", losing_groups="exclude"),
    "bailing_moe_v3.BailingGate": biased(
        own_weight_in_float32, "expert_bias", normalizes_one=True, losing_groups="exclude"
    ),
}

# (block, its input, the routed experts as a function of their input) -> the block's output
Body = Callable[[Module, mx.array, Callable[[mx.array], mx.array]], mx.array]


def _plus_shared(name: str) -> Body:
    return lambda block, x, routed: routed(x) + block[name](x) if name in block else routed(x)


_PLUS_SHARED = _plus_shared("shared_experts")


def _plus_gated_shared(
    block: Module, x: mx.array, routed: Callable[[mx.array], mx.array]
) -> mx.array:
    shared: mx.array = block["shared_expert"](x)
    return routed(x) + mx.sigmoid(block["shared_expert_gate"](x)) * shared


def _through_latent(block: Module, x: mx.array, routed: Callable[[mx.array], mx.array]) -> mx.array:
    if "fc1_latent_proj" not in block:
        return _PLUS_SHARED(block, x, routed)
    inward, outward = block["fc1_latent_proj"], block["fc2_latent_proj"]
    return _PLUS_SHARED(block, x, lambda x: outward(routed(inward(x))))


@dataclass(frozen=True)
class Block:
    """The names of a block's children. With no router, the block routes by itself."""

    router: str | None = None
    experts: str = "switch_mlp"
    body: Body = _PLUS_SHARED


@dataclass(frozen=True)
class Pair:
    """A router, and beside it a module `experts` that takes the router's ids and weights."""

    router: str
    experts: str
    dtype: mx.Dtype | None = None


_GATED = Block("gate")

BLOCKS: dict[str, Block] = {
    "qwen2_moe.Qwen2MoeSparseMoeBlock": Block(body=_plus_gated_shared),
    "qwen3_moe.Qwen3MoeSparseMoeBlock": Block(),
    "qwen3_next.Qwen3NextSparseMoeBlock": Block(body=_plus_gated_shared),
    "mellum.MellumSparseMoeBlock": Block(),
    "olmoe.OlmoeSparseMoeBlock": Block(),
    "hunyuan.MoeBlock": Block(body=_plus_shared("shared_mlp")),
    "mixtral.MixtralSparseMoeBlock": Block(),
    "phixtral.MOE": Block(),
    "jamba.JambaSparseMoeBlock": Block(),
    "gpt_oss.MLPBlock": Block(experts="experts"),
    "granitemoe.GraniteMoeMoE": Block("router"),
    "granitemoehybrid.GraniteMoeHybridMoE": Block("router"),
    "deepseek.DeepseekMoE": _GATED,
    "deepseek_v2.DeepseekV2MoE": _GATED,
    "deepseek_v3.DeepseekV3MoE": _GATED,
    "deepseek_v32.DeepseekV32MoE": _GATED,
    "dots1.Dots1MoE": Block("gate", "experts"),
    "exaone_moe.MoE": _GATED,
    "glm4_moe.MoE": _GATED,
    "glm4_moe_lite.Glm4MoeLiteMoE": _GATED,
    "mimo_v2_flash.MoE": _GATED,
    "nemotron_h.NemotronHMoE": Block("gate", body=_through_latent),
    "minimax.MiniMaxSparseMoeBlock": Block(),
    "minimax_m3_vl.SparseMoeBlock": Block(),
    "step3p5.Step3p5MoE": Block("gate", body=_plus_shared("share_expert")),
    "mistral4.Mistral4MoE": Block(),
    "ernie4_5_moe.Ernie4_5_MoeMLP": Block(),
    "afmoe.AfmoeMoE": Block(experts="experts"),
    "bailing_moe.BailingMoeSparseMoeBlock": _GATED,
    "bailing_moe_linear.SparseMoeBlock": _GATED,
    "bailing_hybrid.SparseMoeBlock": _GATED,
    "bailing_moe_v3.BailingSparseMoE": _GATED,
}

PAIRS: dict[str, Pair] = {
    "gemma4_text.Experts": Pair("router", "switch_glu"),
    "deepseek_v41.Experts": Pair("gate", "switch_mlp", mx.float32),
}


# mlx-vlm's classes that mlx-lm has under another name. Most have the same.
_TWINS = {
    "gemma4.Experts": "gemma4_text.Experts",
    "gemma4.Router": "gemma4_text.Router",
    "glm4v_moe.MoE": "glm4_moe.MoE",
    "glm4v_moe.MoEGate": "glm4_moe.MoEGate",
    "glm5_next.Glm5NextMoE": "deepseek_v3.DeepseekV3MoE",
    "glm5_next.MoEGate": "deepseek_v41.Router",
    "kimi_vl.DeepseekV3MoE": "deepseek_v3.DeepseekV3MoE",
    "kimi_vl.MoEGate": "deepseek_v3.MoEGate",
    "qwen3_5_moe.Qwen3_5MoeSparseMoeBlock": "qwen3_next.Qwen3NextSparseMoeBlock",
    "qwen3_omni_moe.Qwen3OmniMoeThinkerTextSparseMoeBlock": "qwen3_moe.Qwen3MoeSparseMoeBlock",
    "qwen3_vl_moe.Qwen3VLMoESparseMoeBlock": "qwen3_moe.Qwen3MoeSparseMoeBlock",
    "qwen4_exp.Qwen4ExpSparseMoeBlock": "qwen3_next.Qwen3NextSparseMoeBlock",
    "youtu_vl.MoEGate": "deepseek_v3.MoEGate",
    "youtu_vl.YoutuMoE": "deepseek_v3.DeepseekV3MoE",
}

# Where the type of a block's weighted sum comes from, when its parts' types differ.
SUM_TYPES = ("rows", "rows and logits", "input")


def adapter_name(module: Module) -> str:
    """The module's key in the tables above. The name only proposes an adapter for the check."""
    return _adapter_name(class_name(module))


@functools.cache
def _adapter_name(name: str) -> str:
    if not name.startswith("mlx_vlm.models."):
        return name
    parts = name.split(".")
    family, kind = parts[2], parts[-1]
    return _TWINS.get(f"{family}.{kind}", f"{family}.{kind}")


@dataclass(frozen=True)
class Fit:
    """What the check found out about a block. The names are keys of the tables above."""

    block: str
    router: str
    sum_type: str
    # The stock code that it was made against.
    block_code: Any
    router_code: Any


def _code(module: Module) -> Any:
    return stock_class(module).__call__


class FusedRouter(Swapped):
    def __call__(self: Module, x: mx.array, *arguments: Any, **options: Any) -> Any:
        if arguments or options or self._fit.router_code is not _code(self):
            return self.stock_class.__call__(self, x, *arguments, **options)
        style = STYLES[self._fit.router]
        return style.choose(self, style.logits(self, x))


class FusedBlock(Swapped):
    def __call__(self: Module, x: mx.array, *arguments: Any, **options: Any) -> Any:
        fit, stock = self._fit, self.stock_class.__call__
        block, style = BLOCKS[fit.block], STYLES[fit.router]
        router, experts = self[block.router] if block.router else self, self[block.experts]
        is_changed = fit.block_code is not stock or fit.router_code is not _code(router)
        if arguments or options or is_changed:
            return stock(self, x, *arguments, **options)
        if is_a_draft(experts, x):
            return mx.concatenate([self(step) for step in mx.split(x, x.shape[1], axis=1)], axis=1)
        group = vars(self).get("sharding_group")
        if group is not None:
            x = sum_gradients(group)(x)
        logits = style.logits(router, x)
        ids, weights = style.choose(router, logits)

        def routed(rows: mx.array) -> mx.array:
            dtype = rows.dtype if fit.sum_type == "input" else None
            if fit.sum_type == "rows and logits" and logits.dtype != rows.dtype:
                dtype = mx.result_type(logits, rows_type(experts, rows.dtype))
            return mix(experts, rows, ids, weights, dtype)

        y = block.body(self, x, routed)
        return y if group is None else mx.distributed.all_sum(y, group=group)


class FusedSum(Swapped):
    def __call__(self: Module, x: mx.array, ids: mx.array, weights: mx.array) -> Any:
        if self._fit.block_code is not _code(self):
            return self.stock_class.__call__(self, x, ids, weights)
        pair = PAIRS[self._fit.block]
        return mix(self[pair.experts], x, ids, weights, pair.dtype)


@dataclass(frozen=True)
class Site:
    """The stock modules that an adapter replaces. `router` may be `block` itself."""

    block: Module
    router: Module

    @property
    def layout(self) -> Block | Pair:
        return BLOCKS.get(adapter_name(self.block)) or PAIRS[adapter_name(self.block)]

    @property
    def style(self) -> Style:
        return STYLES[adapter_name(self.router)]

    def swaps(self) -> list[tuple[Module, type]]:
        if isinstance(self.layout, Pair):
            return [(self.block, FusedSum), (self.router, FusedRouter)]
        return [(self.block, FusedBlock)]

    def _fit(self, sum_type: str) -> Fit:
        names = adapter_name(self.block), adapter_name(self.router)
        return Fit(*names, sum_type, _code(self.block), _code(self.router))

    def fuse(self, sum_type: str) -> None:
        for module, mixin in self.swaps():
            swap(module, mixin)
            module._fit = self._fit(sum_type)

    def restore(self) -> None:
        for module, _ in self.swaps():
            restore(module)
            module.__dict__.pop("_fit", None)

    @property
    def is_fused(self) -> bool:
        fits = [vars(module).get("_fit") for module, _ in self.swaps()]
        return all(fit and fit == self._fit(fit.sum_type) for fit in fits)

    def __call__(self, x: mx.array) -> mx.array:
        routing = self.router(x) if isinstance(self.layout, Pair) else ()
        y: mx.array = self.block(x, *routing)
        return y


def site_of(parent: Module, grandparent: Module) -> Site | None:
    """The adapter's place around an expert layer, if there is an adapter for it."""
    if block := BLOCKS.get(adapter_name(parent)):
        router = parent.get(block.router) if block.router else parent
    elif (pair := PAIRS.get(adapter_name(parent))) and isinstance(grandparent, dict):
        router = grandparent.get(pair.router)
    else:
        return None
    return Site(parent, router) if adapter_name(router) in STYLES else None
