"""Expert layers with the call shape and parameter names of mlx-lm's."""

from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._activation import Activation, as_activation
from mlx_moe._models.experts import Experts, mix

# mlx-lm's LoRA, GPTQ and dequantizing only see projections of its own class.
try:
    from mlx_lm.models.switch_layers import SwitchLinear
except ImportError:
    from mlx_moe._models.leaves import SwitchLinear

__all__ = ["SwitchGLU", "SwitchMLP"]

_AnyActivation = str | Activation | Callable[..., mx.array]


class _Switch(Experts, nn.Module):  # type: ignore[misc]
    # So there is no other code to compare it with.
    is_the_formula = True

    def __init__(self, activation: _AnyActivation) -> None:
        super().__init__()
        self.activation = activation if callable(activation) else as_activation(activation)

    def __call__(self, x: mx.array, indices: mx.array, weights: mx.array | None = None) -> mx.array:
        """`x` [..., H] and `indices` [..., k] give [..., k, H], or its sum with `weights`."""
        return mix(self, x, indices, weights)


class SwitchGLU(_Switch):
    """`down_proj(activation(gate_proj(x), up_proj(x)))` for each chosen expert.

    Each projection can be quantized, as by `mlx.nn.quantize`, or not. `activation` is a name, an
    `Activation`, or a callable that takes `(up, gate)`, as mlx-lm's do.
    """

    def __init__(
        self,
        input_dims: int,
        hidden_dims: int,
        num_experts: int,
        activation: _AnyActivation = "swiglu",
        bias: bool = False,
    ) -> None:
        super().__init__(activation)
        self.gate_proj = SwitchLinear(input_dims, hidden_dims, num_experts, bias)
        self.up_proj = SwitchLinear(input_dims, hidden_dims, num_experts, bias)
        self.down_proj = SwitchLinear(hidden_dims, input_dims, num_experts, bias)


class SwitchMLP(_Switch):
    """`fc2(activation(fc1(x)))` for each chosen expert. Otherwise like `SwitchGLU`."""

    def __init__(
        self,
        input_dims: int,
        hidden_dims: int,
        num_experts: int,
        activation: _AnyActivation = "gelu_tanh",
        bias: bool = False,
    ) -> None:
        super().__init__(activation)
        if isinstance(self.activation, Activation) and self.activation.needs_gate:
            raise ValueError(f"SwitchMLP has no gate, but {self.activation} needs one")
        self.fc1 = SwitchLinear(input_dims, hidden_dims, num_experts, bias)
        self.fc2 = SwitchLinear(hidden_dims, input_dims, num_experts, bias)
