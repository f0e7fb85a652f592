"""A real checkpoint. GRANITE may name a folder that `mlx_lm.convert -q` already made of it."""

import math
import os
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

import mlx_moe
from models import tiny
from models.processes import COMMAND, rank_results, served_answer

pytestmark = pytest.mark.long

TEXT = (
    "The river rises in the mountains and flows north for six hundred miles before it reaches the"
    " sea. In spring the melting snow doubles its width, and the farmers who live along its banks"
    " move their cattle to higher ground. By late summer the water is so low that children can walk"
    " across it. The first bridge was built of wood, and burned down twice; the stone one that"
    " replaced it still carries the main road into town. A market is held beside it every Saturday,"
    " where people sell bread, cheese, apples and fish. Visitors often ask how old the market is,"
    " but nobody knows for sure. The capital of France is"
)


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    if given := os.environ.get("GRANITE"):
        return Path(given)
    folder = tmp_path_factory.mktemp("granite") / "converted"
    mlx_lm.convert("ibm-granite/granite-3.1-1b-a400m-instruct", str(folder), quantize=True)
    return folder


def test_logits_perplexity_and_memory(granite):
    model, tokenizer = mlx_lm.load(granite)
    tokens = mx.array(tokenizer.encode(TEXT))
    stock = model(tokens[None])[0].astype(mx.float32)
    mx.eval(stock)
    mx.synchronize()
    before = mx.get_active_memory()
    assert len(mlx_moe.patch(model, strict=True).fused) == 24
    mx.synchronize()
    assert mx.get_active_memory() < 1.01 * before

    patched = model(tokens[None])[0].astype(mx.float32)
    error = mx.median(tiny.row_errors(patched, stock)).item()
    perplexities = [
        math.exp(nn.losses.cross_entropy(logits[:-1], tokens[1:], reduction="mean").item())
        for logits in (stock, patched)
    ]
    print(f"{tokens.size} tokens: median error {error:.2%}, perplexities {perplexities}")
    assert patched[-1].argmax() == stock[-1].argmax() and error < 0.05
    assert perplexities[1] == pytest.approx(perplexities[0], rel=0.005)


def test_routers_choose_stocks_experts_on_real_logits(granite):
    model, tokenizer = mlx_lm.load(granite)
    mlx_moe.patch(model)
    x = model.model.embed_tokens(mx.array([tokenizer.encode(TEXT)])) * 12
    routers = [layer.block_sparse_moe.router for layer in model.layers]
    inputs = []
    for layer in model.layers:
        x = layer(x, "causal")
        inputs.append(layer.post_attention_layernorm(x))

    def choices():
        return [mx.sort(router(x)[0]).tolist() for router, x in zip(routers, inputs, strict=True)]

    patched = choices()
    mlx_moe.unpatch(model)
    assert patched == choices()


def test_lora_gradients(granite):
    """In float32, since stock's bfloat16 sums on the CPU are too coarse to compare with."""
    model, tokenizer = mlx_lm.load(granite)
    model.set_dtype(mx.float32)
    for layer in model.layers if tiny.steady_routing() else ():
        layer.block_sparse_moe.router.top_k = 32
    tiny.add_lora(model, layers=4, scale=0.1)
    batch = mx.array([tokenizer.encode(TEXT)[:13]])
    stock = tiny.gradients(model, batch)
    assert len(mlx_moe.patch(model).lora) == 4
    error = tiny.gradient_error(tiny.gradients(model, batch), stock)
    print(f"the worst of {len(stock)} gradients is off by {error:.1e}")
    assert error < tiny.gradient_tolerance()


def test_the_server_answers(granite, tmp_path):
    command = [*COMMAND, "serve", "--model", granite]
    answer, log = served_answer(command, tmp_path, "What is the capital of France?", 16)
    assert "Paris" in answer and "24 of 24 expert layers" in log


def test_two_ranks(granite, tmp_path):
    for result in rank_results(2, "memory", granite, tmp_path):
        print(result)
        assert 0.5 <= result["peak share"] < 0.55 and result["median error"] < 0.02
