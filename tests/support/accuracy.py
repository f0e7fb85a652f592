"""The accuracy that the manual promises, as checks against the reference."""

import mlx.core as mx
import numpy as np

import mlx_moe
from mlx_moe import reference
from support.poison import poisoned
from support.problems import quantized

# Each element of a matmul is within C * eps * sum(|x||w|).
C = 4


def eps(dtype, engine, is_unquantized=False):
    # Like MLX's own, the NAX engine takes float32 as TF32, and on a GPU stock may do the same.
    allows_tf32 = engine.kind == "nax" or (engine.kind == "stock" and engine.on_gpu)
    # MLX does so on CUDA too, for weights that are not quantized.
    allows_tf32 |= engine.kind == "cuda" and is_unquantized
    if dtype == mx.float32:
        return 2.0**-10 if allows_tf32 else 2.0**-23
    return 2.0**-7 if dtype == mx.bfloat16 else 2.0**-10


def rms(values, **axis):
    return np.sqrt(np.mean(np.square(values), **axis))


def assert_within(got, expected, bound):
    assert got.shape == expected.shape
    wrong = ~(np.abs(got - expected) <= bound) & ~(np.isnan(got) & np.isnan(expected))
    first = tuple(np.argwhere(wrong)[0].tolist()) if wrong.any() else None
    assert first is None, (
        f"{wrong.sum()} of {wrong.size} elements are wrong, first {first}:"
        f" {got[first]} for {expected[first]}"
    )


def assert_close(got, expected, dtype, engine, is_unquantized=False):
    """For results of several rounded steps. A row that should be zero must be exactly zero.

    float32 gets more steps, since its sums round as much as its results do.
    """
    step = eps(dtype, engine, is_unquantized)
    steps = 64 if step < 1e-6 else 8
    size = np.abs(expected) + (rms(expected, axis=-1, keepdims=True) if expected.size else 0)
    assert_within(got, expected, steps * step * size)


def check_matmul(engine, x, made, left=None, right=None, transpose=True, **hints):
    arrays, options = quantized(made)
    arguments = (x, *arrays, left, right, transpose)
    dtype = x.dtype if made.biases is None else mx.result_type(x, made.scales)
    assert mlx_moe.gather_qmm(*arguments, **options).dtype == dtype
    got = poisoned(lambda: mlx_moe.gather_qmm(*arguments, **options, **hints), engine)
    expected = reference.gather_qmm(*arguments, **options)
    magnitudes = reference.gather_qmm(*arguments, **options, absolute=True)
    assert_within(got, expected, C * eps(dtype, engine) * magnitudes)
    # That bound is for the worst case, and would let one missing term in a long sum pass.
    if got.size >= 64 and not np.isnan(expected).any():
        typical = max(2 * eps(dtype, engine), 2.0**-19)
        assert rms(got - expected) <= typical * rms(expected)
    return got


def check_layer(engine, x, ids, weights, **options):
    dtype = options.get("dtype", x.dtype)
    assert mlx_moe.expert_mlp(x, ids, weights, **options).dtype == dtype
    widths = (options["up"].weight.shape[1], options["down"].weight.shape[1])
    scratch = [ids.size * width * x.itemsize for width in widths]
    got = poisoned(lambda: mlx_moe.expert_mlp(x, ids, weights, **options), engine, scratch)
    coarser = max(dtype, x.dtype, key=lambda type: eps(type, engine))
    is_unquantized = all(w.scales is None for w in map(options.get, ("gate", "up", "down")) if w)
    expected = reference.expert_mlp(x, ids, weights, **options)
    assert_close(got, expected, coarser, engine, is_unquantized)
    return got
