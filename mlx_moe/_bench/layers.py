"""Expert layers with the shapes of real models and random weights."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import mlx.core as mx
import numpy as np

from mlx_moe import reference
from mlx_moe._bench.timing import LONGEST_CHAIN, Chain
from mlx_moe._ops.expert_mlp import expert_mlp
from mlx_moe._weights import ExpertWeights, named_arrays
from mlx_moe.reference.arrays import Array

# (x, ids, routing weights) -> the summed output
LayerCall = Callable[[mx.array, mx.array, mx.array], mx.array]

UNQUANTIZED = "unquantized"
# Quantizing every expert would take minutes, so this many matrices take turns.
_DISTINCT_MATRICES = 5


@dataclass(frozen=True)
class Model:
    experts: int
    top_k: int
    width: int
    hidden: int
    mode: str = "affine"  # Or UNQUANTIZED.
    bits: int = 4
    group_size: int = 64


MODELS = {
    "qwen3-30b": Model(128, 8, 2048, 768),
    "gpt-oss-20b": Model(32, 4, 2880, 2880, "mxfp4", 4, 32),
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
    "deepseek-v3": Model(256, 8, 7168, 2048),
    "qwen3.5-35b": Model(256, 8, 2048, 512),
    "qwen3-next-80b": Model(512, 10, 2048, 512),
    "gemma-4-26b": Model(128, 8, 2816, 704),
    "minimax-m2": Model(256, 8, 3072, 1536, bits=3),
    "qwen3.8-flash-next": Model(512, 10, 2560, 640),
    "glm-5.3-flash": Model(288, 8, 4096, 2048),
    "deepseek-v4-flash": Model(256, 6, 4096, 2048, "mxfp4", 4, 32),
}


def random_weights(model: Model, n: int, k: int, dtype: mx.Dtype) -> ExpertWeights:
    shape = (min(_DISTINCT_MATRICES, model.experts), n, k)
    values = (mx.random.normal(shape) * k**-0.5).astype(dtype)
    turns = mx.arange(model.experts) % shape[0]
    # Each expert still differs, so that reading the wrong one shows.
    factors = mx.random.uniform(0.7, 1.3, (model.experts, 1, 1)).astype(dtype)
    if model.mode == UNQUANTIZED:
        mx.eval(weight := values[turns] * factors)
        return ExpertWeights(weight)
    # MLX's 1-bit format does not work on CUDA.
    stream = mx.cpu if model.bits == 1 else None
    quantized = mx.quantize(values, model.group_size, model.bits, mode=model.mode, stream=stream)
    arrays = [array[turns] for array in quantized]
    if model.mode == "affine":
        arrays[1:] = [array * factors for array in arrays[1:]]
    mx.eval(arrays)
    return ExpertWeights(*arrays, group_size=model.group_size, bits=model.bits, mode=model.mode)


def routing(
    model: Model, tokens: int, rng: np.random.Generator, *, skewed: bool = True
) -> mx.array:
    """Distinct experts for each token.

    Skewed routing is fitted to a real model's: at 512 tokens and top-8 of 256, the median expert
    has 7 rows and a fifth have none, while those with over 32 hold more than half of all rows.
    """
    ranks = rng.standard_exponential((tokens, model.experts), np.float32)
    if skewed:
        ranks /= rng.permutation(_popularity(model.experts))
    return mx.array(np.argpartition(ranks, model.top_k - 1)[:, : model.top_k].astype(np.uint32))


@cache
def _popularity(experts: int) -> Array:
    """Quantiles of a gamma distribution. Among many experts, one is on nearly every token."""
    draws = np.random.default_rng(0).gamma(0.5, size=1 << 16)
    shares: Array = np.quantile(draws, (np.arange(experts) + 0.5) / experts)
    shares[-1] *= max(1, experts / 32)
    return shares


@partial(mx.compile, shapeless=True)
def _swiglu(gate: mx.array, up: mx.array) -> mx.array:
    return gate * mx.sigmoid(gate) * up


class Layer:
    def __init__(self, model: Model, dtype: mx.Dtype = mx.bfloat16) -> None:
        self.model, self.dtype = model, dtype
        self.gate = random_weights(model, model.hidden, model.width, dtype)
        self.up = random_weights(model, model.hidden, model.width, dtype)
        self.down = random_weights(model, model.width, model.hidden, dtype)

    @property
    def bytes_per_expert(self) -> float:
        arrays = [a for w in (self.gate, self.up, self.down) for a in named_arrays(w).values()]
        return sum(array.nbytes for array in arrays) / self.model.experts

    def inputs(self, tokens: int) -> tuple[mx.array, mx.array]:
        """x and routing weights."""
        x = mx.random.normal((tokens, self.model.width)).astype(self.dtype)
        weights = mx.softmax(mx.random.normal((tokens, self.model.top_k)), -1).astype(self.dtype)
        mx.eval(x, weights)
        return x, weights

    def ours(self, x: mx.array, ids: mx.array, weights: mx.array) -> mx.array:
        return expert_mlp(x, ids, weights, gate=self.gate, up=self.up, down=self.down)

    def stock(self, x: mx.array, ids: mx.array, weights: mx.array) -> mx.array:
        """The operations that mlx-lm runs for this layer, which trust their ids."""
        rows, experts, sorts = x[:, None, None], ids, ids.size >= 64
        if sorts:
            order = mx.argsort(ids.flatten())
            rows, experts = x[:, None][order // ids.shape[-1]], ids.flatten()[order]

        def project(rows: mx.array, w: ExpertWeights) -> mx.array:
            if w.scales is None:
                matrices = w.weight.swapaxes(-1, -2)
                return mx.gather_mm(rows, matrices, rhs_indices=experts, sorted_indices=sorts)
            arrays = rows, w.weight, w.scales, w.biases, None, experts
            return mx.gather_qmm(*arrays, True, w.group_size, w.bits, w.mode, sorted_indices=sorts)

        y = project(_swiglu(project(rows, self.gate), project(rows, self.up)), self.down)
        y = y[mx.argsort(order)] if sorts else y
        return (y.reshape(*ids.shape, -1) * weights[..., None]).sum(-2)

    def exact(self, x: mx.array, ids: mx.array, weights: mx.array) -> Array:
        return reference.expert_mlp(x, ids, weights, gate=self.gate, up=self.up, down=self.down)


def relative_error(got: mx.array, expected: Array | mx.array) -> float:
    """The worst row's error over its size, so that one bad row cannot hide among many."""
    wide = reference.to_numpy(expected).astype(np.float64)
    errors = np.linalg.norm(reference.to_numpy(got) - wide, axis=-1)
    return float(np.max(errors / np.linalg.norm(wide, axis=-1)))


class Workload:
    """Inputs for a layer. Each call of a chain routes anew, so that no cache holds its experts."""

    def __init__(self, layer: Layer, tokens: int, *, skewed: bool = True) -> None:
        rng = np.random.default_rng(tokens)
        count = max(2, min(LONGEST_CHAIN, 16384 // tokens))
        self.layer = layer
        self.routings = [routing(layer.model, tokens, rng, skewed=skewed) for _ in range(count)]
        self.x, self.weights = layer.inputs(tokens)
        self._turns = itertools.cycle(self.routings)
        self.experts_used = float(np.mean([len(np.unique(np.array(ids))) for ids in self.routings]))
        # On CUDA, what the host has touched moves to the device at its next use.
        mx.eval([ids.sum() for ids in self.routings])
        mx.clear_cache()

    def next_ids(self) -> mx.array:
        return next(self._turns)

    def first(self, call: LayerCall) -> mx.array:
        return call(self.x, self.routings[0], self.weights)

    def chain(self, call: LayerCall) -> Chain:
        """Each call takes the last one's output, added to x as a residual would be."""

        def calls(count: int) -> mx.array:
            y = call(self.x, self.next_ids(), self.weights)
            for _ in range(count - 1):
                y = call(self.x + y, self.next_ids(), self.weights)
            return y

        return calls

    @property
    def weight_bytes(self) -> float:
        """What a call has to read, on average."""
        return self.experts_used * self.layer.bytes_per_expert

    @property
    def operations(self) -> int:
        return 6 * self.routings[0].size * self.layer.model.width * self.layer.model.hidden
