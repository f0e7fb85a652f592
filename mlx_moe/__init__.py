"""Fast Mixture-of-Experts layers for MLX."""

import importlib
from typing import TYPE_CHECKING

from mlx_moe import _backend  # noqa: F401  (explains a wrong MLX before anything else trips on it)
from mlx_moe._activation import Activation
from mlx_moe._blocks import PreshuffledScales, preshuffle_scales
from mlx_moe._engines import engine, engines
from mlx_moe._ops.casts import cast_back, per_block_cast, per_channel_cast, per_token_cast
from mlx_moe._ops.expert_mlp import expert_mlp
from mlx_moe._ops.gather_mm import gather_mm
from mlx_moe._ops.gather_qmm import gather_qmm
from mlx_moe._ops.permute import permute, unpermute
from mlx_moe._ops.route import route
from mlx_moe._ops.scaled_mm import scaled_mm
from mlx_moe._ops.sort import Routing, align_block_size, sort_chunks, sort_experts, sort_mask
from mlx_moe._weights import ExpertWeights, LoRA

if TYPE_CHECKING:
    from mlx_moe._checkpoints.hook import install
    from mlx_moe._checkpoints.loading import load
    from mlx_moe._checkpoints.parallel import load_expert_parallel
    from mlx_moe._models.patching import patch, status, unpatch

    __version__: str

__all__ = [
    "Activation",
    "ExpertWeights",
    "LoRA",
    "PreshuffledScales",
    "Routing",
    "align_block_size",
    "cast_back",
    "engine",
    "engines",
    "expert_mlp",
    "gather_mm",
    "gather_qmm",
    "install",
    "load",
    "load_expert_parallel",
    "patch",
    "per_block_cast",
    "per_channel_cast",
    "per_token_cast",
    "permute",
    "preshuffle_scales",
    "route",
    "scaled_mm",
    "sort_chunks",
    "sort_experts",
    "sort_mask",
    "status",
    "unpatch",
    "unpermute",
]

# These import NumPy or mlx.nn, which most programs need not wait for.
_LAZY_MODULES = ("nn", "reference")
_LAZY_FUNCTIONS = {
    "install": "_checkpoints.hook",
    "load": "_checkpoints.loading",
    "load_expert_parallel": "_checkpoints.parallel",
    "patch": "_models.patching",
    "status": "_models.patching",
    "unpatch": "_models.patching",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("mlx-moe-kernels")
    if name in _LAZY_MODULES:
        return importlib.import_module(f"mlx_moe.{name}")
    if name in _LAZY_FUNCTIONS:
        return getattr(importlib.import_module(f"mlx_moe.{_LAZY_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module 'mlx_moe' has no attribute {name!r}")
