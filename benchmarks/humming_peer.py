"""The two matmuls of Humming (`humming-kernels` 0.1.20), which vLLM runs on Hopper.

They are timed alone and at their best: on repacked weights, from a routing table that is made
beforehand, in a CUDA graph. So there is no sort, activation, weighted sum or host time. Zero points
are integers, where MLX's format has a floating bias.
"""

import json
import statistics
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import numpy as np
import torch
from humming.layer import HummingLayer
from humming.schema import HummingWeightSchema
from humming.tune import get_heuristics_config

from mlx_moe._bench.layers import Model
from mlx_moe.reference.arrays import Array

DISTINCT_MATRICES = 4


def _table(ids: Array, block: int) -> dict[str, torch.Tensor]:
    """Each expert's slots, padded to whole blocks with the count of slots."""
    experts = np.unique(ids)
    slots = [np.flatnonzero(ids == expert) for expert in experts]
    padded = [np.pad(own, (0, -len(own) % block), constant_values=ids.size) for own in slots]
    arrays = {
        "sorted_ids": np.concatenate(padded),
        "expert_ids": np.repeat(experts, [len(own) // block for own in padded]),
        "num_tokens_padded": sum(map(len, padded)),
    }
    return {name: torch.tensor(a, dtype=torch.int32, device="cuda") for name, a in arrays.items()}


class _Matmul:
    def __init__(self, model: Model, n: int, k: int, slots_per_row: int) -> None:
        weights = (
            {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"}
            if model.mode == "mxfp4"
            else {"dtype": f"uint{model.bits}", "has_zero_point": True, "is_fp_zero_point": False}
        )
        with torch.device("cuda"):
            self.layer = HummingLayer(
                shape_n=n,
                shape_k=k,
                num_experts=model.experts,
                weight_config=weights | {"group_size": model.group_size},
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                torch_dtype=torch.bfloat16,
            )
            self.matrices = torch.randn(DISTINCT_MATRICES, n, k, dtype=torch.bfloat16) * k**-0.5
        parts = HummingWeightSchema.quant_tensor(
            self.matrices, self.layer.weight_schema, torch.bfloat16
        )
        copies = model.experts // DISTINCT_MATRICES
        self.layer.load_from_tensors(
            {name: torch.cat([a] * copies) for name, a in parts.items() if a is not None and a.ndim}
        )
        self.layer.transform()
        self.tuning = get_heuristics_config(
            layer_config=self.layer.humming_config, gemm_type="indexed"
        )
        self.slots_per_row = slots_per_row
        # The check is against unquantized weights.
        self.most_error = 2.7 / 2**model.bits

    def calls(self, routings: list[Array]) -> list[Callable[[], object]]:
        slots, (_, n, k) = routings[0].size, self.matrices.shape
        config = next(own for low, high, own in self.tuning if low < slots <= high)
        x = torch.randn(slots // self.slots_per_row, k, device="cuda", dtype=torch.bfloat16)
        out = torch.empty(slots, n, device="cuda", dtype=torch.bfloat16)
        call = partial(
            self.layer,
            x,
            outputs=out,
            top_k=self.slots_per_row,
            valid_shape_m=slots,
            compute_config=json.dumps({"gemm_type": "indexed"}),
            tuning_config=json.dumps(config),
        )
        calls: list[Callable[[], object]] = [
            partial(call, **_table(ids, config["block_shape"][0])) for ids in routings
        ]
        calls[0]()
        expected = self.matrices[routings[0][-1] % DISTINCT_MATRICES].float() @ x[-1].float()
        if not (out[-1] - expected).norm() < self.most_error * expected.norm():
            raise SystemExit("Humming's result differs from the float32 product")
        return calls


class HummingMatmuls:
    def __init__(self, model: Model) -> None:
        torch.cuda.empty_cache()
        self.matmuls = [
            _Matmul(model, 2 * model.hidden, model.width, model.top_k),
            _Matmul(model, model.width, model.hidden, 1),
        ]

    def seconds(self, routings: list[mx.array]) -> float:
        # Copies, since reading the ids themselves would move them to the host.
        flat = [np.array(ids + 0).ravel().astype(np.int64) for ids in routings]
        first, second = (matmul.calls(flat) for matmul in self.matmuls)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for pair in zip(first, second, strict=True):
                for call in pair:
                    call()

        def once() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end)) / 1e3 / len(routings)

        return statistics.median(once() for _ in range(9))
