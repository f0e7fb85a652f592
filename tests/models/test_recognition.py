"""A layer is served for what it computes, whatever its name, and keeps the rules on every path."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx_lm.models import dbrx, qwen3_moe, switch_layers
from mlx_lm.tuner.lora import LoRASwitchLinear

import mlx_moe
from mlx_moe._models.layers import expert_layers
from models import tiny

EXPERTS = [f"model.layers.{layer}.mlp.switch_mlp" for layer in range(2)]
STOCK_CALL = switch_layers.SwitchGLU.__call__


def patched_like_stock(model, monkeypatch):
    batch = tiny.tokens(2, 13)
    stock = model(batch)
    report = mlx_moe.patch(model, tune=False, strict=True)
    with monkeypatch.context() as without:
        without.delattr(mx, "gather_qmm")
        tiny.assert_same_logits(model(batch), stock)
    return report


def test_a_call_that_was_replaced_beforehand_still_runs(monkeypatch):
    monkeypatch.setattr(switch_layers.SwitchGLU, "__call__", lambda *a: 2 * STOCK_CALL(*a))
    report = patched_like_stock(tiny.build(), monkeypatch)
    assert "computes something else" in report.unfused[EXPERTS[0]]


@pytest.mark.parametrize(
    "owner",
    [
        switch_layers.SwitchGLU,
        switch_layers.SwiGLU,
        switch_layers.QuantizedSwitchLinear,
        nn.QuantizedLinear,
        qwen3_moe.Qwen3MoeSparseMoeBlock,
        LoRASwitchLinear,
    ],
)
@pytest.mark.parametrize("patches_first", [True, False])
def test_any_replaced_call_takes_effect(owner, patches_first, monkeypatch):
    model, batch, call = tiny.build(), tiny.tokens(2, 13), owner.__call__
    if owner is LoRASwitchLinear:
        tiny.add_lora(model)
    if patches_first:
        mlx_moe.patch(model, tune=False)
        model(batch)

    def changed(self, x, *indices, **options):
        y = call(self, x, *indices, **options)
        return y + 0.1 * self.dropout(x).sum(-1, keepdims=True) if "dropout" in self else 1.5 * y

    monkeypatch.setattr(owner, "__call__", changed)
    if not patches_first:
        mlx_moe.patch(model, tune=False)
    patched = model(batch)
    mlx_moe.unpatch(model)
    tiny.assert_same_logits(patched, model(batch))


def joined_call(self, x, indices):
    gate, up = mx.split(self.gate_up_proj(x[..., None, None, :], indices), 2, axis=-1)
    return self.down_proj(self.activation(up, gate), indices).squeeze(-2)


def join(model, monkeypatch):
    """As some servers do once they have loaded a model."""
    for layer in expert_layers(model):
        gate, up = (layer.module.pop(name) for name in ("gate_proj", "up_proj"))
        gate.update({name: mx.concatenate([gate[name], up[name]], axis=1) for name in gate})
        layer.module.gate_up_proj = gate
    monkeypatch.setattr(switch_layers.SwitchGLU, "__call__", joined_call)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_a_joined_gate_and_up(name, monkeypatch):
    model = tiny.build(name)
    join(model, monkeypatch)
    report = patched_like_stock(model, monkeypatch)
    assert len(report.fused) == 2 and not report.unfused


def test_joining_after_patch(monkeypatch):
    model, batch = tiny.build(), tiny.tokens(2, 13)
    stock = model(batch)
    mlx_moe.patch(model, tune=False)
    model(batch)
    join(model, monkeypatch)
    monkeypatch.delattr(mx, "gather_qmm")
    tiny.assert_same_logits(model(batch), stock)


class Inline(nn.Module):
    """Other names in another order, and no activation to look at."""

    def __init__(self, limit):
        super().__init__()
        self.w2, self.w3, self.w1 = (switch_layers.SwitchLinear(64, 64, 4) for _ in range(3))
        self.limit = limit

    def __call__(self, x, indices):
        gate, up = (w(x[..., None, None, :], indices) for w in (self.w1, self.w3))
        hidden = nn.silu(mx.minimum(gate, self.limit)) * mx.clip(up, -self.limit, self.limit)
        return self.w2(hidden, indices).squeeze(-2)


@pytest.mark.parametrize("limit", [0.5, 300.0])
def test_a_class_that_no_list_has(limit):
    layer, x, ids = Inline(limit), 400 * mx.random.normal((9, 64)), mx.array([[3, 1]])
    tiny.quantize(layer)
    report = mlx_moe.patch(layer, tune=False)
    assert report.patched == [""] and not report.unfused
    for layer.limit in (limit, 2.0):
        tiny.assert_same_logits(layer(x, ids), Inline.__call__(layer, x, ids))


@pytest.mark.parametrize(
    ("activation", "kind"),
    [
        (nn.ReLU(), "relu"),
        (nn.relu2, "relu2"),
        (nn.GELU(), "gelu_erf"),
        (nn.GELU("tanh"), "geglu"),
        (nn.SiLU(), "swiglu"),
        (nn.GELU("fast"), None),
        (nn.ReLU6(), None),
    ],
)
def test_an_activation_is_known_by_its_values(activation, kind):
    layer = switch_layers.SwitchMLP(64, 64, 4, activation)
    x, ids = 3 * mx.random.normal((9, 64)), mx.array([[3, 1]])
    stock = layer(x, ids)
    assert bool(mlx_moe.patch(layer, tune=False).unfused) == (kind is None)
    assert getattr(expert_layers(layer)[0].formula.activation, "kind", None) == kind
    tiny.assert_same_logits(layer(x, ids), stock)


class Scaled(switch_layers.SwitchGLU):
    def __call__(self, x, indices):
        return super().__call__(x, indices) * self.get("factors", mx.ones(16))[indices][..., None]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"activation": mx.multiply}, "do not have the activation multiply"),
        ({"__class__": Scaled, "factors": mx.arange(16.0)}, "runs its own code"),
    ],
)
def test_another_formula_runs_on_our_products(change, why, monkeypatch):
    model = tiny.build()
    for name, value in change.items():
        setattr(model.layers[1].mlp.switch_mlp, name, value)
    report = patched_like_stock(model, monkeypatch)
    assert list(report.unfused) == EXPERTS[1:] and why in str(report)


def test_experts_that_are_not_stacked_are_not_called_dense():
    ffn = {"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2}
    attention = {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 1e4}
    model = dbrx.Model(dbrx.ModelArgs("dbrx", 96, 64, ffn, attention, 1, 2))
    summary = mlx_moe.patch(model).summary()
    assert "0 of 1 expert layers" in summary and "separate modules" in summary
    with pytest.raises(ValueError, match="separate modules"):
        mlx_moe.patch(model, strict=True)


def _with_lora(layer):
    model = nn.Sequential(layer)
    tiny.add_lora(model)


PATHS = {
    "fused": lambda layer: None,
    "lora": _with_lora,
    "another activation": lambda layer: setattr(layer, "activation", mx.multiply),
}


def layer_on(path, dtype=mx.float32):
    layer = switch_layers.SwitchGLU(64, 64, 4, bias=True)
    layer.apply(lambda array: (array + 0.1 * mx.random.normal(array.shape)).astype(dtype))
    tiny.quantize(layer)
    PATHS[path](layer)
    return layer


@pytest.mark.parametrize("tokens", [0, 1, 40])
@pytest.mark.parametrize("path", PATHS)
def test_a_dropped_slot_gives_zeros(path, tokens):
    from mlx_moe._models.experts import mix

    layer, x = layer_on(path), mx.random.normal((tokens + 1, 64))
    kept = layer(x, mx.full((tokens + 1, 1), 2))[:tokens, 0]
    mlx_moe.patch(layer, tune=False)
    x, ids = (
        x[:tokens],
        mx.tile(mx.array([-1, 2, 4, 2**32 + 1], mx.int64), (tokens + 1, 1))[:tokens],
    )
    rows = layer(x, ids)
    assert rows.shape == (tokens, 4, 64) and not rows[:, mx.array([0, 2, 3])].any()
    if tokens:
        weights = mx.where(ids == 2, 1.0, mx.nan)
        tiny.assert_same_logits(rows[:, 1], kept)
        tiny.assert_same_logits(mix(layer, x, ids, weights), kept)
        assert mx.isfinite(mx.grad(lambda x: mix(layer, x, ids, weights).sum())(x)).all()


@pytest.mark.parametrize("name", ["bias", "scales"])
@pytest.mark.parametrize("projection", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("path", PATHS)
def test_one_wider_array_widens_the_result_as_in_stock(path, projection, name):
    layer = layer_on(path, mx.bfloat16)
    base = layer[projection].get("linear", layer[projection])
    base[name] = base[name].astype(mx.float32)
    x, ids = mx.random.normal((5, 64), mx.bfloat16), mx.array([[3, 1]])
    stock = layer(x, ids)
    mlx_moe.patch(layer, tune=False)
    assert layer(x, ids).dtype == stock.dtype == mx.float32
    assert tiny.row_errors(layer(x, ids), stock).max().item() < 0.05


@pytest.mark.parametrize("wider", ["router", "experts"])
@pytest.mark.parametrize(
    "name", ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v3", "minimax", "gemma4_text"]
)
def test_a_fused_block_has_stocks_type(name, wider):
    model = tiny.build(name, mx.bfloat16)
    layer = expert_layers(model)[0]
    site, x = layer.site, mx.zeros((1, 2, 64), mx.bfloat16)
    router = site.block["gate"] if site.router is site.block else site.router
    (router if wider == "router" else layer.module).set_dtype(mx.float32)
    stock = site(x).dtype
    mlx_moe.patch(model, tune=False)
    assert site(x).dtype == stock
