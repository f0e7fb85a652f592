"""PyTorch's two grouped bfloat16 matmuls alone: unquantized, with no sort, activation or sum."""

import mlx.core as mx
import numpy as np
import torch
from triton.testing import do_bench

from mlx_moe._bench.layers import Model


def _normal(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


class GroupedMatmuls:
    def __init__(self, model: Model) -> None:
        torch.cuda.empty_cache()
        shapes = (2 * model.hidden, model.width), (model.width, model.hidden)
        self.stacks = [
            _normal(model.experts, n, k).mul_(k**-0.5).transpose(1, 2) for n, k in shapes
        ]

    def seconds(self, routings: list[mx.array]) -> float:
        ids = routings[0]
        # A copy, since reading the ids themselves would move them to the host.
        counts = np.bincount(np.array(ids + 0).ravel(), minlength=len(self.stacks[0]))
        ends = torch.tensor(counts.cumsum(), device="cuda", dtype=torch.int32)
        operands = [(_normal(ids.size, stack.shape[1]), stack) for stack in self.stacks]

        def matmuls() -> list[torch.Tensor]:
            return [torch._grouped_mm(rows, stack, offs=ends) for rows, stack in operands]

        last = int(np.flatnonzero(counts)[-1])
        for got, (rows, stack) in zip(matmuls(), operands, strict=True):
            torch.testing.assert_close(got[-1], rows[-1] @ stack[last], atol=0.05, rtol=0.05)
        return float(do_bench(matmuls, warmup=2, rep=20, return_mode="median")) / 1e3
