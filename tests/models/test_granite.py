"""A real checkpoint. GRANITE may name a folder that `mlx_lm.convert -q` already made of it."""

import math
import os
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest

import mlx_moe
from mlx_moe._models import adapters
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


def test_logits_and_memory(granite):
    model, tokenizer = mlx_lm.load(granite)
    tokens = mx.array(tokenizer.encode(TEXT)[-64:])
    stock = model(tokens[None])[0].astype(mx.float32)
    mx.eval(stock)
    mx.synchronize()
    before = mx.get_active_memory()
    assert len(mlx_moe.patch(model, strict=True).fused) == 24
    mx.synchronize()
    assert mx.get_active_memory() < 1.01 * before

    patched = model(tokens[None])[0].astype(mx.float32)
    error = mx.median(tiny.row_errors(patched, stock)).item()
    print(f"the median of {tokens.size} positions is off by {error:.2%}")
    assert patched[-1].argmax() == stock[-1].argmax() and error < 0.05


def perplexity(model, samples):
    def loss(tokens):
        logits = model(tokens[:, :-1]).astype(mx.float32)
        return nn.losses.cross_entropy(logits, tokens[:, 1:], reduction="mean").item()

    return math.exp(statistics.mean(map(loss, samples)))


def test_perplexity(granite):
    """Through float32, in two steps.

    In bfloat16, rounding moves the perplexity of 128 tokens by 1% either way, and stock is too slow
    for the thousands that resolve 0.5%. benchmarks/perplexity.py makes that direct comparison.
    """
    (model, tokenizer), (wide, _) = (mlx_lm.load(granite) for _ in range(2))
    wide.set_dtype(mx.float32)
    manual = tokenizer.encode(" ".join(" ".join(map(topics.get, sorted(topics))).split())[:60000])
    # Short passages, since MLX's attention would take most of the time.
    samples = mx.array(manual[: 64 * 4 * 33]).reshape(64, 4, 33)
    stock = perplexity(wide, samples[:1])
    for each in (model, wide):
        mlx_moe.patch(each)
    found = [stock, perplexity(wide, samples[:1]), *(perplexity(m, samples) for m in (wide, model))]
    print(found)
    assert found[1] == pytest.approx(found[0], rel=0.005)
    assert found[3] == pytest.approx(found[2], rel=0.005)


def test_routers_choose_stocks_experts_on_real_logits(granite):
    model, tokenizer = mlx_lm.load(granite)
    mlx_moe.patch(model)
    x = model.model.embed_tokens(mx.array([tokenizer.encode(TEXT)])) * 12
    blocks = [layer.block_sparse_moe for layer in model.layers]
    inputs = []
    for layer in model.layers:
        x = layer(x, "causal")
        inputs.append(layer.post_attention_layernorm(x))
    style = adapters.STYLES[adapters.adapter_name(blocks[0].router)]
    for block, x in zip(blocks, inputs, strict=True):
        ids = style.choose(block.router, style.logits(block.router, x))[0]
        assert mx.sort(ids).tolist() == mx.sort(block.router(x)[0]).tolist()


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
