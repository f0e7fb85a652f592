"""The routing styles of mlx-lm's models, as calls of `route`.

A style reads its settings from the stock module on each call, so changing one later still works.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx

from mlx_moe._models.swap import Module
from mlx_moe._ops.route import route

Logits = Callable[[Module, mx.array], mx.array]
Options = dict[str, Any]


@dataclass(frozen=True)
class Style:
    name: str
    logits: Logits
    settings: Callable[[Module], Options]
    fixed: Options = field(default_factory=dict)

    def choose(self, router: Module, logits: mx.array) -> tuple[mx.array, mx.array]:
        return route(logits, **(self.settings(router) | self.fixed))


def _setting(router: Module, *names: str, default: Any = None) -> Any:
    """Models spell the same setting differently, and keep it on the router or in its config."""
    own = vars(router)
    for name in names:
        if name in own:
            return own[name]
    config = own.get("args") or own.get("config")
    for name in names if config else ():
        if hasattr(config, name):
            return getattr(config, name)
    return default


def top_k_of(router: Module) -> int | None:
    names = ("top_k", "num_experts_per_tok", "k", "top_k_experts", "num_experts_per_token")
    count = _setting(router, *names)
    return count if isinstance(count, int) else None


def _groups(router: Module) -> Options:
    groups, top_groups = _setting(router, "n_group"), _setting(router, "topk_group")
    if not groups or groups == 1 or groups == top_groups:
        return {}
    # Stock picks the losers, lowest index first, and sets their scores to zero.
    return dict(groups=groups, top_groups=top_groups, group_ties="higher", losing_groups="zero")


# Where the logits come from. Calling the child keeps any LoRA around it.


def child(name: str) -> Logits:
    return lambda router, x: router[name](x)


def child_in_float32(name: str) -> Logits:
    return lambda router, x: router[name](x.astype(mx.float32))


def own_weight(router: Module, x: mx.array) -> mx.array:
    logits: mx.array = x @ router["weight"].T
    return logits


def own_weight_in_float32(router: Module, x: mx.array) -> mx.array:
    logits = own_weight(router, x.astype(mx.float32))
    temperature = vars(router).get("gate_temp", 1)
    return logits if temperature == 1 else logits / temperature


def normalized_input(router: Module, x: mx.array) -> mx.array:
    return child("proj")(router, mx.fast.rms_norm(x, router.scale * router._root_size, router.eps))


# The styles.


def softmax_first(logits: Logits, ties: str) -> Style:
    """Qwen's: the top of a softmax that was rounded to the logits' type."""

    def settings(router: Module) -> Options:
        own = vars(router)
        return dict(
            top_k=top_k_of(router),
            normalize=bool(own.get("norm_topk_prob")),
            scale=own.get("routed_scaling_factor", 1.0),
            **(_groups(router) if own.get("topk_method") == "group_limited_greedy" else {}),
        )

    return Style(
        "softmax first", logits, settings, dict(rank="rounded", ties=ties, group_rating="max")
    )


def top_logits(logits: Logits, ties: str) -> Style:
    """Mixtral's: a softmax over the top logits."""

    def settings(router: Module) -> Options:
        return dict(top_k=top_k_of(router), expert_scale=router.get("per_expert_scale"))

    return Style("top logits", logits, settings, dict(rank="logit", ties=ties))


def biased(
    logits: Logits,
    bias: str = "e_score_correction_bias",
    *,
    normalizes_one: bool = False,
    **fixed: Any,
) -> Style:
    """DeepSeek-V3's: a bias and groups choose the experts, and the plain scores weight them."""

    def settings(router: Module) -> Options:
        top_k = top_k_of(router)
        score = _setting(router, "score_function", "score_func", "moe_gate_act", default="sigmoid")
        normalize = _setting(router, "norm_topk_prob", "route_norm", default=True)
        return dict(
            top_k=top_k,
            score="sqrt_softplus" if score == "sqrtsoftplus" else score,
            bias=router.get(bias),
            normalize=bool(normalize) and (normalizes_one or top_k != 1),
            scale=_setting(router, "routed_scaling_factor", "route_scale", default=1.0),
            **_groups(router),
        )

    return Style("biased scores", logits, settings, fixed)
