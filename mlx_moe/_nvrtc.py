"""Compiles CUDA kernels side by side, and keeps them on disk. MLX does neither for a custom one."""

import contextlib
import ctypes
import functools
import gzip
import hashlib
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlx.core as mx

from mlx_moe import _ext
from mlx_moe._cache_folder import folder, save


class Compiler:
    def __init__(self, library: Path | str, headers: Iterable[Path], architecture: str) -> None:
        self._nvrtc = ctypes.CDLL(str(library))
        self._flags = ["-default-device", f"-arch={architecture}", "-Xptxas=-v"]
        self._includes = [f"-I{path}" for path in headers]
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self._version = major.value, minor.value

    def compile(self, source: str) -> tuple[bytes, str]:
        """The binary, and the compiler's report."""
        nvrtc, program = self._nvrtc, ctypes.c_void_p()

        def output(kind: str) -> bytes:
            size = ctypes.c_size_t()
            getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
            buffer = ctypes.create_string_buffer(size.value)
            getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
            return buffer.raw

        flags = [os.fsencode(flag) for flag in self._flags + self._includes]
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"shader", 0, None, None)
        status = nvrtc.nvrtcCompileProgram(
            program, len(flags), (ctypes.c_char_p * len(flags))(*flags)
        )
        binary, log = output("CUBIN"), output("ProgramLog").decode(errors="replace").rstrip("\0")
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        if status != 0:
            raise RuntimeError(f"mlx_moe: a CUDA kernel did not compile:\n{log}")
        return binary, log

    def cached(self, source: str) -> bytes:
        digest = hashlib.sha256(repr([self._version, self._flags, source]).encode()).hexdigest()
        file = folder() / "cuda" / f"{digest[:32]}.cubin.gz"
        # The archive's checksum shows a damaged file.
        with contextlib.suppress(OSError, EOFError, zlib.error):
            if binary := gzip.decompress(file.read_bytes()):
                return binary
        binary = self.compile(source)[0]
        save(file, gzip.compress(binary, 1))
        return binary


@functools.cache
def _compiler() -> Compiler:
    """The library that MLX has loaded, and the headers where MLX looks for them."""
    mlx = Path(mx.__file__).parent
    toolkit = Path(os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda")
    roots = [mlx.parent / "nvidia/cu13", mlx.parent / "nvidia/cuda_runtime", toolkit]
    device = mx.device_info(mx.gpu)
    major, minor = (int(device[f"compute_capability_{part}"]) for part in ("major", "minor"))
    return Compiler(
        _ext.__file__,
        [mlx / "include/cccl", *(root / "include" for root in roots)],
        f"sm_{major}{minor}{'a' * (major >= 9)}",
    )


def prepare(kernels: Iterable[_ext.Kernel]) -> None:
    distinct = {kernel.name: kernel for kernel in kernels}.values()
    with ThreadPoolExecutor() as pool:
        binaries = pool.map(_compiler().cached, [kernel.source for kernel in distinct])
        for kernel, binary in zip(distinct, binaries, strict=True):
            kernel.set_binary(binary)
