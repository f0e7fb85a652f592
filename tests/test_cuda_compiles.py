"""Compiles the shaders for NVIDIA GPUs on a machine that has none. Only a GPU can run them."""

import ctypes
import re
import subprocess
import sys
from functools import partial

import mlx.core as mx
import pytest
from support import problems
from support.problems import AFFINE4, AFFINE8, MXFP4, MXFP8, NVFP4, Format

import mlx_moe
from mlx_moe import _engines, _ext, _self_check
from mlx_moe._ops import layer_gradient

pytestmark = [
    pytest.mark.long,
    pytest.mark.xdist_group("nvrtc"),
    pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's compiler is not made for macOS"),
]

PACKAGES = [f"nvidia-cuda-{name}==13.0.*" for name in ("nvrtc", "runtime", "cccl")]

# What MLX writes around a custom kernel, less the parts that the shaders do not use.
WRAPPER = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda/std/array>
{header}
using Strides = cuda::std::array<long, 10>;
__global__ void custom_kernel_{name}({buffers}, Strides p0_strides, Strides p1_strides) {{
{body}
}}
"""


@pytest.fixture(scope="module")
def compiler(tmp_path_factory):
    site = tmp_path_factory.mktemp("nvrtc")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site]
    subprocess.run([*install, *PACKAGES], check=True, capture_output=True)
    root = site / "nvidia/cu13"
    ctypes.CDLL(str(next(root.glob("lib/libnvrtc-builtins.so*"))), ctypes.RTLD_GLOBAL)
    nvrtc = ctypes.CDLL(str(root / "lib/libnvrtc.so.13"))

    def compile_for(architecture, source):
        """Whether it compiled, and the log."""
        flags = ["-default-device", f"-arch={architecture}", "-Xptxas=-v"]
        flags += [f"-I{root}/include", f"-I{root}/include/cccl"]
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"shader", 0, None, None)
        encoded = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
        status = nvrtc.nvrtcCompileProgram(program, len(flags), encoded)
        nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
        log = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        return status == 0, log.value.decode()

    return compile_for


@pytest.fixture
def check(compiler, monkeypatch):
    """An op hands over the kernels that it has not checked yet, which is all of them here."""

    def compile_all(architecture, op, path, stream, arguments, **_):
        for kernel in getattr(_ext, f"plan_{op}")(path.engine, stream, *arguments).unchecked:
            entry = kernel.entry.partition("<")[0]
            count = int(
                re.search(rf"void\s+{entry}\(.*?params\s+\[\[buffer\((\d+)", kernel.source, re.S)[1]
            )
            header, body = kernel.cuda_source(count)
            present = (index for index in range(count) if not kernel.absent >> index & 1)
            buffers = ", ".join(f"const void* b{index}" for index in present)
            source = WRAPPER.format(header=header, name=kernel.name, buffers=buffers, body=body)
            compiled, log = compiler(architecture, source)
            assert compiled and "registers" in log, f"{kernel.entry}\n{log}"
            assert "serialized" not in log, f"wgmma would run in single file: {kernel.entry}\n{log}"
            kernel.passed_check = True
        return True

    def check_op(architecture, build, tile=None, down=None):
        monkeypatch.setattr(_self_check, "passes", partial(compile_all, architecture))
        plan = tile and _ext.Plan(tile, True, down=down)
        path = _engines.Path("cuda", simulated=True, self_checks=True, plan=plan)
        with mx.stream(mx.cpu), _engines.using((path,)):
            build()

    return check_op


def test_a_broken_shader_is_noticed(compiler):
    compiled, log = compiler("sm_80", "__global__ void broken() { undeclared(); }")
    assert not compiled and "undeclared" in log


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("sm_90a", mx.bfloat16), ("sm_80", mx.float16), ("sm_80", mx.float32)],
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
    _, untransposed, _ = _ext.candidate_tiles(_ext.EngineKind.cuda, x.dtype, False, "sm90")
    arguments = x, ids, weights, *layer.values(), (1, 0.0, 7.0), None, None, False
    check("sm_90a", partial(mlx_moe.expert_mlp, x, ids, weights, **layer), short)
    for tiles in ((gemv, gemv), (short, untransposed)):
        check(
            "sm_90a", partial(layer_gradient._backward.run, None, (*arguments, x, None, 0)), *tiles
        )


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
