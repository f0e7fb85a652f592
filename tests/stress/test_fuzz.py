"""Spoils the arguments of valid calls at random.

Each call must raise ValueError or TypeError, or else write the whole of its result.
"""

import copy
import dataclasses
import inspect
import random

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import problems
from support.poison import poisoned
from support.targets import entered

import mlx_moe
from mlx_moe import Activation, ExpertWeights, LoRA, PreshuffledScales, Routing
from stress.isolation import isolated

REAL_ENGINES = (*mlx_moe.engines(), "stock")
DTYPES = (
    *problems.DTYPES,
    *(mx.bool_, mx.int8, mx.uint8, mx.int16, mx.int32, mx.uint32, mx.int64, mx.uint64),
    mx.complex64,
)
JUNK = (
    *(
        None,
        True,
        False,
        -1,
        0,
        1,
        2,
        3,
        4,
        8,
        32,
        128,
        2**31 - 1,
        2**31,
        2**63 - 1,
        2**64,
        -(2**63),
    ),
    *(0.5, float("nan"), float("inf"), 10**400, "", "fp8", "mxfp4", "sigmoid", "relu2", "\0", b"x"),
    *((), (1, 1), (3, 5), (0, 128), (2**62, 2**62), (1, 2, 3), [1, 128], {}, object(), len),
    *(np.int64(2), np.zeros((5, 2)), mx.cpu, mx.float16, mx.int32, mx.array(1), mx.arange(4)),
)
# A call may rightly ask for gigabytes. It is then built, but not run.
MOST_BYTES = 1 << 22


def valid_calls():
    """Keyword arguments for each public name."""
    rng = np.random.default_rng(0)
    layer = problems.layer(rng, 4, 128, 64, bias=True)
    x, ids, weights = problems.routed(rng, 5, 2, 4, 128)
    routing = mlx_moe.sort_experts(ids, 4, block_size=2)
    a, a_scales = problems.fp8(rng, (5, 128), (1, 128))
    b, b_scales = problems.fp8(rng, (4, 40, 128), (16, 32))
    up, order = layer["up"], mx.array([2, 0, 3, 1])
    routed = {"x": x, "ids": ids, "weights": weights, "expert_map": order}
    matmul = {"w": up.weight, "scales": up.scales, "biases": up.biases, "rhs_indices": ids}
    scaled = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales, "indices": ids[:, 0]}
    model = {"model": nn.Sequential(mlx_moe.nn.SwitchGLU(64, 64, 2))}
    return [
        ("Activation", {"kind": "swiglu_oai", "alpha": 1.5, "limit": 7}),
        ("align_block_size", {"ids": ids, "block_size": 4, "num_experts": 4}),
        ("cast_back", {"codes": a, "scales": a_scales, "block": (1, 128)}),
        ("cast_back", {"codes": b, "scales": b_scales, "block": (16, 32)}),
        ("engine", {"name": "cpu"}),
        ("expert_mlp", routed | layer),
        ("expert_mlp", routed | problems.adapted(rng, layer)),
        ("expert_mlp", routed | problems.layer(rng, 4, 128, 64, (problems.NVFP4,) * 3)),
        ("expert_mlp", routed | problems.fp8_layer(rng, 4, 128, 64)),
        ("expert_mlp", routed | problems.layer(rng, 4, 128, 64, (problems.UNQUANTIZED,) * 3)),
        (
            "gather_mm",
            {"a": x[:, None, None], "b": problems.normal(rng, 4, 128, 9), "rhs_indices": ids},
        ),
        ("gather_qmm", matmul | {"x": x[:, None, None]}),
        ("gather_qmm", matmul | {"x": x[:, None, :64], "lhs_indices": ids, "transpose": False}),
        ("patch", model),
        ("per_block_cast", {"x": x.reshape(2, 5, 64)}),
        ("per_channel_cast", {"x": a, "x_scales": a_scales, "pos_to_token": routing.row_to_token}),
        ("per_token_cast", {"x": x}),
        ("permute", {"x": x, "routing": routing}),
        ("preshuffle_scales", {"scales": b_scales}),
        ("route", {"logits": x, "top_k": 2, "bias": x[0], "groups": 4, "top_groups": 2}),
        ("scaled_mm", scaled | {"a_block": (1, 128), "b_block": (16, 32)}),
        ("sort_chunks", {"sizes": order, "order": order, "rows": 6}),
        ("sort_experts", {"ids": ids, "num_experts": 4, "expert_map": order}),
        ("sort_mask", {"mask": ids > 1}),
        ("status", model),
        ("unpatch", model),
        (
            "unpermute",
            {"rows": mlx_moe.permute(x, routing), "routing": routing, "weights": weights},
        ),
    ]


def spoiled_array(array, chance):
    array = array if array.ndim else array[None]
    axis = chance.randrange(array.ndim)

    def noise():
        bits = np.frombuffer(chance.randbytes(array.nbytes), np.uint8)
        return mx.array(bits).view(array.dtype).reshape(array.shape)

    changes = (
        lambda: array.astype(chance.choice(DTYPES)),
        lambda: array[(*[slice(None)] * axis, slice(chance.choice([0, 1, -1])))],
        lambda: mx.concatenate([array, array], axis),
        lambda: mx.expand_dims(array, axis),
        lambda: array.flatten(),
        lambda: array.T,
        lambda: array[::-1],
        lambda: mx.broadcast_to(array[:1], array.shape),
        lambda: problems.misaligned(array),
        lambda: problems.transposed_in_memory(array),
        noise,
    )
    return chance.choice(changes)() if array.size else array


def spoiled(value, chance):
    if chance.random() < 0.2:
        return chance.choice(JUNK)
    if isinstance(value, mx.array):
        return spoiled_array(value, chance)
    if isinstance(value, Routing | LoRA):
        name = chance.choice(value._fields)
        return value._replace(**{name: spoiled(getattr(value, name), chance)})
    if isinstance(value, ExpertWeights):
        changed, name = copy.copy(value), chance.choice(dataclasses.fields(value)).name
        setattr(changed, name, spoiled(getattr(value, name), chance))
        return changed
    return chance.choice([*JUNK, PreshuffledScales(chance.choice(JUNK)), Activation("situ")])


def attempt(name, given, chance, target):
    """Whether the call gave a result."""
    function = getattr(mlx_moe, name)
    parameters = inspect.signature(function).parameters.values()
    names = sorted({*given, *(p.name for p in parameters if p.kind != p.VAR_KEYWORD)})
    changed = chance.sample(names, min(len(names), chance.choice([1, 1, 2, 3])))
    arguments = given | {key: spoiled(given.get(key), chance) for key in changed}
    positional = [arguments.pop(p.name) for p in parameters if p.kind == p.POSITIONAL_ONLY]
    # After a crash, the last line says which call it was.
    print(name, {key: brief(arguments.get(key)) for key in changed}, flush=True)
    try:
        result = function(*positional, **arguments)
    except (ValueError, TypeError):
        return False
    arrays = result if isinstance(result, tuple) else [result]
    if all(isinstance(a, mx.array) and a.nbytes < MOST_BYTES for a in arrays):
        poisoned(lambda: function(*positional, **arguments), target)
    return True


def brief(value):
    return (value.shape, value.dtype) if isinstance(value, mx.array) else repr(value)[:40]


def test_every_public_name_is_fuzzed():
    # The records are spoiled inside the calls that take them. The loader needs a checkpoint.
    others = {
        "ExpertWeights",
        "LoRA",
        "PreshuffledScales",
        "Routing",
        "engines",
        "install",
        "load",
        "load_expert_parallel",
    }
    assert {name for name, _ in valid_calls()} | others == set(mlx_moe.__all__)


@pytest.mark.parametrize(
    ("name", "turns"),
    [
        *((name, 40) for name in REAL_ENGINES),
        *(pytest.param(name, 1000, marks=pytest.mark.long) for name in REAL_ENGINES),
        pytest.param("sim:simdgroup", 100, marks=pytest.mark.long),
    ],
)
@isolated
def test_spoiled_arguments(name, turns):
    with entered(name) as target:
        chance, calls = random.Random(turns), valid_calls()
        outcomes = [attempt(*call, chance, target) for call in calls * turns]
    assert 0.1 < np.mean(outcomes) < 0.9, "the fuzz needs both results and refusals"
