"""An expert layer's projections, for programs that do not have mlx-lm's."""

import mlx.core as mx
import mlx.nn as nn

from mlx_moe._models.projections import product


class QuantizedSwitchLinear(nn.Module):  # type: ignore[misc]
    def __init__(
        self, linear: "SwitchLinear", group_size: int | None, bits: int | None, mode: str
    ) -> None:
        super().__init__()
        weight, scales, *biases = mx.quantize(linear.weight, group_size, bits, mode=mode)
        self.weight, self.scales, self.biases = weight, scales, biases[0] if biases else None
        self.group_size, self.bits, self.mode = group_size, bits, mode
        if "bias" in linear:
            self.bias = linear.bias
        self.freeze()

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        return product(self, x, indices)


class SwitchLinear(nn.Module):  # type: ignore[misc]
    def __init__(self, input_dims: int, output_dims: int, num_experts: int, bias: bool) -> None:
        super().__init__()
        bound = input_dims**-0.5
        self.weight = mx.random.uniform(-bound, bound, (num_experts, output_dims, input_dims))
        if bias:
            self.bias = mx.zeros((num_experts, output_dims))

    def __call__(self, x: mx.array, indices: mx.array, sorted_indices: bool = False) -> mx.array:
        return product(self, x, indices)

    def to_quantized(
        self, group_size: int | None = None, bits: int | None = None, mode: str = "affine"
    ) -> QuantizedSwitchLinear:
        return QuantizedSwitchLinear(self, group_size, bits, mode)
