"""Products that read more than 2^31 bytes or elements into an operand."""

import mlx.core as mx
import numpy as np
import pytest
from support import problems
from support.accuracy import check_matmul
from support.problems import AFFINE8, evaluated, normal

import mlx_moe

pytestmark = pytest.mark.long


def after_zeros(array, count):
    return evaluated(mx.pad(array, [(count, 0)] + [(0, 0)] * (array.ndim - 1)))


def test_expert_past_two_gigabytes(engine, rng):
    engine.needs_memory(3)
    made = problems.weights(rng, (1, 64, 8192), AFFINE8)
    x, ids = normal(rng, 1, 1, 8192), mx.array([0])
    near = check_matmul(engine, x, made, None, ids)

    before = 2**31 // made.weight.nbytes
    arrays, options = problems.quantized(made)
    arrays = [after_zeros(array, before) for array in arrays]
    far = mlx_moe.gather_qmm(x, *arrays, None, ids + before, **options)
    np.testing.assert_array_equal(mlx_moe.reference.to_numpy(far), near)


def test_row_past_2_to_the_31_elements(engine, rng):
    if engine.kind == "stock":
        pytest.skip("MLX's own gather_qmm crashes here on the CPU: its offset into x has 32 bits")
    engine.needs_memory(5)
    made = problems.weights(rng, (1, 64, 8192), AFFINE8)
    x, ids = normal(rng, 1, 1, 8192), mx.array([0])
    near = check_matmul(engine, x, made, ids, ids)

    before = 2**31 // x.size
    arrays, options = problems.quantized(made)
    far = mlx_moe.gather_qmm(after_zeros(x, before), *arrays, ids + before, ids, **options)
    np.testing.assert_array_equal(mlx_moe.reference.to_numpy(far), near)
