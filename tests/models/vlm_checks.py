"""mlx-vlm's models, patched beside stock. test_other_libraries.py installs it and runs this."""

import json
import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from mlx_vlm.models import switch_layers
from mlx_vlm.utils import get_model_and_args, load_model, save_weights, update_module_configs

import mlx_moe
from mlx_moe._checkpoints.hook import installed
from mlx_moe._models.layers import expert_layers
from models import layouts, muse, tiny, tiny_vlm

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()


def listed(row):
    return re.findall(r"`(\w+)`", re.search(rf"\n\| {row} \|.*", MANUAL)[0])


@pytest.mark.parametrize("name", tiny_vlm.FAMILIES)
def test_logits_are_stocks(name, monkeypatch):
    if name == "muse_spark" and not mx.metal.is_available():
        for function, stand_in in muse.STAND_INS.items():
            monkeypatch.setattr(f"mlx_vlm.models.muse_spark.language.{function}", stand_in)
    if name == "deepseek_v41":
        # It rounds activations to FP8, where the last bit of a sum can choose another code.
        monkeypatch.setattr(f"mlx_vlm.models.{name}.language.fake_quant_fp8_ue8m0", lambda x: x)
    model, batches = tiny_vlm.build(name), [tiny.tokens(2, 13), tiny.tokens(2, 3)]
    stock = [tiny_vlm.logits(model, batch) for batch in batches]
    report = mlx_moe.patch(model, strict=True, tune=False)
    # Qwen4 calls it for a dense layer.
    if not name.startswith("qwen4"):
        monkeypatch.delattr(mx, "gather_qmm")
    for batch, expected in zip(batches, stock, strict=True):
        tolerance = 2**-8 if name == "muse_spark" else 1e-4
        tiny.assert_same_logits(tiny_vlm.logits(model, batch), expected, tolerance)
    assert (name in listed("Products only")) == bool(report.unfused)
    assert (name in listed("Router too")) == bool(report.fused)


def test_the_manual_counts_them():
    assert (
        f"{len(tiny_vlm.FAMILIES)} families" in MANUAL and listed("Not tested") == tiny_vlm.LEFT_OUT
    )


def test_every_argument_and_method():
    layer = switch_layers.SwitchGLU(64, 64, 8)
    layer.eval()
    tiny.quantize(layer)
    x, shared = mx.random.normal((2, 2, 20, 64))
    ids, weights = mx.random.randint(0, 8, (2, 20, 3)), mx.random.uniform(shape=(2, 20, 3))
    residual = [mx.random.normal((2, 20, *shape)) for shape in ((4, 64), (4,), (4, 4))]

    def results():
        return [
            layer(x, indices=ids),
            layer(x, ids, weights),
            layer(x, ids, shared=shared, weights=weights),
            layer(x, ids, weights, shared, residual),
            layer.masked(x, ids - 2).sum((1, 2)),
        ]

    stock = results()
    mlx_moe.patch(layer, strict=True, tune=False)
    with pytest.MonkeyPatch.context() as without:
        without.delattr(mx, "gather_qmm")
        for got, expected in zip(results(), stock, strict=True):
            tiny.assert_same_logits(got, expected)


def test_a_draft_gets_the_bits_of_decoding():
    model = tiny_vlm.build("qwen3_moe")
    model.set_dtype(mx.bfloat16)
    mlx_moe.patch(model, tune=False)
    layer = expert_layers(model)[0]
    x, ids = mx.random.normal((2, 8, 64), mx.bfloat16), mx.random.randint(0, 2, (2, 8, 3))
    for call in (layer.module, lambda x, _: layer.parent(x)):
        steps = [call(x[:, at : at + 1], ids[:, at : at + 1]) for at in range(8)]
        assert mx.array_equal(call(x, ids), mx.concatenate(steps, axis=1))


VISION = {
    "model_type": "qwen3_vl_moe",
    **tiny._all(64, "hidden_size intermediate_size out_hidden_size"),
    **tiny._all(2, "depth num_heads patch_size temporal_patch_size spatial_merge_size"),
    "num_position_embeddings": 16,
    "deepstack_visual_indexes": [0],
}
CONFIG = {
    "model_type": "qwen3_vl_moe",
    "text_config": tiny_vlm.text_config("qwen3_vl_moe") | {"moe_intermediate_size": 96},
    "vision_config": VISION,
    **dict(image_token_id=90, video_token_id=91, vision_start_token_id=92, vocab_size=96),
}


def built(config):
    family = get_model_and_args(config)[0]
    parts = [part for part in ("text", "vision") if f"{part}_config" in config]
    return family.Model(
        update_module_configs(family.ModelConfig.from_dict(config), family, config, parts)
    )


def with_an_image(model, seed=0):
    tokens = mx.array([[5, 92, 90, 90, 90, 90, 7, 8, 9, 10, 11]])
    pixels = mx.random.normal((16, 24), key=mx.random.key(seed))
    return model(tokens, pixel_values=pixels, image_grid_thw=mx.array([[1, 4, 4]])).logits


def test_with_an_image():
    model = tiny_vlm.randomised(built(CONFIG))
    stock = with_an_image(model)
    assert len(mlx_moe.patch(model, strict=True, tune=False).fused) == 2
    tiny.assert_same_logits(with_an_image(model), stock)
    assert tiny.row_errors(with_an_image(model, seed=1), stock).max() > 0.01


def published(folder, config, rename):
    model = built(config)
    model.apply(lambda array: tiny._randomised("", array))
    folder.mkdir()
    weights = {name: np.array(array) for name, array in tree_flatten(model.parameters())}
    layouts.write(folder / "model.safetensors", rename(weights))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def as_qwen_publishes(weights):
    layouts._joined(
        weights, "switch_mlp", "experts.gate_up_proj", "experts.down_proj", layouts._columns
    )
    names = {
        "language_model.model": "model.language_model",
        "language_model.lm": "lm",
        "vision_tower": "model.visual",
    }
    return {
        re.sub("|".join(names), lambda old: names[old[0]], name): a for name, a in weights.items()
    }


def test_a_publishers_vision_model_through_mlx_vlms_loader(tmp_path, capsys):
    source = published(tmp_path / "plain", CONFIG, as_qwen_publishes)
    packed, exact = layouts.quantized(source, tmp_path, "fp8")
    with installed():
        model = load_model(packed)
    assert "2 of 2 expert layers" in capsys.readouterr().err
    assert expert_layers(model)[0].leaves[0].weight.dtype == mx.uint8
    tiny.assert_same_logits(with_an_image(model), with_an_image(load_model(exact)))
    (packed / "model.safetensors").rename(tmp_path / "moved")
    save_weights(packed, model)
    with installed():
        assert mx.array_equal(with_an_image(load_model(packed)), with_an_image(model))


def one_by_one(weights):
    for name in [name for name in weights if "gate_up_proj" in name]:
        halves = np.split(weights.pop(name), 2, axis=1)
        weights |= {
            name.replace("gate_up", n): h for n, h in zip(("gate", "up"), halves, strict=True)
        }
    layouts._one_by_one(weights)
    return {name.removeprefix("language_model."): array for name, array in weights.items()}


@pytest.mark.parametrize("layout", ["fp8", "modelopt", "awq"])
def test_a_gate_and_up_that_the_architecture_joins(layout, tmp_path):
    config = tiny_vlm.text_config("laguna") | {"moe_intermediate_size": 96}
    source = published(tmp_path / "plain", config, one_by_one)
    packed, exact = layouts.quantized(source, tmp_path, layout, only=re.compile(r"\.experts\."))
    with installed():
        model = load_model(packed)
    assert "gate_up_proj" in expert_layers(model)[0].module and not mlx_moe.status(model).unfused
    results = [tiny_vlm.logits(each, layouts.batch()) for each in (model, load_model(exact))]
    tiny.assert_same_logits(*results)


@pytest.mark.parametrize("layout", ["fp8", "modelopt"])
def test_a_joined_gate_and_up_can_stay_on_disk(layout, tmp_path):
    config = tiny_vlm.text_config("laguna") | {"moe_intermediate_size": 128}
    source = published(tmp_path / "plain", config, one_by_one)
    packed = layouts.quantized(source, tmp_path, layout, only=re.compile(r"\.experts\."))[0]
    results = []
    for budget in (None, "150k", "1G"):
        with installed(budget):
            model = load_model(packed)
        results.append(bytes(tiny_vlm.logits(model, layouts.batch())))
        assert budget is None or mlx_moe.status(model).cache.misses
    assert results[0] == results[1] == results[2]
    with pytest.raises(ValueError, match="expert_memory=None"):
        save_weights(tmp_path / "saved", model)


def test_load_finds_an_architecture_that_only_mlx_vlm_has(checkpoint, tmp_path):
    config = tiny_vlm.text_config("kolibri1")
    model = built(config)
    nn.quantize(
        model, 32, 4, class_predicate=lambda path, m: "switch_mlp." in path and "weight" in m
    )
    save_weights(tmp_path, model)
    for file in checkpoint.glob("tokenizer*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    quantization = {"quantization": {"group_size": 32, "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config | quantization))
    loaded, processor = mlx_moe.load(tmp_path)
    assert "mlx_vlm" in type(loaded).__module__ and mlx_moe.status(loaded).patched
    assert processor.encode("a")
