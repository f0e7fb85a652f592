"""Compiles the shaders for NVIDIA GPUs on a machine that has none. Only a GPU can run them."""

import ctypes
import subprocess
import sys
from functools import partial
from pathlib import Path

import mlx.core as mx
import pytest
from support import problems
from support.problems import AFFINE4, AFFINE8, MXFP4, MXFP8, NVFP4, Format

import mlx_moe
from mlx_moe import _engines, _ext, _nvrtc
from mlx_moe._ops import layer_gradient

pytestmark = [
    pytest.mark.long,
    pytest.mark.xdist_group("nvrtc"),
    pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's compiler is not made for macOS"),
]

PACKAGES = [f"nvidia-cuda-{name}==13.0.*" for name in ("nvrtc", "runtime", "cccl")]


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    site = tmp_path_factory.mktemp("nvrtc")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site]
    subprocess.run([*install, *PACKAGES], check=True, capture_output=True)
    root = site / "nvidia/cu13"
    ctypes.CDLL(str(next(root.glob("lib/libnvrtc-builtins.so*"))), ctypes.RTLD_GLOBAL)
    headers = [Path(mx.__file__).parent / "include/cccl", root / "include/cccl", root / "include"]
    return partial(_nvrtc.Compiler, root / "lib/libnvrtc.so.13", headers)


@pytest.fixture
def check(compiler, monkeypatch):
    def compile_all(architecture, kernels):
        for kernel in kernels:
            binary, log = compiler(architecture).compile(kernel.source)
            assert kernel.name.encode() in binary and "registers" in log, f"{kernel.entry}\n{log}"
            assert "serialized" not in log, f"wgmma would run in single file: {kernel.entry}\n{log}"
            kernel.passed_check = True

    def check_op(architecture, build, tile=None, down=None):
        monkeypatch.setattr(_nvrtc, "prepare", partial(compile_all, architecture))
        plan = tile and _ext.Plan(tile, True, down=down)
        path = _engines.Path("cuda", simulated=True, self_checks=True, plan=plan)
        with mx.stream(mx.cpu), _engines.using((path,)):
            build()

    return check_op


def test_a_broken_shader_is_noticed(compiler):
    with pytest.raises(RuntimeError, match="undeclared"):
        compiler("sm_80").compile("__global__ void broken() { undeclared(); }")


def test_binaries_are_kept_on_disk(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("MLX_MOE_CACHE", str(tmp_path))
    source = "__global__ void one(int* out) { *out = 1; }"
    binary = compiler("sm_80").cached(source)
    (file,) = tmp_path.glob("cuda/*")
    with monkeypatch.context() as without:
        without.delattr(_nvrtc.Compiler, "compile")
        assert compiler("sm_80").cached(source) == binary
    whole = file.read_bytes()
    for damaged in (b"", whole[:-9], whole[:99] + bytes(9) + whole[108:], b"text"):
        file.write_bytes(damaged)
        assert compiler("sm_80").cached(source) == binary
        assert file.stat().st_size == len(whole)
    assert compiler("sm_90a").cached(source) != binary
    assert compiler("sm_80").cached(source.replace("1", "2")) != binary
    monkeypatch.setenv("MLX_MOE_CACHE", str(file / "not a folder"))
    assert compiler("sm_80").cached(source) == binary


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("sm_90a", mx.bfloat16), ("sm_90a", mx.float32), ("sm_80", mx.float16), ("sm_80", mx.float32)],
    ids=str,
)
def test_every_tile(check, rng, architecture, dtype):
    tiles = _ext.candidate_tiles(
        _ext.EngineKind.cuda, dtype, True, architecture[:5].replace("_", "")
    )
    formats = [AFFINE4, MXFP4, AFFINE8, Format("affine", 3, 32), NVFP4, MXFP8]
    inputs = problems.routed(rng, 4, 2, 2, 1152, dtype)
    for turn, tile in enumerate(tiles):
        layer = problems.layer(rng, 2, 1152, 128, (formats[turn % len(formats)],) * 3, dtype)
        check(architecture, partial(mlx_moe.expert_mlp, *inputs, **layer), tile)


def test_adapters_and_the_backward_pass(check, rng):
    layer = problems.adapted(rng, problems.layer(rng, 2, 256, 128))
    x, ids, weights = problems.routed(rng, 4, 2, 2, 256)
    gemv, _, short, *_ = _ext.candidate_tiles(_ext.EngineKind.cuda, x.dtype, True, "sm90")
    _, untransposed, *_ = _ext.candidate_tiles(_ext.EngineKind.cuda, x.dtype, False, "sm90")
    arguments = x, ids, weights, *layer.values(), (1, 0.0, 7.0), None, None, False
    check("sm_90a", partial(mlx_moe.expert_mlp, x, ids, weights, **layer), short)
    for tiles in ((gemv, gemv), (short, untransposed)):
        check(
            "sm_90a", partial(layer_gradient._backward.run, None, (*arguments, x, None, 0)), *tiles
        )


def test_hoppers_other_consumers(check, rng):
    x = problems.normal(rng, 4, 200)
    _, *tiles = _ext.candidate_tiles(_ext.EngineKind.cuda, x.dtype, False, "sm90")
    for tile, format in zip(tiles, (NVFP4, Format("affine", 3, 32), AFFINE4), strict=True):
        arrays, options = problems.quantized(problems.weights(rng, (1, 200, 64), format))
        check("sm_90a", partial(mlx_moe.gather_qmm, x, *arrays, transpose=False, **options), tile)
    tiles = _ext.candidate_tiles(_ext.EngineKind.cuda, mx.uint8, True, "sm90")[-2:]
    for tile, block in zip(tiles, ((1, 200), (1, 128)), strict=True):
        fp8 = problems.fp8(rng, (4, 200), block)
        check("sm_90a", partial(mlx_moe.scaled_mm, *fp8, *fp8, a_block=block, b_block=block), tile)


def test_the_other_kernels(check, rng):
    x, ids, weights = problems.routed(rng, 4, 2, 2, 128)
    made = problems.weights(rng, (2, 128, 64))

    def build():
        mlx_moe.gather_qmm(x[:1], made.weight, made.scales, made.biases, transpose=False)
        mlx_moe.route(x, 2)
        routing = mlx_moe.sort_experts(ids, 2)
        mx.grad(lambda w: mlx_moe.unpermute(mlx_moe.permute(x, routing), routing, w).sum())(weights)
        mlx_moe.cast_back(*mlx_moe.per_token_cast(x), block=(1, 128))
        mlx_moe.per_channel_cast(x)
        mlx_moe.per_block_cast(x, block=(3, 5))

    check("sm_80", build)
