"""What `patch` changes, what it leaves alone, and what it says."""

import copy
import pickle
import re
import subprocess
import sys

import mlx.core as mx
import mlx.nn as nn
import pytest
from metalsim import simulate
from mlx.utils import tree_flatten
from mlx_lm.models import llama, qwen3_moe, switch_layers

import mlx_moe
from mlx_moe._models import patching
from models import tiny

EXPERTS = [f"model.layers.{layer}.mlp.switch_mlp" for layer in range(2)]


def classes(model):
    return [type(module) for module in model.modules()]


def test_report():
    report = mlx_moe.patch(tiny.build(), tune=False)
    assert report.patched == EXPERTS and not report.skipped
    assert report.fused == dict.fromkeys(EXPERTS, "softmax first")
    assert "2 of 2 expert layers" in str(report) and "\n" not in report.summary()
    on_cpu = mx.default_device() == mx.cpu
    assert ("lm_head" in report.dense) == on_cpu
    assert "model.layers.0.mlp.gate" not in report.dense


@pytest.mark.parametrize("name", ["qwen3_moe", "granitemoe"])
def test_no_stock_product_is_left_on_the_cpu_but_the_routers(name, monkeypatch):
    with mx.stream(mx.cpu):
        model = tiny.build(name)
        mlx_moe.patch(model, tune=False)
        heights, product = [], mx.quantized_matmul
        monkeypatch.delattr(mx, "gather_qmm")
        monkeypatch.setattr(
            mx, "quantized_matmul", lambda x, w, **o: heights.append(len(w)) or product(x, w, **o)
        )
        mx.eval(model(tiny.tokens(1, 3)))
    assert heights == [16, 16]


def test_patching_twice_changes_nothing_and_unpatch_restores_stock():
    model, batch = tiny.build("deepseek_v3", mx.bfloat16), tiny.tokens(2, 9)
    stock, stock_classes = model(batch), classes(model)
    attributes = [set(vars(module)) for module in model.modules()]
    report = mlx_moe.patch(model)
    once, patched_classes = model(batch), classes(model)
    assert mlx_moe.patch(model) == report == mlx_moe.status(model)
    assert classes(model) == patched_classes != stock_classes
    assert mx.array_equal(model(batch), once)
    mlx_moe.unpatch(model)
    assert classes(model) == stock_classes and mx.array_equal(model(batch), stock)
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert list(mlx_moe.status(model).skipped) == report.patched


def test_patch_copies_no_weights_and_draws_no_random_numbers():
    model = tiny.build(hidden_size=512, moe_intermediate_size=256)
    parameters = tree_flatten(model.parameters())
    mx.random.seed(1)
    expected = mx.random.uniform().item()
    mx.random.seed(1)
    mx.synchronize()
    before = mx.get_active_memory()
    mlx_moe.patch(model)
    mx.synchronize()
    assert mx.get_active_memory() < 1.01 * before
    assert mx.random.uniform().item() == expected
    after = tree_flatten(model.parameters())
    assert [(n, id(a)) for n, a in after] == [(n, id(a)) for n, a in parameters]


def test_router_false_keeps_the_stock_block():
    model, batch = tiny.build(), tiny.tokens(2, 13)
    stock = model(batch)
    mlx_moe.patch(model, tune=False)
    report = mlx_moe.patch(model, router=False, tune=False)
    assert report.patched == EXPERTS and not report.fused
    assert type(model.layers[0].mlp) is qwen3_moe.Qwen3MoeSparseMoeBlock
    tiny.assert_same_logits(model(batch), stock)


def test_a_setting_changed_after_patch_takes_effect():
    model, batch = tiny.build(), tiny.tokens(2, 5)
    mlx_moe.patch(model, tune=False)
    model.layers[0].mlp.top_k = 1
    patched = model(batch)
    mlx_moe.unpatch(model)
    tiny.assert_same_logits(patched, model(batch))


@pytest.mark.parametrize(
    ("change", "why"),
    [("ties", "other experts"), ("unrounded", "other experts"), ("scale", "another result")],
)
def test_a_block_that_a_later_mlx_lm_changed_keeps_its_router(change, why, monkeypatch):
    def changed(self, x):
        logits = self.gate(x)
        scores = mx.softmax(logits, axis=-1, precise=True)
        ranks = logits if change == "unrounded" else scores
        ids = mx.argsort(-ranks)[..., :3] if change == "ties" else mx.argsort(ranks)[..., -3:]
        weights = mx.take_along_axis(scores, ids, -1)
        weights = weights / weights.sum(-1, keepdims=True) * (1.1 if change == "scale" else 1)
        return (self.switch_mlp(x, ids) * weights[..., None]).sum(-2)

    monkeypatch.setattr(qwen3_moe.Qwen3MoeSparseMoeBlock, "__call__", changed)
    model, batch = tiny.build(), tiny.tokens(2, 5)
    stock = model(batch)
    report = mlx_moe.patch(model, tune=False)
    assert report.patched == EXPERTS and why in report.stock_routers[EXPERTS[0]]
    tiny.assert_same_logits(model(batch), stock)


class CustomProjection(switch_layers.QuantizedSwitchLinear):
    def __call__(self, x, indices, sorted_indices=False):
        return mx.clip(super().__call__(x, indices), -50, 50)


def _customize(layer):
    layer.up_proj.__class__ = CustomProjection


def test_a_layer_that_cannot_be_served_stays_stock():
    why = "up_proj is a .*CustomProjection"
    model, batch = tiny.build(), tiny.tokens(2, 5)
    block = model.layers[1].mlp
    _customize(block.switch_mlp)
    stock, before, block_before = model(batch), classes(model), classes(block)
    with pytest.raises(ValueError, match=why):
        mlx_moe.patch(model, strict=True)
    assert classes(model) == before
    report = mlx_moe.patch(model, tune=False)
    assert report.patched == EXPERTS[:1] and re.search(why, report.skipped[EXPERTS[1]])
    assert re.search(why, str(report)) and classes(block) == block_before
    tiny.assert_same_logits(model(batch), stock)


def test_a_projection_replaced_after_patch_is_called_and_reported():
    model, batch = tiny.build(), tiny.tokens(2, 13)
    mlx_moe.patch(model, tune=False)
    _customize(model.layers[1].mlp.switch_mlp)
    assert list(mlx_moe.status(model).skipped) == EXPERTS[1:]
    patched = model(batch)
    mlx_moe.unpatch(model)
    tiny.assert_same_logits(patched, model(batch))


def test_weights_of_the_wrong_shape_are_reported():
    model = tiny.build()
    leaf = model.layers[0].mlp.switch_mlp.down_proj
    leaf.scales = leaf.scales[:8]
    assert "down.scales has shape" in mlx_moe.patch(model, tune=False).skipped[EXPERTS[0]]


def test_a_failure_leaves_the_model_untouched(monkeypatch):
    model = tiny.build()
    before = classes(model)

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(patching.tuner, "winners_for", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mlx_moe.patch(model)
    monkeypatch.setenv("MLX_MOE_ENGINE", "abacus")
    with pytest.raises(ValueError, match="abacus"):
        mlx_moe.patch(model)
    assert classes(model) == before


def test_a_dense_model_and_a_non_model():
    model = llama.Model(llama.ModelArgs.from_dict(tiny.config_of("llama", layer_types=None)))
    tiny.quantize(model)
    before = classes(model)
    report = mlx_moe.patch(model)
    assert "dense model" in str(report) and not report.patched and classes(model) == before
    with pytest.raises(ValueError, match="dense model"):
        mlx_moe.patch(model, strict=True)
    with pytest.raises(ValueError, match="model is a tuple"):
        mlx_moe.patch((model, None))


@pytest.mark.parametrize("quantized", [(), ("gate_proj", "up_proj"), ("down_proj",)])
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_unquantized_and_mixed_experts(name, quantized, monkeypatch):
    model, batch = tiny.build(name, quantized=False, **tiny.steady_routing()), tiny.tokens(2, 13)
    mlx_moe.patch(model, tune=False)
    nn.quantize(model, class_predicate=lambda path, _: path.endswith(quantized))
    report = mlx_moe.status(model)
    assert len(report.fused) == 2 and not report.unfused
    with monkeypatch.context() as without:
        without.delattr(mx, "gather_mm")
        logits = model(batch)
    mlx_moe.unpatch(model)
    tiny.assert_same_logits(logits, model(batch))


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_a_16_bit_model_runs_and_trains(dtype):
    """On the CPU stock cannot run one, so it runs the same weights in float32."""
    model, batch = (
        tiny.build("granitemoe", dtype, False, num_experts_per_tok=16),
        tiny.tokens(2, 13),
    )
    wide = copy.deepcopy(model)
    wide.set_dtype(mx.float32)
    report = mlx_moe.patch(model, tune=False, dense=True)
    assert len(report.dense) == (9 if mx.default_device() == mx.cpu else 0)
    assert type(model.layers[0].self_attn.q_proj) is nn.Linear and model(batch).dtype == dtype
    assert tiny.row_errors(model(batch), wide(batch)).max().item() < 0.03
    mlx_moe.patch(wide, tune=False)
    assert tiny.gradient_error(*(tiny.gradients(m, batch) for m in (model, wide))) < 0.1
    mlx_moe.unpatch(model)
    assert not mlx_moe.status(model).dense


@pytest.mark.parametrize("mode", ["affine", "mxfp4", "mxfp8", "nvfp4"])
def test_a_lone_layer_quantized_with_the_defaults(mode):
    layer = switch_layers.SwitchGLU(64, 128, 4, bias=True)
    nn.quantize(layer, mode=mode)
    x, ids = mx.random.normal((5, 64)), mx.array([[3, 1]], mx.uint32)
    stock = layer(x, ids)
    assert mlx_moe.patch(layer, tune=False).patched == [""]
    tiny.assert_same_logits(layer(x, ids), stock)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_independent(clone):
    model, batch = tiny.build("granitemoe"), tiny.tokens(1, 5)
    report = mlx_moe.patch(model)
    patched, twin = model(batch), clone(model)
    mlx_moe.unpatch(model)
    assert mlx_moe.status(twin) == report and mx.array_equal(twin(batch), patched)


@pytest.mark.long
@pytest.mark.parametrize("simulated", ["nax", "simdgroup"])
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_launches_of_a_fused_block(simulated, name):
    with mx.stream(mx.cpu):
        model = tiny.build(name, mx.bfloat16)
        mlx_moe.patch(model, tune=False)
        mlp = model.layers[0].mlp
        for tokens, launches in ((1, 3), (64, 5), (1400, 6)):
            x = mx.random.normal((1, tokens, 64), mx.bfloat16)
            with simulate(simulated) as run:
                got = mlp(x)
                mx.eval(got)
            assert len(run.launches) == launches
            assert mx.median(tiny.row_errors(got, mlp(x))).item() < 0.02


def test_a_fused_block_leaves_mlx_only_the_routers_product(tmp_path):
    model = tiny.build(dtype=mx.bfloat16)
    mlx_moe.patch(model, tune=False)
    x = mx.random.normal((1, 1, 64), mx.bfloat16)
    mx.eval(x)

    mx.export_to_dot(str(tmp_path / "graph.dot"), model.layers[0].mlp(x))
    operations = re.findall(r'label ="(\w+)"', (tmp_path / "graph.dot").read_text())
    assert [name for name in operations if not name.startswith("Moe")] == ["QuantizedMatmul"]


def test_import_is_light():
    code = "import sys, mlx_moe; print({'numpy', 'mlx.nn', 'mlx_lm'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
