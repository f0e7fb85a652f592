"""A patched model is still an ordinary model."""

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner.trainer import grad_checkpoint
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import dequantize_model, save_model

import mlx_moe
from mlx_moe._models import unfused
from models import tiny


def test_saving_gives_the_same_checkpoint(tmp_path):
    model = tiny.build("gpt_oss")
    save_model(tmp_path / "stock", model)
    mlx_moe.patch(model)
    save_model(tmp_path / "patched", model)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()


def test_weights_loaded_after_patch():
    model, other, batch = tiny.build("deepseek_v3"), tiny.build("deepseek_v3"), tiny.tokens(2, 13)
    mlx_moe.patch(model, tune=False)
    mx.eval(model(batch))
    model.load_weights(tree_flatten(other.parameters()))
    tiny.assert_same_logits(model(batch), other(batch))


@pytest.mark.parametrize("length", [4, 24])
@pytest.mark.parametrize("patches_first", [True, False])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss", "gemma4_text", "glm4_moe", "phixtral"])
def test_lora_gives_stocks_gradients_on_our_products(name, patches_first, length, monkeypatch):
    model, batch = tiny.build(name, **tiny.steady_routing()), tiny.tokens(2, length)
    if patches_first:
        mlx_moe.patch(model, tune=False)
    tiny.add_lora(model)
    report = mlx_moe.status(model) if patches_first else mlx_moe.patch(model, tune=False)
    assert report.lora == report.patched == list(report.fused) != []
    with monkeypatch.context() as without:
        without.delattr(mx, "gather_qmm")
        without.delattr(unfused, "outputs")
        logits, gradients = model(batch), tiny.gradients(model, batch)
    mlx_moe.unpatch(model)
    tiny.assert_same_logits(logits, model(batch))
    if tiny.IS_OLD_MLX_LM:
        pytest.skip(tiny.needs_stock_gradients.kwargs["reason"])
    assert tiny.gradient_error(gradients, tiny.gradients(model, batch)) < tiny.gradient_tolerance()


@tiny.needs_stock_gradients
def test_lora_with_dropout_gives_stocks_gradients():
    model, batch = tiny.build(**tiny.steady_routing()), tiny.tokens(2, 24)
    tiny.add_lora(model, dropout=0.5, keys=["mlp.switch_mlp.up_proj"])
    model.train()
    mlx_moe.patch(model, router=False, tune=False)
    mx.random.seed(0)
    patched = tiny.gradients(model, batch)
    mlx_moe.unpatch(model)
    mx.random.seed(0)
    assert tiny.gradient_error(patched, tiny.gradients(model, batch)) < tiny.gradient_tolerance()


def test_lora_dropout_draws_stocks_masks():
    model, batch = tiny.build(), tiny.tokens(2, 24)
    tiny.add_lora(model, dropout=0.5, keys=["mlp.switch_mlp.up_proj"])
    model.train()
    # Rows are in the order of their slots, which a fused router may change.
    mlx_moe.patch(model, router=False, tune=False)
    mx.random.seed(0)
    patched = model(batch)
    mlx_moe.unpatch(model)
    mx.random.seed(0)
    tiny.assert_same_logits(patched, model(batch))


@tiny.needs_stock_gradients
def test_gradients_pass_through_fused_layers_under_checkpointing(monkeypatch):
    model, batch = tiny.build(**tiny.steady_routing()), tiny.tokens(2, 24)
    tiny.add_lora(model, keys=["self_attn.q_proj", "mlp.gate"])
    stock = tiny.gradients(model, batch)
    assert not mlx_moe.patch(model, tune=False).lora
    layer = type(model.layers[0])
    monkeypatch.setattr(layer, "__call__", layer.__call__)
    grad_checkpoint(model.layers[0])
    assert tiny.gradient_error(tiny.gradients(model, batch), stock) < tiny.gradient_tolerance()


@tiny.needs_stock_gradients
def test_scales_can_be_trained():
    model, batch = tiny.build("granitemoe", **tiny.steady_routing()), tiny.tokens(2, 24)
    model.freeze()
    model.unfreeze(keys=["scales", "biases"])
    stock = tiny.gradients(model, batch)
    mlx_moe.patch(model, tune=False)
    assert tiny.gradient_error(tiny.gradients(model, batch), stock) < tiny.gradient_tolerance()


def test_an_adapter_is_loaded_and_fused_after_patch(checkpoint, tmp_path):
    trained, batch = mlx_lm.load(checkpoint)[0], tiny.tokens(2, 13)
    tiny.save_adapter(trained, tmp_path)
    model = mlx_lm.load(checkpoint)[0]
    paths = mlx_moe.patch(model, tune=False).patched
    load_adapters(model, tmp_path)
    assert mlx_moe.status(model).lora == paths
    tiny.assert_same_logits(model(batch), trained(batch))

    for each in (model, trained):
        fused = [(path, m.fuse()) for path, m in each.named_modules() if hasattr(m, "fuse")]
        each.update_modules(tree_unflatten(fused))
    report = mlx_moe.status(model)
    assert report.patched == paths and not report.lora
    assert bool(report.stock_dense) == (mx.default_device() == mx.cpu)
    tiny.assert_same_logits(model(batch), trained(batch))
    assert not mlx_moe.patch(model, tune=False).stock_dense


def test_dequantizing_after_patch():
    model, batch = tiny.build("gpt_oss"), tiny.tokens(2, 13)
    stock = model(batch)
    mlx_moe.patch(model, tune=False)
    assert len(mlx_moe.status(dequantize_model(model)).fused) == 2
    tiny.assert_same_logits(model(batch), stock)


@pytest.mark.long
def test_compile():
    model, batch = tiny.build(), tiny.tokens(2, 13)
    stock = model(batch)
    mlx_moe.patch(model)
    tiny.assert_same_logits(mx.compile(model, inputs=model.state)(batch), stock)


def test_batched_generation(checkpoint):
    model, tokenizer = mlx_lm.load(checkpoint)
    prompts = [tokenizer.encode(text) for text in ("one", "a longer prompt, with more in it", "x")]

    def texts():
        return mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=5).texts

    stock = texts()
    mlx_moe.patch(model, tune=False)
    assert texts() == stock and any(stock)


def test_a_model_of_ones_own():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = [mlx_lm.models.switch_layers.SwitchMLP(64, 64, 4, nn.SiLU())]

        def __call__(self, x):
            return self.stack[0](x, mx.argsort(x[:, :4])[:, :2]).mean(-2)

    model, x = Own(), mx.random.normal((40, 64))
    tiny.quantize(model)
    stock = model(x)
    report = mlx_moe.patch(model, tune=False)
    assert report.patched == ["stack.0"] and "no adapter" in report.stock_routers["stack.0"]
    tiny.assert_same_logits(model(x), stock)
