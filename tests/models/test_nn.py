"""`mlx_moe.nn`."""

import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.utils import tree_flatten
from mlx_lm.models import switch_layers

import mlx_moe
from models import tiny


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("kind", ["SwitchGLU", "SwitchMLP"])
def test_layers_take_mlx_lms_weights_and_give_its_results(kind, quantized, tokens, monkeypatch):
    stock, ours = (getattr(m, kind)(64, 96, 6, bias=True) for m in (switch_layers, mlx_moe.nn))
    for leaf in stock.modules():
        if "bias" in leaf:
            leaf.bias = mx.random.normal(leaf.bias.shape)
    for layer in (stock, ours) if quantized else ():
        tiny.quantize(layer)
    ours.load_weights(tree_flatten(stock.parameters()))
    x, ids = mx.random.normal((2, tokens, 64)), mx.random.randint(0, 6, (2, tokens, 2))
    weights = mx.random.uniform(shape=ids.shape)
    expected = stock(x, ids)
    # A class of projection is recognised by running its own code, once in a process.
    assert mlx_moe.status(ours).patched
    monkeypatch.delattr(mx, "gather_qmm")
    monkeypatch.delattr(mx, "gather_mm")
    tiny.assert_same_logits(ours(x, ids), expected)
    tiny.assert_same_logits(ours(x, ids, weights), (expected * weights[..., None]).sum(-2))


def test_any_callable_can_be_the_activation():
    stock, ours = (m.SwitchGLU(64, 64, 4, mx.maximum) for m in (switch_layers, mlx_moe.nn))
    for layer in (stock, ours):
        tiny.quantize(layer)
    ours.update(stock.parameters())
    x, ids = mx.random.normal((5, 64)), mx.random.randint(0, 4, (5, 2))
    tiny.assert_same_logits(ours(x, ids), stock(x, ids))


def test_mlx_lms_lora_finds_the_projections():
    model = nn.Sequential(mlx_moe.nn.SwitchGLU(64, 64, 4))
    tiny.quantize(model)
    x, ids = mx.random.normal((5, 64)), mx.random.randint(0, 4, (5, 2))
    before = model.layers[0](x, ids)
    tiny.add_lora(model)
    assert mlx_moe.status(model).lora == ["layers.0"]
    assert tiny.row_errors(model.layers[0](x, ids), before).min().item() > 0.01


def test_bad_activations():
    with pytest.raises(ValueError, match="activation is 'tanh'"):
        mlx_moe.nn.SwitchGLU(64, 64, 4, "tanh")
    with pytest.raises(ValueError, match="no gate"):
        mlx_moe.nn.SwitchMLP(64, 64, 4, "swiglu_oai")


WITHOUT_MLX_LM = """
import sys
sys.modules["mlx_lm"] = None
import mlx.core as mx, mlx.nn as nn, mlx_moe

layer = mlx_moe.nn.SwitchGLU(64, 128, 4, bias=True)
x, ids = mx.random.normal((40, 64)), mx.random.randint(0, 4, (40, 2))
exact = layer(x, ids)
nn.quantize(layer, bits=8)
assert mlx_moe.patch(layer, strict=True, tune=False).patched
print((mx.linalg.norm(layer(x, ids) - exact) / mx.linalg.norm(exact)).item())
"""


def test_layers_work_without_mlx_lm():
    assert 0 < float(subprocess.check_output([sys.executable, "-c", WITHOUT_MLX_LM])) < 0.02


@pytest.mark.parametrize("quantized", [False, True])
def test_an_id_out_of_range_gives_zeros(quantized):
    layer = mlx_moe.nn.SwitchMLP(64, 64, 4)
    if quantized:
        tiny.quantize(layer)
    y = layer(mx.random.normal((1, 64)), mx.array([[-1, 2, 4]]))
    assert y[0].any(-1).tolist() == [False, True, False]
