"""Runs an expert layer that computes our formula."""

from functools import cache, partial
from typing import Any

import mlx.core as mx

from mlx_moe._models import lora, projections, unfused
from mlx_moe._models.formula import Formula, formula_of
from mlx_moe._models.share import Share, with_summed_gradients
from mlx_moe._models.swap import Module, Swapped, with_children
from mlx_moe._ops.expert_mlp import run_layer
from mlx_moe._tuning.winners import Winners

# mlx-vlm verifies drafts of up to this many tokens, and needs the bits that decoding would give.
_LONGEST_DRAFT = 8


class Experts:
    """Reads the projections anew on every call, since LoRA and sharding change them in place."""

    _share: Share | None = None
    _winners: Winners | None = None
    # Why the block around this layer runs its stock router.
    _router_note: str | None = None

    def __setitem__(self: Module, name: str, child: Any) -> None:
        if self._share is not None:
            self._share.adopt(child)
        dict.__setitem__(self, name, child)


class PatchedExperts(Experts, Swapped):
    def __call__(self: Module, x: mx.array, *arguments: Any, **options: Any) -> mx.array:
        if len(arguments) == 1 and not options:
            return mix(self, x, arguments[0], None)
        is_only_ids = not arguments and list(options) == ["indices"]
        if is_only_ids or formula_of(self).combines:
            return _combined(self, x, *arguments, **options)
        return _stock(self, x, *arguments, **options)


class PatchedMaskingExperts(PatchedExperts):
    def masked(self, x: mx.array, indices: mx.array) -> mx.array:
        return mix(self, x, indices, None)


def mixin_for(formula: Formula) -> type:
    return PatchedMaskingExperts if formula.masks else PatchedExperts


def _combined(
    layer: Module,
    x: mx.array,
    indices: mx.array,
    weights: mx.array | None = None,
    shared: mx.array | None = None,
    residual: Any = None,
) -> mx.array:
    y = mix(layer, x, indices, weights)
    return y if shared is None and residual is None else layer._combine(y, None, shared, residual)


def _stock(layer: Module, *arguments: Any, **options: Any) -> mx.array:
    if layer._share is not None or not isinstance(layer, Swapped):
        why = formula_of(layer).obstacle or "it was called with more than x and indices"
        raise ValueError(f"this {type(layer).__name__} cannot run: {why}")
    y: mx.array = layer.stock_class.__call__(layer, *arguments, **options)
    return y


def rows_type(layer: Module, dtype: mx.Dtype) -> mx.Dtype:
    """The type of the experts' outputs, for an input of this type."""
    for child in layer.values():
        if (base := projections.base_of(child)) is not None:
            dtype = projections.result_type(base, dtype)
    return dtype


def mix(
    layer: Module,
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    dtype: mx.Dtype | None = None,
) -> mx.array:
    """The experts' outputs, summed if there are weights. By default in the outputs' own type."""
    if not issubclass(type(layer), Experts):
        return _summed(layer(x, ids), weights, dtype)
    formula, tokens = formula_of(layer), x.shape[:-1]
    if formula.obstacle:
        return _summed(_stock(layer, x, ids), weights, dtype)
    if tokens != ids.shape[:-1]:
        tokens = mx.broadcast_shapes(tokens, ids.shape[:-1])
        x, ids = (mx.broadcast_to(a, (*tokens, a.shape[-1])) for a in (x, ids))
    if is_a_draft(layer, x):
        steps = []
        for at in (slice(step, step + 1) for step in range(tokens[1])):
            own = None if weights is None else mx.broadcast_to(weights, ids.shape)[:, at]
            steps.append(mix(layer, x[:, at], ids[:, at], own, dtype))
        return mx.concatenate(steps, axis=1)
    run = _local if layer._share is None else _over_ranks
    return run(layer, formula, list(map(layer.get, formula.names)), x, ids, weights, dtype)


@cache
def _knows_drafts(kind: type) -> bool:
    """Every token asks, and a class that lacks an attribute is slow to say so."""
    return hasattr(kind, "tokenwise_decode")


def is_a_draft(layer: Module, x: mx.array) -> bool:
    """Whether to take `x` a position at a time, as the layer's own code would."""
    kind: type = type(layer)
    is_exact = _knows_drafts(kind) and layer.tokenwise_decode
    return is_exact and x.ndim == 3 and 1 < x.shape[1] <= _LONGEST_DRAFT and not layer.training


def _over_ranks(
    layer: Module,
    formula: Formula,
    leaves: list[Module],
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    dtype: mx.Dtype | None,
) -> mx.array:
    share, names = layer._share, ("lora_a", "lora_b")
    adapters = [leaf[name] for leaf in leaves if projections.is_lora(leaf) for name in names]
    given = [x, *adapters, *([] if weights is None else [weights])]
    arrays = iter(with_summed_gradients(given, share.group))
    x = next(arrays)
    leaves = [
        with_children(leaf, **{name: share.of(next(arrays)) for name in names})
        if projections.is_lora(leaf)
        else leaf
        for leaf in leaves
    ]
    weights = next(arrays, None)
    part = _local(layer, formula, leaves, x, ids, weights, None if weights is None else mx.float32)
    whole = mx.distributed.all_sum(part, group=share.group)
    return whole.astype(dtype or rows_type(layer, x.dtype))


def _local(
    layer: Module,
    formula: Formula,
    leaves: list[Module],
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    dtype: mx.Dtype | None,
) -> mx.array:
    floats = [x]
    parts = [projections.gather(leaf, floats) for leaf in leaves]
    # The halves of a joined adapter's B would be copied on every call.
    is_adapted = None in parts and not formula.is_joined
    if is_adapted:
        parts = [
            part or lora.gather(leaf, floats) for part, leaf in zip(parts, leaves, strict=True)
        ]
    if formula.activation is None or None in parts:
        rows, is_kept = unfused.outputs(layer, formula, leaves, x, ids)
        return _summed(rows, weights if weights is None else mx.where(is_kept, weights, 0), dtype)
    if is_adapted:
        leaves = [leaf.get("linear", leaf) for leaf in leaves]
    if mx.result_type(*floats) != x.dtype:
        x, dtype = _promoted(leaves, x, dtype)
    winners: Winners | None = layer._winners
    if winners is None:
        return _fused(layer, formula, parts, x, ids, weights, dtype)
    return winners.run(
        partial(_fused, layer, formula, parts, x, ids, weights, dtype), leaves, x, ids
    )


def fused(
    layer: Module,
    formula: Formula,
    leaves: list[Module],
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
) -> mx.array:
    """With no tuning and no collectives."""
    x, dtype = _promoted(leaves, x, None)
    return _fused(layer, formula, list(map(projections.weights, leaves)), x, ids, weights, dtype)


def _promoted(
    leaves: list[Module], x: mx.array, dtype: mx.Dtype | None
) -> tuple[mx.array, mx.Dtype]:
    """The input in the type of stock's hidden values, and the type of stock's result."""
    for leaf in leaves[:-1]:
        x = x.astype(projections.result_type(leaf, x.dtype))
    return x, dtype or projections.result_type(leaves[-1], x.dtype)


def _fused(
    layer: Module,
    formula: Formula,
    parts: list[Any],
    x: mx.array,
    ids: mx.array,
    weights: mx.array | None,
    dtype: mx.Dtype | None,
) -> mx.array:
    assert formula.activation is not None
    if len(parts) == 3:
        gate, up, down = parts
    else:
        gate, up = projections.halves(parts[0]) if formula.is_joined else (None, parts[0])
        down = parts[1]
    share = getattr(layer, "_share", None)
    expert_map = share and share.expert_map
    return run_layer(x, ids, weights, gate, up, down, formula.activation, expert_map, dtype)


def _summed(rows: mx.array, weights: mx.array | None, dtype: mx.Dtype | None) -> mx.array:
    if weights is None:
        return rows
    return (rows * weights[..., None].astype(mx.float32)).sum(-2).astype(dtype or rows.dtype)
