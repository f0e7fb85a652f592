"""Adapters inside the expert layer."""

from dataclasses import replace

import mlx.core as mx
import pytest
from support import problems
from support.accuracy import check_layer
from support.problems import AFFINE4, MXFP4, UNQUANTIZED, evaluated

import mlx_moe
from mlx_moe import LoRA

RANKS = [(0, 8, 0), (4, 0, 0), (0, 0, 3), (5, 12, 1), (20, 20, 36)]


@pytest.mark.long_if_simulated
def test_on_every_tile(engine, tile, rng):
    layer = problems.adapted(rng, problems.layer(rng, 5, 128, 64, bias=True))
    with tile():
        check_layer(engine, *problems.routed(rng, 37, 3, 5, 128), **layer)


@pytest.mark.parametrize("tokens", [2, 50])
@pytest.mark.parametrize("ranks", RANKS, ids=str)
@pytest.mark.long_if_simulated
def test_each_projection_has_its_own_rank(engine, rng, ranks, tokens):
    layer = problems.adapted(rng, problems.layer(rng, 4, 64, 64), ranks)
    check_layer(engine, *problems.routed(rng, tokens, 2, 4, 64), **layer)


@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("dtype", problems.DTYPES, ids=str)
@pytest.mark.long_if_simulated
def test_ragged_widths_with_no_gate_and_no_sum(engine, rng, dtype, tokens):
    layer = problems.layer(rng, 3, 41, 27, (None, UNQUANTIZED, UNQUANTIZED), dtype)
    x, ids, _ = problems.routed(rng, tokens, 2, 3, 41, dtype)
    check_layer(engine, x, ids, None, **problems.adapted(rng, layer, dtype=dtype))


@pytest.mark.parametrize("tokens", [3, 40])
@pytest.mark.long_if_simulated
def test_adapters_follow_the_expert_map(engine, rng, tokens):
    layer = problems.adapted(rng, problems.layer(rng, 3, 64, 64, (MXFP4, AFFINE4, MXFP4)))
    layer["up"].lora = layer["up"].lora._replace(b=layer["up"].lora.b.astype(mx.bfloat16))
    layer["gate"].lora = layer["gate"].lora._replace(a=layer["gate"].lora.a.astype(mx.float16))
    layer["down"].lora = LoRA(*map(problems.transposed_in_memory, layer["down"].lora[:2]))
    x, ids, weights = problems.routed(rng, tokens, 3, 6, 64)
    ids, expert_map = evaluated(ids, mx.int64), mx.array([2, -1, 7, 1, 0, 2])
    check_layer(engine, x, ids, weights, **layer, expert_map=expert_map)


def test_a_token_has_the_same_bits_in_any_small_batch(engine, rng):
    if engine.kind in ("stock", "cuda"):
        pytest.skip("only Apple GPUs and the CPU promise this")
    layer = problems.adapted(rng, problems.layer(rng, 3, 128, 64))
    inputs = problems.routed(rng, 8, 2, 3, 128)
    together = mlx_moe.expert_mlp(*inputs, **layer)
    for at in range(8):
        alone = mlx_moe.expert_mlp(*(array[at : at + 1] for array in inputs), **layer)
        assert mx.array_equal(alone[0], together[at])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, s: (a, b, s), "up.lora is a tuple, but needs to be LoRA"),
        (lambda a, b, s: LoRA(a, None), "up.lora.b is a NoneType"),
        (lambda a, b, s: LoRA(a, b, "2"), "up.lora.scale is a str"),
        (lambda a, b, s: LoRA(a, b, mx.array(s)), "up.lora.scale is a array"),
        (lambda a, b, s: LoRA(a[1:], b), r"up.lora.a has shape \(2, 8, 128\), but needs \(3,"),
        (lambda a, b, s: LoRA(a, b[..., :4]), r"up.lora.b has shape .* needs \(3, 64, 8\)"),
        (lambda a, b, s: LoRA(a[:, :0], b[..., :0]), "the rank of up.lora.a is 0"),
        (lambda a, b, s: LoRA(a[0], b), "up.lora.a has shape"),
        (lambda a, b, s: LoRA(a, b.astype(mx.int32)), "up.lora.b has type int32"),
    ],
)
def test_a_bad_adapter_is_named(rng, change, message):
    layer = problems.adapted(rng, problems.layer(rng, 3, 128, 64))
    layer["up"] = replace(layer["up"], lora=change(*layer["up"].lora))
    with pytest.raises(ValueError, match=message):
        mlx_moe.expert_mlp(*problems.routed(rng, 2, 2, 3, 128), **layer)
