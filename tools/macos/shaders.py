"""Compiles every flattened shader with Apple's compiler. This needs Xcode, but no GPU."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx

import mlx_moe
from mlx_moe import ExpertWeights, LoRA, _engines, _ext
from mlx_moe._activation import KINDS
from mlx_moe._weights import FLOAT_TYPES, MODES

_FORMATS = (
    *(("affine", bits) for bits in (1, 2, 3, 4, 5, 6, 8)),
    *((mode, packing.bits) for mode, packing in MODES.items() if mode != "affine"),
    ("unquantized", 0),
)
# MLX compiles for the newest language that the system has, and NAX needs 4.0.
_STANDARDS = ("metal3.1", "metal4.0")


def _weights(mode: str, bits: int, dtype: mx.Dtype) -> ExpertWeights:
    """[2, 128, 128]"""
    if mode == "unquantized":
        return ExpertWeights(mx.zeros((2, 128, 128), dtype))
    if mode == "fp8":
        codes = mx.zeros((2, 128, 128), mx.uint8)
        return ExpertWeights(codes, mx.ones((2, 1, 1)), mode=mode, block=(128, 128))
    group_size = MODES[mode].group_size
    scales = mx.zeros((2, 128, 128 // group_size), dtype if mode == "affine" else mx.uint8)
    biases = scales if mode == "affine" else None
    codes = mx.zeros((2, 128, 4 * bits), mx.uint32)
    return ExpertWeights(codes, scales, biases, group_size=group_size, bits=bits, mode=mode)


def _matmuls(engine: str) -> Iterator[Any]:
    """Every tile meets every format. Types and activations take turns."""
    ids, turns = mx.zeros((4, 2), mx.int32), itertools.count()
    for transpose, (mode, bits) in itertools.product((True, False), _FORMATS):
        for place in itertools.count():
            turn = next(turns)
            dtype, activation = FLOAT_TYPES[turn % 3], KINDS[1:][turn % len(KINDS[1:])]
            tiles = _ext.candidate_tiles(_ext.EngineKind[engine], dtype, transpose)
            if place >= len(tiles):
                break
            x, w = mx.zeros((4, 128), dtype), _weights(mode, bits, dtype)
            with _engines.planned(_ext.Plan(tiles[place], True)):
                if transpose:
                    yield mlx_moe.expert_mlp(
                        x, ids, x[:, :2], gate=w, up=w, down=w, activation=activation
                    )
                else:
                    path = _engines.resolve(None)[0][0]
                    yield _ext.gather_qmm(path.engine, None, x[:, None, None], w, None, ids, False)


def _training() -> Iterator[Any]:
    """Each activation with adapters, forward and backward. Types, ranks and sizes take turns."""
    for turn, activation in enumerate(KINDS[1:]):
        dtype, rank, tokens = FLOAT_TYPES[turn % 3], (8, 3)[turn // 4 % 2], (1, 40)[turn % 2]
        x, ids = mx.zeros((tokens, 128), dtype), mx.zeros((tokens, 2), mx.int32)

        def layer(
            x: mx.array, a: mx.array, ids: mx.array = ids, kind: str = activation
        ) -> mx.array:
            w = replace(_weights("affine", 4, x.dtype), lora=LoRA(a, a.swapaxes(1, 2)))
            return mlx_moe.expert_mlp(x, ids, x[:, :2], gate=w, up=w, down=w, activation=kind)

        yield mx.vjp(layer, [x, mx.zeros((2, rank, 128), dtype)], [x])


def _others() -> Iterator[Any]:
    routing = mlx_moe.sort_experts(mx.zeros((4, 2), mx.int32), 2)
    for dtype, width in itertools.product(FLOAT_TYPES, (128, 3)):
        x, weights = mx.zeros((4, width), dtype), mx.zeros((4, 2))
        yield mlx_moe.route(x, 2)
        rows = mlx_moe.permute(x, routing)
        yield mx.vjp(
            lambda *both: mlx_moe.unpermute(both[0], routing, both[1]), [rows, weights], [x]
        )
        yield mlx_moe.per_token_cast(mx.tile(x, 2), swiglu=True)
        codes, scales = mlx_moe.per_token_cast(x)
        yield mlx_moe.cast_back(codes, scales, block=(1, 128), dtype=dtype)
        yield mlx_moe.per_channel_cast(x), mlx_moe.per_channel_cast(codes, x_scales=scales)


def sources() -> dict[str, str]:
    """Each kernel's text, as the extension hands it to Metal, by its entry point."""
    found: dict[str, str] = {}
    for engine in ("simdgroup", "nax"):
        record = _engines.simulated(engine, lambda run: found.update({run.entry: run.source}))
        with mx.stream(mx.cpu), record:
            mx.eval(list(_matmuls(engine)), list(_training()), list(_others()))
    return found


def _complaint(entry: str, source: str, standard: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "shader.metal")
        file.write_text(source)
        # Like MLX at run time.
        flags = [f"-std={standard}", "-fno-fast-math", "-c", "-o", f"{file}.air"]
        command = ["xcrun", "-sdk", "macosx", "metal", *flags, str(file)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{entry} as {standard}:\n{done.stderr}" if done.returncode else ""


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser(prog="python -m macos.shaders", description=__doc__).parse_args(argv)
    jobs = [
        (entry, source, standard)
        for entry, source in sources().items()
        for standard in _STANDARDS["MetalPerformancePrimitives" in source :]
    ]
    with ThreadPoolExecutor() as pool:
        complaints = [text for text in pool.map(lambda job: _complaint(*job), jobs) if text]
    for complaint in complaints:
        print(complaint, file=sys.stderr)
    print(f"{len(jobs) - len(complaints)} of {len(jobs)} compilations passed")
    return 1 if complaints else 0


if __name__ == "__main__":
    sys.exit(main())
