"""Runs one expert layer from an FP8 checkpoint in the layout that DeepSeek and Qwen publish.

    python examples/fp8_experts.py [shard.safetensors ...] [--prefix model.layers.3.mlp.experts]

Each projection of each expert is `<prefix>.<expert>.<name>.weight`, in e4m3, beside its
`weight_scale_inv`, with one factor for each 128 x 128 block: a float, or a power of two in e8m0.
With no file, a small one is made.
"""

import argparse
import json
import struct
import tempfile
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import numpy as np

import mlx_moe
from mlx_moe import reference

BLOCK = (128, 128)
PROJECTIONS = ("gate", "up", "down")
# An e8m0 byte is an exponent, and the last one is NaN.
E8M0 = mx.array(np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32))


def stored_types(file: Path) -> dict[str, str]:
    """MLX loads every 8-bit float as uint8, so only the file's header tells them apart."""
    with file.open("rb") as stream:
        header = json.loads(stream.read(*struct.unpack("<Q", stream.read(8))))
    return {name: entry["dtype"] for name, entry in header.items() if name != "__metadata__"}


def load_experts(files: list[Path], prefix: str) -> dict[str, mlx_moe.ExpertWeights]:
    tensors: dict[str, mx.array] = {}
    types: dict[str, str] = {}
    for file in files:
        tensors.update(mx.load(str(file)))  # type: ignore[arg-type]
        types |= stored_types(file)
    numbers = [
        name[len(prefix) + 1 :].split(".")[0] for name in tensors if name.startswith(f"{prefix}.")
    ]
    if not numbers:
        raise SystemExit(f"no tensor's name starts with {prefix}: choose another --prefix")

    def codes(name: str) -> mx.array:
        # MLX saves codes as U8.
        if types[name] not in ("F8_E4M3", "U8"):
            raise SystemExit(f"{name} is {types[name]}, but needs to be F8_E4M3")
        return tensors[name]

    def scales(name: str) -> mx.array:
        if types[name] in ("F8_E8M0", "U8"):
            return E8M0[tensors[name]]
        if types[name] not in ("F32", "BF16", "F16"):
            raise SystemExit(f"{name} is {types[name]}, but needs to be F32, BF16, F16 or F8_E8M0")
        return tensors[name].astype(mx.float32)

    def stacked(read: Callable[[str], mx.array], suffix: str) -> mx.array:
        names = [f"{prefix}.{expert}.{suffix}" for expert in range(max(map(int, numbers)) + 1)]
        if missing := [name for name in names if name not in tensors]:
            raise SystemExit(f"{missing[0]} is missing: give every shard that holds the layer")
        return mx.stack([read(name) for name in names])

    return {
        name: mlx_moe.ExpertWeights(
            stacked(codes, f"{name}_proj.weight"),
            stacked(scales, f"{name}_proj.weight_scale_inv"),
            mode="fp8",
            block=BLOCK,
        )
        for name in PROJECTIONS
    }


def write_checkpoint(
    file: Path, prefix: str, experts: int = 60, width: int = 256, hidden: int = 192
) -> None:
    """Written by hand, since MLX would label the codes U8 where a real checkpoint says F8_E4M3."""
    header, data = {}, bytearray()
    for name in PROJECTIONS:
        shape = (width, hidden) if name == "down" else (hidden, width)
        weights = mx.random.normal((experts, *shape)) * shape[1] ** -0.5
        codes, scales = map(np.array, mlx_moe.per_block_cast(weights, block=BLOCK))
        for expert in range(experts):
            for suffix, kind, array in (
                ("", "F8_E4M3", codes[expert]),
                ("_scale_inv", "F32", scales[expert]),
            ):
                header[f"{prefix}.{expert}.{name}_proj.weight{suffix}"] = {
                    "dtype": kind,
                    "shape": array.shape,
                    "data_offsets": [len(data), len(data) + array.nbytes],
                }
                data += array.tobytes()
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + data)


def run_layer(
    gate: mlx_moe.ExpertWeights, up: mlx_moe.ExpertWeights, down: mlx_moe.ExpertWeights
) -> None:
    experts, _, width = up.weight.shape
    x = mx.random.normal((8, width)).astype(mx.bfloat16)
    ids, weights = mlx_moe.route(mx.random.normal((8, experts)), top_k=min(4, experts))
    y = mlx_moe.expert_mlp(x, ids, weights, gate=gate, up=up, down=down)

    expected = reference.expert_mlp(x, ids, weights, gate=gate, up=up, down=down)
    error = np.linalg.norm(reference.to_numpy(y) - expected) / np.linalg.norm(expected)
    print(f"{experts} experts, output {y.shape}; relative error against NumPy: {error:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs one expert layer from an FP8 checkpoint.")
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--prefix", default="model.layers.3.mlp.experts")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = arguments.files or [Path(folder, "model.safetensors")]
        if not arguments.files:
            write_checkpoint(files[0], arguments.prefix)
        run_layer(**load_experts(files, arguments.prefix))


if __name__ == "__main__":
    main()
