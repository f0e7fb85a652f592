"""Writes checkpoints with their publishers' own libraries: MODEL FOLDER LAYOUT...

MODEL is a model on the hub, or an architecture of which a tiny one is made. Each layout's folder
also gets the logits that transformers gives in float32, with the library's own dequantized weights.
This needs the packages that test_publishers.py installs.
"""

import importlib
import json
import re
import shutil
import sys
import types
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

QUANTIZED = re.compile(r"(_proj|\.w\d|put_linear)\.weight$")
TOKENS = [7, 31, 2, 90, 55, 12, 12, 68, 40, 3, 77, 21]


def _linear(weight):
    layer = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight.clone(), requires_grad=False)
    return layer


def _submodule(name):
    """These packages' `__init__` needs an old transformers, which their layers do not."""
    parts = name.split(".")
    root = Path(next(p for p in sys.path if Path(p, parts[0]).is_dir()))
    for depth in range(1, len(parts)):
        package = types.ModuleType(".".join(parts[:depth]))
        package.__path__ = [str(root.joinpath(*parts[:depth]))]
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def fp8(weight, scale_fmt):
    config = transformers.FineGrainedFP8Config(scale_fmt=scale_fmt)
    quantizer = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    tensors = quantizer.convert({"m.weight": weight})
    values = Fp8Dequantize(None)._dequantize_one(*tensors.values(), torch.float32)
    return {name[2:]: tensor for name, tensor in tensors.items()}, values, config.to_dict()


def compressed(weight, preset, **changes):
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.input_activations = None
    scheme.weights = arguments = scheme.weights.model_copy(update=changes)
    model = torch.nn.Sequential(layer := _linear(weight.flatten(0, -2)))
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    counts = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = layer.weight.reshape(counts[0], -1, counts[1], weight.shape[-1] // counts[1])
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    factor = None
    if hasattr(layer, "weight_global_scale"):
        factor = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scale, zero = calculate_qparams(low, high, arguments, global_scale=factor)
    layer.weight_scale.data.copy_(scale.reshape(layer.weight_scale.shape))
    if hasattr(layer, "weight_zero_point"):
        layer.weight_zero_point.data.copy_(zero.reshape(layer.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    config = compressor.quantization_config.model_dump(mode="json")
    if layer.weight_scale.dtype == weight.dtype:
        # Or it would round the products to 16 bits.
        layer.weight_scale.data = layer.weight_scale.float()
    compressor.decompress_model(model)
    if weight.ndim == 3:
        # The library compresses a stack as one tall matrix.
        tensors = {
            name: t.unflatten(0, weight.shape[:2]) for name, t in tensors.items() if t.ndim > 1
        }
        tensors["weight_shape"] = torch.tensor(weight.shape)
    return tensors, layer.weight.reshape(weight.shape), config


def modelopt(weight):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    codes, scale, factor = NVFP4QTensor.quantize(weight, 16)
    values = codes.dequantize(torch.float32, scale=scale, double_scale=factor, block_sizes={-1: 16})
    tensors = {"weight": codes._quantized_data, "weight_scale": scale, "weight_scale_2": factor}
    return tensors, values, {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def _rounded(weight, is_symmetric):
    """AWQ and GPTQ search for their codes on data. Their layers pack any that they are given."""
    groups = weight.float().unflatten(1, (-1, 128))
    low, high = groups.amin(-1), groups.amax(-1)
    scales = ((high - low) / 15).half().float()
    zeros = torch.full_like(scales, 8) if is_symmetric else (-low / scales).round().clamp(1, 15)
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
    return _linear(((codes - zeros[..., None]) * scales[..., None]).flatten(1)), scales, zeros


def awq(weight):
    linear, scales, zeros = _rounded(weight, False)
    gemm = _submodule("awq.modules.linear.gemm")
    layer = gemm.WQLinear_GEMM.from_linear(linear, 4, 128, scales=scales.T, zeros=zeros.T)
    values = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 128).T
    return layer.state_dict(), values, transformers.AwqConfig(bits=4, group_size=128).to_dict()


def gptq(weight, is_symmetric):
    linear, scales, zeros = _rounded(weight, is_symmetric)
    kind = _submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear
    layer = kind(4, 128, *reversed(weight.shape), bias=False)
    layer.pack(linear, scales, zeros, None)
    values = layer(torch.eye(weight.shape[1])).T
    config = transformers.GPTQConfig(4, group_size=128, sym=is_symmetric).to_dict()
    return layer.state_dict() | {"scales": layer.scales.half()}, values, config


LAYOUTS = {
    "plain": None,
    "fp8": partial(fp8, scale_fmt="float"),
    "fp8-e8m0": partial(fp8, scale_fmt="ue8m0"),
    "ct-fp8-tensor": partial(compressed, preset="FP8"),
    "ct-fp8-channel": partial(compressed, preset="FP8_DYNAMIC"),
    "ct-fp8-block": partial(compressed, preset="FP8_BLOCK"),
    "ct-int4": partial(compressed, preset="W4A16"),
    "ct-int4-zeros": partial(compressed, preset="W4A16_ASYM"),
    "ct-int8": partial(compressed, preset="W8A16"),
    "ct-nvfp4": partial(compressed, preset="NVFP4A16"),
    "modelopt-nvfp4": modelopt,
    "awq": awq,
    "gptq": partial(gptq, is_symmetric=True),
    "gptq-zeros": partial(gptq, is_symmetric=False),
}


def source_of(model, folder):
    if "/" in model:
        return Path(snapshot_download(model))
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 128, "moe_intermediate_size": 128}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    sizes |= {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(
        model, vocab_size=96, initializer_range=0.06, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    # mlx-lm knows the names that the publishers' own configs have.
    written = json.loads((folder / "config.json").read_text())
    older = {"num_experts": 4, "rope_theta": config.rope_parameters["rope_theta"], "head_dim": 64}
    (folder / "config.json").write_text(json.dumps(written | older))
    return folder


def write(source, folder, tensors, config):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def publish(source, folder, layout):
    config = json.loads((source / "config.json").read_text())
    packed, exact, settings = {}, {}, None
    for file in source.glob("model*.safetensors"):
        for name, weight in load_file(file).items():
            if layout is None or not QUANTIZED.search(name):
                packed[name] = exact[name] = weight
                continue
            tensors, exact[name], settings = layout(weight)
            packed |= {name.removesuffix("weight") + part: t for part, t in tensors.items()}
    write(source, folder, packed, config | ({"quantization_config": settings} if settings else {}))
    unpacked = folder
    # Of these layouts transformers loads FP8 on a CPU, unless the experts are stacked.
    is_stacked = any(tensor.ndim == 3 for tensor in exact.values())
    if settings and (is_stacked or settings["quant_method"] != "fp8"):
        unpacked = write(source, folder / "unpacked", exact, config)
    del packed, exact
    model = transformers.AutoModelForCausalLM.from_pretrained(unpacked, dtype=torch.float32)
    np.save(folder / "logits.npy", model.float()(torch.tensor([TOKENS])).logits.numpy())
    np.save(folder / "tokens.npy", [TOKENS])
    shutil.rmtree(folder / "unpacked", ignore_errors=True)


if __name__ == "__main__":
    model, folder, *names = sys.argv[1:]
    with torch.no_grad():
        source = source_of(model, Path(folder, "source"))
        for name in names or LAYOUTS:
            publish(source, Path(folder, name), LAYOUTS[name])
