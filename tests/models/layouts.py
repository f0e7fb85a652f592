"""Writes tiny checkpoints in the publishers' layouts, with NumPy alone.

Each layout draws random codes and scales for a matrix, and gives its tensors and exact values.
test_publishers.py checks the same layouts against the publishers' own libraries.
"""

import json
import re
import shutil

import ml_dtypes
import mlx.core as mx
import numpy as np
from safetensors.numpy import load_file

from models import tiny

E4M3, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu
_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "uint8": "U8", "int8": "I8"}
_NAMES |= {"int32": "I32", "int64": "I64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
_NAMES |= {"float8_e8m0fnu": "F8_E8M0"}


def write(file, tensors):
    header, data = {}, bytearray()
    for name, array in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        kind = _NAMES[array.dtype.name]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _spread(scales, shape, block):
    rows, columns = (np.arange(n) // (b or n) for n, b in zip(shape[-2:], block, strict=True))
    return scales.astype(np.float32)[..., rows, :][..., columns]


def _scales(rng, shape, block, size):
    counts = (-(-n // (b or n)) for n, b in zip(shape[-2:], block, strict=True))
    return rng.uniform(0.5, 1.5, (*shape[:-2], *counts)).astype(np.float32) * size


def _packed(codes, bits, dtype=np.int32):
    stream = (codes[..., None] >> np.arange(bits)) & 1
    stream = stream.reshape(*codes.shape[:-1], -1)
    return np.ascontiguousarray(np.packbits(stream, axis=-1, bitorder="little")).view(dtype)


def fp8(block, name="weight_scale_inv", scale_type=np.float32):
    def layout(rng, shape):
        codes = rng.normal(0, 50, shape).astype(E4M3)
        scales = _scales(rng, shape, block, 0.002).astype(scale_type)
        stored = scales.reshape(shape[:-2]) if block == (0, 0) else scales
        tensors = {"weight": codes, name: stored, "input_scale": np.ones((), np.float32)}
        return tensors, codes.astype(np.float32) * _spread(scales, shape, block)

    return layout


def fp4(publisher):
    def layout(rng, shape):
        codes, is_mx = rng.integers(0, 16, shape), publisher == "mx"
        block = (1, 32 if is_mx else 16)
        scales = _scales(rng, shape, block, 0.04 if is_mx else 100).astype(E8M0 if is_mx else E4M3)
        values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)[codes & 7] * (
            1 - codes // 8 * 2
        )
        values, packed = values * _spread(scales, shape, block), _packed(codes, 4, np.uint8)
        if is_mx:
            return {"weight_packed": packed, "weight_scale": scales.view(np.uint8)}, values
        factor = _scales(rng, shape, (0, 0), 4e-4)
        one = factor.reshape(shape[:-2])
        modelopt = {"weight": packed, "weight_scale_2": one}
        compressed = {"weight_packed": packed, "weight_global_scale": 1 / one[..., None]}
        own = modelopt if publisher == "modelopt" else compressed
        return own | {"weight_scale": scales}, values * factor

    return layout


def integers(publisher, bits, group, is_symmetric=True):
    def layout(rng, shape):
        codes, middle = rng.integers(0, 2**bits, shape), 2 ** (bits - 1)
        scales = _scales(rng, shape, (1, group), 0.3 / 2**bits).astype(np.float16)
        zeros = np.full(scales.shape, middle)
        if not is_symmetric:
            zeros += rng.integers(-2, 3, scales.shape)
        values = (codes - _spread(zeros, shape, (1, group))) * _spread(scales, shape, (1, group))
        if publisher == "awq":
            order = np.arange(shape[0]).reshape(-1, 4, 2).swapaxes(1, 2).ravel()
            words = [_packed(a[order].T, 4) for a in (codes, zeros)]
            return {"qweight": words[0], "qzeros": words[1], "scales": scales.T}, values
        if publisher.startswith("gptq"):
            tensors = {"qweight": _packed(codes, bits).T, "scales": scales.T}
            tensors["qzeros"] = _packed(zeros.T - (publisher == "gptq"), bits)
            return tensors | {"g_idx": np.arange(shape[1], dtype=np.int32) // group}, values
        if publisher == "bytes":
            return {"weight": (codes - middle).astype(np.int8), "weight_scale": scales}, values
        tensors = {"weight_packed": _packed(codes, bits), "weight_scale": scales}
        if not is_symmetric:
            tensors["weight_zero_point"] = _packed(zeros.swapaxes(-1, -2), bits).swapaxes(-1, -2)
        return tensors | {"weight_shape": np.array(shape)}, values

    return layout


def _compressed(form, **weights):
    groups = {"group_0": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def _gptq(bits, group, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": False} | more


# A side of 96 ends in a short block.
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [64, 64]}
_FLOAT, _PACKED = "float-quantized", "pack-quantized"
LAYOUTS = {
    "fp8": (fp8((64, 64)), _BLOCKS),
    "fp8 e8m0": (fp8((64, 64), scale_type=E8M0), _BLOCKS | {"scale_fmt": "ue8m0"}),
    "fp8 tensor": (fp8((0, 0), "weight_scale"), _compressed(_FLOAT)),
    "fp8 channel": (fp8((1, 0), "weight_scale", ml_dtypes.bfloat16), _compressed(_FLOAT)),
    "fp8 block": (fp8((64, 64), "weight_scale"), _compressed(_FLOAT, block_structure=[64, 64])),
    "mxfp8": (fp8((1, 32), "weight_scale", E8M0), _compressed("mxfp8-quantized", group_size=32)),
    "int4": (integers("packed", 4, 32), _compressed(_PACKED)),
    "int4 zeros": (integers("packed", 4, 32, False), _compressed(_PACKED, symmetric=False)),
    "int8": (integers("packed", 8, 0), _compressed(_PACKED)),
    "int8 bytes": (integers("bytes", 8, 0), _compressed("int-quantized")),
    "nvfp4": (fp4("compressed"), _compressed("nvfp4-pack-quantized")),
    "mxfp4": (fp4("mx"), _compressed("mxfp4-pack-quantized")),
    "modelopt": (fp4("modelopt"), {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "awq": (integers("awq", 4, 32, False), {"quant_method": "awq", "bits": 4, "group_size": 32}),
    "gptq": (integers("gptq", 4, 32), _gptq(4, 32, sym=True)),
    "gptq zeros": (integers("gptq", 8, 64, False), _gptq(8, 64)),
    "gptq 3": (integers("gptq", 3, 32, False), _gptq(3, 32)),
    "gptq v2": (integers("gptq_v2", 4, 32, False), _gptq(4, 32, checkpoint_format="gptq_v2")),
}


def _one_by_one(weights, names=None):
    for name in [name for name in weights if ".switch_mlp." in name]:
        block, projection = name.removesuffix(".weight").split(".switch_mlp.")
        projection = (names or {}).get(projection, projection)
        for expert, matrix in enumerate(weights.pop(name)):
            weights[f"{block}.experts.{expert}.{projection}.weight"] = matrix


def _joined(weights, old, first, second, join):
    for name in [name for name in weights if name.endswith(f"{old}.gate_proj.weight")]:
        block = name.removesuffix(f"{old}.gate_proj.weight")
        gate, up, down = (
            weights.pop(f"{block}{old}.{n}_proj.weight") for n in ("gate", "up", "down")
        )
        weights[block + first], weights[block + second] = join(gate, up, down)


def _deepseek(weights):
    _one_by_one(weights)
    for name in [name for name in weights if name.endswith("embed_q.weight")]:
        keys, values = weights.pop(name), weights.pop(name.replace("embed_q", "unembed_out"))
        whole = np.concatenate([keys.swapaxes(1, 2), values], 1)
        weights[name.replace("embed_q", "kv_b_proj")] = whole.reshape(-1, whole.shape[-1])


def _rows(gate, up, down):
    return np.concatenate([gate, up], 1), down


def _columns(*projections):
    return [matrices.swapaxes(1, 2) for matrices in _rows(*projections)]


# How each architecture's publisher arranges the weights.
_ARRANGEMENTS = {
    "qwen3_moe": _one_by_one,
    "mixtral": lambda w: _one_by_one(w, {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}),
    "nemotron_h": lambda w: _one_by_one(w, {"fc1": "up_proj", "fc2": "down_proj"}),
    "deepseek_v3": _deepseek,
    "granitemoe": lambda w: _joined(
        w, "switch_mlp", "input_linear.weight", "output_linear.weight", _rows
    ),
    "gemma4_text": lambda w: _joined(w, "switch_glu", "gate_up_proj", "down_proj", _rows),
    "llama4": lambda w: _joined(
        w, "experts", "experts.gate_up_proj", "experts.down_proj", _columns
    ),
}
_QUANTIZED = re.compile(
    r"(experts|_linear|self_attn)\..*(proj|w\d|proj_with_mqa)(\.weight)?$|put_linear"
)


def plain(folder, name, **changes):
    """An unquantized checkpoint, as its publisher would arrange it."""
    changes = {
        "moe_intermediate_size": 96,
        "intermediate_size": 96,
        "qk_rope_head_dim": 32,
    } | changes
    tiny.save(folder, name, quantized=False, **tiny.steady_routing() | changes)
    (folder / "model.safetensors.index.json").unlink()
    weights = load_file(folder / "model.safetensors")
    _ARRANGEMENTS[name](weights)
    write(folder / "model.safetensors", weights)
    return folder


def quantized(source, folder, layout, dtype=np.float32, spoil=None, only=_QUANTIZED):
    """Two copies of a plain checkpoint: one in the layout, and one that has its values unpacked."""
    (encode, settings), rng = LAYOUTS[layout], np.random.default_rng(0)
    packed, exact = {}, {}
    for name, array in sorted(load_file(source / "model.safetensors").items()):
        if not only.search(name):
            packed[name] = exact[name] = array.astype(dtype) if array.dtype.kind == "f" else array
            continue
        tensors, values = encode(rng, array.shape)
        exact[name] = values.astype(dtype)
        stem = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
        for part, tensor in tensors.items():
            part = part.removeprefix("weight_") if stem[-1] == "_" and "inv" in part else part
            packed[name if part == "weight" else stem + part] = tensor
    config = json.loads((source / "config.json").read_text()) | {
        "quantization_config": dict(settings)
    }
    if spoil:
        spoil(packed, config["quantization_config"])
    folders = [shutil.copytree(source, folder / kind) for kind in ("packed", "exact")]
    (folders[0] / "config.json").write_text(json.dumps(config))
    for each, tensors in zip(folders, (packed, exact), strict=True):
        write(each / "model.safetensors", tensors)
    return folders


def batch():
    return mx.random.randint(0, tiny.VOCABULARY, (2, 13), key=mx.random.key(0))
