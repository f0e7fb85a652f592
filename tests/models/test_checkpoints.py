"""`load`, on checkpoints in their publishers' layouts."""

import functools
import json
import re
import shutil

import ml_dtypes
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import dequantize_model, save_config, save_model

import mlx_moe
from mlx_moe._checkpoints.files import tensors_in
from mlx_moe._checkpoints.hook import reading_only
from mlx_moe._models.layers import expert_layers
from mlx_moe.cli import main
from models import layouts, tiny
from models.layouts import LAYOUTS, batch


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def folder(name="qwen3_moe"):
        return layouts.plain(tmp_path_factory.mktemp(name), name, num_experts=4)

    return folder


def stock_logits(folder):
    return mlx_lm.utils.load_model(folder)[0](batch())


def expert_bytes(model):
    parameters = [layer.module.parameters() for layer in expert_layers(model)]
    return sum(array.nbytes for _, array in tree_flatten(parameters))


def saved(model, config, source, folder):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    save_model(folder, model)
    save_config(config, folder / "config.json")
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_its_exact_values_and_can_be_saved(layout, plain, tmp_path):
    packed, exact = layouts.quantized(plain(), tmp_path, layout)
    model, _, config = mlx_moe.load(packed, return_config=True)
    report = mlx_moe.status(model)
    assert len(report.fused) == 2 and not report.unfused and not report.widened
    assert report.layout == LAYOUTS[layout][1]["quant_method"]
    assert ("input_scale not applied" in report.summary()) == ("fp8" in layout)
    assert "scales" not in model.lm_head and model.lm_head.weight.dtype == mx.float32
    logits = model(batch())
    tiny.assert_same_logits(logits, stock_logits(exact))
    again = saved(model, config, packed, tmp_path / "saved")
    assert mx.array_equal(mlx_moe.load(again)[0](batch()), logits)
    if "quantization" in config:
        tiny.assert_same_logits(stock_logits(again), logits, 2e-3)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *[("granitemoe", layout) for layout in ("fp8", "fp8 tensor", "int4 zeros", "modelopt")],
        *[("deepseek_v3", layout) for layout in ("fp8", "awq")],
        ("mixtral", "gptq"),
        ("nemotron_h", "modelopt"),
        ("gemma4_text", "fp8"),
        ("llama4", "fp8"),
    ],
)
def test_any_arrangement_of_the_experts(name, layout, plain, tmp_path, monkeypatch):
    # transformers would not take some of these configs.
    monkeypatch.setattr("mlx_lm.utils.load_tokenizer", lambda *_, **__: None)
    packed, exact = layouts.quantized(plain(name), tmp_path, layout)
    model, _, config = mlx_moe.load(packed, return_config=True)
    report = mlx_moe.status(model)
    assert report.patched and not report.skipped and not report.unfused
    assert all(
        leaf.weight.itemsize == 1 or "scales" in leaf for leaf in expert_layers(model)[0].leaves
    )
    # DeepSeek's attention takes the transpose of a part of one matrix.
    assert len(report.widened) == (4 if name == "deepseek_v3" else 0)
    logits = model(batch())
    tiny.assert_same_logits(logits, stock_logits(exact))
    again = saved(model, config, packed, tmp_path / "saved")
    assert mx.array_equal(mlx_moe.load(again)[0](batch()), logits)


@pytest.mark.parametrize("layout", ["fp8", "awq", "gptq", "modelopt"])
def test_a_16_bit_model_keeps_its_type_and_its_scales(layout, plain, tmp_path):
    packed, _ = layouts.quantized(plain(), tmp_path, layout, np.float16)
    model = mlx_moe.load(packed)[0]
    logits = model(batch())
    exact = stock_logits(layouts.quantized(plain(), tmp_path / "wide", layout)[1])
    assert logits.dtype == mx.float16 and mx.median(tiny.row_errors(logits, exact)) < 0.01
    model.set_dtype(mx.float16)
    assert mx.array_equal(model(batch()), logits)


@pytest.mark.parametrize("layout", ["fp8", "awq", "nvfp4"])
def test_loading_holds_the_model_and_less_than_one_layer_more(layout, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 2}
    packed, _ = layouts.quantized(
        layouts.plain(tmp_path / "plain", "qwen3_moe", **sizes), tmp_path, layout
    )
    mlx_moe.load(packed)  # The checks of its layers are made once, and are as large as this model.
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    with reading_only():
        model = mlx_lm.utils.load_model(packed)[0]
    size = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert mx.get_peak_memory() - before < size + expert_bytes(model) / 2


def test_each_experts_bytes_can_be_found(plain, tmp_path):
    model = mlx_moe.load(layouts.quantized(plain("granitemoe"), tmp_path, "int4")[0])[0]
    layer = expert_layers(model)[1]
    extents = model._origin.extents[f"{layer.path}.up_proj.weight"]
    for codes, (tensors, rows, is_verbatim) in zip(
        layer.module.up_proj.weight, extents, strict=True
    ):
        tensor, row_bytes = tensors["weight"], codes[0].nbytes
        data = tensor.file.read_bytes()[tensor.offset + rows.start * row_bytes :]
        assert is_verbatim and data[: len(rows) * row_bytes] == bytes(codes)


@pytest.mark.parametrize("layout", ["fp8", "modelopt", "int4"])
def test_lora_fusing_and_dequantizing(layout, plain, tmp_path):
    packed, exact = layouts.quantized(plain(), tmp_path, layout)
    model, stock = mlx_moe.load(packed)[0], mlx_lm.load(exact)[0]
    tiny.assert_same_logits(dequantize_model(mlx_moe.load(packed)[0])(batch()), stock(batch()))
    tiny.save_adapter(stock, tmp_path / "adapter")
    model = mlx_moe.load(packed, adapter_path=tmp_path / "adapter")[0].freeze()
    model.unfreeze(keys=["lora_a", "lora_b"])
    assert len(mlx_moe.status(model).lora) == 2
    if tiny.IS_OLD_MLX_LM:
        mlx_moe.patch(stock)  # Or it would have no gradient.
    error = tiny.gradient_error(*(tiny.gradients(m, batch()) for m in (model, stock)))
    assert error < tiny.gradient_tolerance()
    leaves = [(path, m) for path, m in model.named_modules() if hasattr(m, "fuse")]
    for dequantize, tolerance in ((True, 1e-2), (False, 0.15 if layout == "fp8" else 0.4)):
        model.update_modules(tree_unflatten([(p, m.fuse(dequantize)) for p, m in leaves]))
        assert mx.median(tiny.row_errors(model(batch()), stock(batch()))) < tolerance


EXPERT = "model.layers.1.mlp.experts.2.up_proj"


def _each(end, change):
    return lambda tensors, _: tensors.update(
        {n: change(t) for n, t in tensors.items() if n.endswith(end)}
    )


@pytest.mark.parametrize(
    ("layout", "spoil", "words"),
    [
        ("fp8", lambda _, s: s.update(quant_method="hqq"), "quantized with 'hqq'.*mlx_lm.convert"),
        ("gptq", lambda _, s: s.update(desc_act=True), "reordered groups"),
        ("gptq", _each("g_idx", lambda table: table[::-1]), "reordered groups"),
        ("gptq", lambda _, s: s.update(checkpoint_format="marlin"), "marlin layout"),
        ("awq", lambda _, s: s.update(version="gemv"), "gemv layout"),
        ("int4", lambda _, s: s.update(transform_config={"a": 1}), "rotated weights"),
        ("int4", _each("weight_scale", lambda scales: scales.repeat(2, -1)), "in groups of 16"),
        ("modelopt", lambda _, s: s.update(quant_algo="W4A8_AWQ"), "ModelOpt's W4A8_AWQ"),
        (
            "modelopt",
            lambda t, _: t.update({f"{EXPERT}.pre_quant_scale": np.ones(64, "f")}),
            "each input",
        ),
        (
            "fp8",
            _each("up_proj.weight", lambda codes: codes.view(ml_dtypes.float8_e5m2)),
            "F8_E5M2",
        ),
        (
            "fp8",
            lambda t, _: t.pop(f"{EXPERT}.weight_scale_inv"),
            f"{EXPERT}.weight has no weight_scale",
        ),
        ("fp8", lambda t, _: [t.pop(n) for n in list(t) if EXPERT in n], f"has no '{EXPERT}"),
        (
            "fp8",
            _each(f"{EXPERT}.weight", lambda codes: codes[:80]),
            rf"{EXPERT}.weight has shape \(80",
        ),
        ("fp8", _each("up_proj.weight_scale_inv", lambda s: s.repeat(3, 0)), r"needs \(2, 1\)"),
        ("fp8", _each("up_proj.weight", lambda codes: codes[:80]), "shape.*up_proj.weight"),
        ("awq", _each("o_proj.scales", lambda scales: scales[:1]), "o_proj.scales has shape"),
        ("fp8", _each("model.norm.weight", lambda weight: weight[:5]), "shape.*model.norm.weight"),
        ("fp8", lambda t, _: [t.pop(n) for n in list(t) if "layers.1" in n], "Missing"),
    ],
)
def test_what_cannot_be_read_is_refused_before_any_weight(layout, spoil, words, plain, tmp_path):
    packed, _ = layouts.quantized(plain(), tmp_path, layout, spoil=spoil)
    with pytest.raises(ValueError, match=words) as refusal:
        mlx_moe.load(packed, lazy=True)
    assert "\n" not in str(refusal.value) and len(str(refusal.value)) <= 400


def test_a_missing_shard_and_gguf(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "sharded")
    index = folder / "model.safetensors.index.json"
    files = dict.fromkeys(tensors_in(folder, "*.safetensors"), "model.safetensors")
    index.write_text(json.dumps({"weight_map": files | {"x": "model-2.safetensors"}}))
    with pytest.raises(ValueError, match=r"model-2\.safetensors is missing"):
        mlx_moe.load(folder)
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    for path in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(ValueError, match="is GGUF"):
            mlx_moe.load(path)


def test_modelopts_own_config_file(plain, tmp_path):
    packed, exact = layouts.quantized(plain(), tmp_path, "modelopt", only=re.compile("experts"))
    shutil.copy(exact / "config.json", packed)
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    tiny.assert_same_logits(mlx_moe.load(packed)[0](batch()), stock_logits(exact))


def test_the_other_commands_read_a_publishers_layout(plain, tmp_path, capsys):
    packed, exact = layouts.quantized(plain(), tmp_path, "fp8")
    stock = mlx_lm.load(exact)[0]
    before = stock(batch())
    tiny.save_adapter(stock, tmp_path / "adapter")
    commands = {
        "cache_prompt": [
            "--prompt",
            "Hello",
            "--prompt-cache-file",
            tmp_path / "prompt.safetensors",
        ],
        "fuse": [
            "--adapter-path",
            tmp_path / "adapter",
            "--dequantize",
            "--save-path",
            tmp_path / "fused",
        ],
        "convert": [
            "-q",
            "--q-bits",
            8,
            "--q-group-size",
            32,
            "--mlx-path",
            tmp_path / "converted",
        ],
    }
    for command, options in commands.items():
        assert main([command, "--model", str(packed), *map(str, options)]) == 0
        assert "2 of 2 expert layers" in capsys.readouterr().err
    assert (tmp_path / "prompt.safetensors").exists()
    tiny.assert_same_logits(stock_logits(tmp_path / "fused"), stock(batch()))
    assert mx.median(tiny.row_errors(stock_logits(tmp_path / "converted"), before)) < 0.05


@pytest.mark.long
def test_gptq_calibrates_fp8_experts(plain, tmp_path, monkeypatch):
    packed, exact = layouts.quantized(plain(), tmp_path, "fp8")
    monkeypatch.setattr(
        "mlx_lm.quant.gptq.load_data", lambda *_: mx.arange(192).reshape(8, 24) % 96
    )
    for folder in (packed, exact):
        options = ["--group-size", "32", "--fallback-group-size", "32", "--bits", "8"]
        assert main(["gptq", "--model", str(folder), "--mlx-path", f"{folder}/q", *options]) == 0
    tiny.assert_same_logits(*(stock_logits(folder / "q") for folder in (packed, exact)))
