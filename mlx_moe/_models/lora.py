"""A projection inside a LoRA adapter, such as mlx-lm's `LoRASwitchLinear`."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._models import projections
from mlx_moe._models.swap import Module, stock_class, with_children
from mlx_moe._ops.gather_qmm import matmul
from mlx_moe._weights import ExpertWeights, LoRA

_CHILDREN = frozenset(["linear", "dropout", "lora_a", "lora_b"])

_verdicts: dict[Callable[..., Any], bool] = {}


def is_plain(leaf: Module) -> bool:
    """Whether the leaf adds `scale * B @ A @ dropout(x)` to its projection, and does no more."""
    if leaf.keys() != _CHILDREN or not isinstance(vars(leaf).get("scale"), int | float):
        return False
    code = stock_class(leaf).__call__
    if code not in _verdicts:
        _verdicts[code] = _gives_the_term(leaf)
    return _verdicts[code]


def _gives_the_term(leaf: Module) -> bool:
    a, b, x = mx.random.normal((3, 2, 8, 8), key=mx.random.key(0))
    # Inputs of two sizes show a clamp.
    rows, ids = x[:, :1] * mx.array([0.1, 100])[:, None, None], mx.array([1, 0], mx.uint32)
    copy = with_children(
        leaf, lora_a=a, lora_b=b, dropout=lambda x: -x, linear=lambda x, *_, **__: 2 * x
    )
    copy.scale = 3.0
    expected = 2 * rows - 3 * rows @ (b @ a)[ids].swapaxes(1, 2)
    try:
        return projections.agrees(copy(rows, ids), expected)
    except Exception:  # Someone else's code can raise anything.
        return False


def gather(leaf: Module, floats: list[mx.array]) -> ExpertWeights | None:
    """`projections.gather` for a leaf whose adapter the kernels can take along."""
    if not is_plain(leaf):
        return None
    dropout = leaf["dropout"]
    if type(dropout) is not nn.Dropout or (dropout.training and dropout._p_1 != 1):
        return None
    own = projections.gather(leaf["linear"], floats)
    if own is not None:
        own.lora = LoRA(leaf["lora_a"], leaf["lora_b"], leaf.scale)
    return own


def term(leaf: Module, x: mx.array, ids: mx.array) -> mx.array:
    """What a plain leaf adds to its projection, as two of our matmuls."""
    rows = leaf["dropout"](x)
    for stack in leaf["lora_a"], leaf["lora_b"]:
        rows = matmul(rows, ExpertWeights(stack), ids, True, None)
    scaled: mx.array = leaf.scale * rows
    return scaled.astype(x.dtype)
