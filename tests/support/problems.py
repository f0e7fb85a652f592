"""Random inputs."""

from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_moe import ExpertWeights, LoRA, _ext

DTYPES = (mx.bfloat16, mx.float16, mx.float32)


class Format(NamedTuple):
    mode: str
    bits: int
    group: int

    def __str__(self):
        return f"affine{self.bits}g{self.group}" if self.mode == "affine" else self.mode


AFFINE4, AFFINE8 = Format("affine", 4, 64), Format("affine", 8, 64)
MXFP4, MXFP8, NVFP4 = Format("mxfp4", 4, 32), Format("mxfp8", 8, 32), Format("nvfp4", 4, 16)
# Plain floating point, of the type that is asked for.
UNQUANTIZED = Format("unquantized", 0, 1)
# Every row of the extension's table that MLX's own layout has.
FORMATS = tuple(
    Format(mode.name, bits, group)
    for mode in _ext.modes()
    if mode.is_quantized and mode.name != "fp8"
    for bits in mode.widths
    for group in mode.group_sizes
)
# Each decoder once, with the shortest group that it allows.
DECODERS = tuple(format for format in FORMATS if format.group <= 32)


def evaluated(values, dtype=None):
    array = mx.array(values) if dtype is None else mx.array(values).astype(dtype)
    mx.eval(array)
    return array


def normal(rng, *shape, dtype=mx.bfloat16):
    return evaluated(rng.standard_normal(shape, np.float32), dtype)


def weights(rng, shape, format=AFFINE4, dtype=mx.bfloat16, *, bias=False, global_scale=True):
    """Any codes at all, with scales of both signs, so that a matmul of unit inputs is near 1."""
    *outer, k = shape
    if format == UNQUANTIZED:
        values = evaluated(rng.standard_normal(shape, np.float32) * max(k, 1) ** -0.5, dtype)
        return ExpertWeights(values, bias=normal(rng, *outer, dtype=dtype) if bias else None)
    words = rng.integers(0, 2**32, (*outer, k * format.bits // 32), np.uint32)
    groups = (*outer, k // format.group)
    size = max(k, 1) ** -0.5
    made = ExpertWeights(None, None, group_size=format.group, bits=format.bits, mode=format.mode)
    if format.mode == "affine":
        scales = rng.uniform(1, 4, groups) * rng.choice([-1, 1], groups) * size / 2**format.bits
        biases = -scales * (2**format.bits - 1) * rng.uniform(0.3, 0.7, groups)
        made.scales, made.biases = evaluated(scales, dtype), evaluated(biases, dtype)
    elif format.mode == "nvfp4":
        made.scales = evaluated(
            rng.integers(0, 0x20, groups, np.uint8) + np.uint8(0x58 * global_scale)
        )
        if global_scale:
            made.global_scale = evaluated(rng.uniform(4, 12, outer[:-1]) * size, mx.float32)
    else:
        middle = 127 + round(np.log2(size)) - (2 if format.mode == "mxfp4" else 7)
        made.scales = evaluated(rng.integers(middle - 1, middle + 2, groups, np.uint8))
    if format.mode == "mxfp8":
        codes = words.view(np.uint8)
        codes[codes & 0x7F == 0x7F] = 0
    made.weight = evaluated(words)
    if bias:
        made.bias = normal(rng, *outer, dtype=dtype)
    return made


def constant_weights(shape, value, dtype):
    """Affine weights that are all exactly `value`."""
    *outer, k = shape
    groups = (*outer, k // 32)
    arrays = mx.zeros((*outer, k // 8), mx.uint32), mx.zeros(groups, dtype)
    return ExpertWeights(*arrays, mx.full(groups, value, dtype), group_size=32, bits=4)


def fp8(rng, shape, block, size=1.0):
    """Any finite codes, and independent scales over a factor of 16, for values near `size`."""
    codes = rng.integers(0, 256, shape, np.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    counts = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    return evaluated(codes), evaluated(2 ** rng.uniform(-2, 2, counts) * size / 200, mx.float32)


def fp8_layer(rng, experts, width, hidden, block=(128, 128)):
    def projection(outputs, inputs):
        arrays = fp8(rng, (experts, outputs, inputs), block, inputs**-0.5)
        return ExpertWeights(*arrays, mode="fp8", block=block)

    return {
        "gate": projection(hidden, width),
        "up": projection(hidden, width),
        "down": projection(width, hidden),
    }


def quantized(made):
    """The arguments of gather_qmm for these weights."""
    options = {"group_size": made.group_size, "bits": made.bits, "mode": made.mode}
    return (made.weight, made.scales, made.biases), options | {"global_scale": made.global_scale}


def layer(rng, experts, width, hidden, formats=(AFFINE4,) * 3, dtype=mx.bfloat16, **options):
    gate, up, down = formats
    return {
        "gate": gate and weights(rng, (experts, hidden, width), gate, dtype, **options),
        "up": weights(rng, (experts, hidden, width), up, dtype, **options),
        "down": weights(rng, (experts, width, hidden), down, dtype, **options),
    }


def adapted(rng, layer, ranks=(8, 8, 8), dtype=mx.float32):
    """With an adapter on each of gate, up and down whose rank is not 0, of a like size."""
    inputs = {"gate": "down", "up": "down", "down": "up"}

    def with_lora(name, rank):
        if not (layer[name] and rank):
            return layer[name]
        (experts, n, _), k = layer[name].weight.shape, layer[inputs[name]].weight.shape[1]
        scale = rng.uniform(2, 20)
        a = rng.standard_normal((experts, rank, k)) * k**-0.5
        b = rng.standard_normal((experts, n, rank)) * rank**-0.5 / scale
        return replace(layer[name], lora=LoRA(evaluated(a, dtype), evaluated(b, dtype), scale))

    return {name: with_lora(name, rank) for name, rank in zip(inputs, ranks, strict=True)}


def skewed_ids(rng, shape, experts):
    """Half go to one expert and some are dropped, so that tiles are full, short and empty."""
    ids = rng.integers(-1, experts + 1, shape)
    return evaluated(np.where(rng.random(shape) < 0.5, experts // 2, ids).astype(np.int32))


def routed(rng, tokens, top_k, experts, width, dtype=mx.bfloat16):
    """x, ids and routing weights."""
    routing_weights = evaluated(rng.uniform(0.1, 1, (tokens, top_k)), dtype)
    x = normal(rng, tokens, width, dtype=dtype)
    return x, skewed_ids(rng, (tokens, top_k), experts), routing_weights


def misaligned(array):
    """The same values, contiguous, one element past an aligned address."""
    padded = mx.concatenate([mx.zeros(1, array.dtype), array.flatten()])
    view = padded[1:].reshape(array.shape)
    mx.eval(view)
    return view


def transposed_in_memory(array):
    view = mx.contiguous(array.T).T
    mx.eval(view)
    return view


def amid(array, filler):
    """The same values, aligned, with `filler` right before and after them."""
    fence = mx.full(64, filler, array.dtype)
    view = mx.concatenate([fence, array.flatten(), fence])[64:-64].reshape(array.shape)
    mx.eval(view)
    return view


# x's shape less K, w's batch, and the shapes of the left and right indices.
SIGNATURES = [
    ((4, 1, 1), (5,), None, (4, 3)),
    ((2, 4, 1, 1), (5,), None, (2, 4, 3)),
    ((6, 1), (5,), None, (6,)),
    ((1, 3, 1), (5,), None, (4, 3)),
    ((3, 7), (5,), (4,), (4,)),
    ((3, 2), (5,), (4, 1), (1, 2)),
    ((2, 3, 5), (4,), (2, 4), None),
    ((3, 19), (2, 3), None, (2, 3)),
    ((9,), (5,), None, ()),
    ((9,), (), (2,), (2,)),
    ((2, 1, 3), (4,), None, None),
    ((2, 35), (), None, None),
    ((), (), None, None),
    ((0, 1), (5,), None, (0,)),
    ((3, 0), (5,), None, (3,)),
]


def indices(rng, shape, batch):
    return (
        None if shape is None else evaluated(rng.integers(0, np.prod(batch) or 1, shape, np.int32))
    )
