"""A SwiGLU expert layer on ggml's CPU back end, called through ctypes."""

from __future__ import annotations

import ctypes
import itertools
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# Values of `enum ggml_type`, which are fixed by the GGUF file format.
F32, I32 = 0, 26
FOUR_BIT_TYPES = {"q4_0": 2, "q4_1": 3, "q4_K": 12}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def _address(array: NDArray[Any]) -> c_void_p:
    return c_void_p(array.ctypes.data)


class Ggml:
    """The library, with one CPU back end."""

    def __init__(self, library: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(library))
        self._silence = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)
        self.call("ggml_log_set", self._silence, None)
        self.backend = self.pointer("ggml_backend_cpu_init")
        self.call("ggml_backend_cpu_set_n_threads", self.backend, threads)
        self.device = self.pointer("ggml_backend_get_device", self.backend)

    def call(self, name: str, *arguments: Any, returns: Any = None) -> Any:
        function = self._library[name]
        function.restype = returns
        return function(*arguments)

    def pointer(self, name: str, *arguments: Any) -> c_void_p:
        address = self.call(name, *arguments, returns=c_void_p)
        if address is None:
            raise RuntimeError(f"{name} failed.")
        return c_void_p(address)

    def context(self) -> c_void_p:
        return self.pointer("ggml_init", _InitParams(1 << 22, None, True))

    def tensor(self, context: c_void_p, kind: int, *shape: int) -> c_void_p:
        sizes = (c_int64 * len(shape))(*reversed(shape))
        return self.pointer("ggml_new_tensor", context, kind, len(shape), sizes)

    def write(self, tensor: c_void_p, array: NDArray[Any]) -> None:
        size = c_size_t(array.nbytes)
        self.call("ggml_backend_tensor_set", tensor, _address(array), c_size_t(0), size)

    def buffer_types(self) -> dict[str, c_void_p]:
        """The plain weight layout and the repacked ones, by name."""
        registry = self.pointer("ggml_backend_dev_backend_reg", self.device)
        find = self.pointer(
            "ggml_backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts"
        )
        extra = ctypes.cast(find, ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p))(self.device)
        found = [self.pointer("ggml_backend_cpu_buffer_type")]
        found += [c_void_p(address) for address in itertools.takewhile(bool, extra)]
        return {self.call("ggml_backend_buft_name", t, returns=c_char_p).decode(): t for t in found}

    def quantize(self, matrix: Floats, name: str) -> tuple[NDArray[np.uint8], Floats]:
        """The packed matrix, and the values that it stands for."""
        kind, (rows, columns) = FOUR_BIT_TYPES[name], matrix.shape
        row_bytes = self.call("ggml_row_size", kind, c_int64(columns), returns=c_size_t)
        packed, values = np.empty((rows, row_bytes), np.uint8), np.empty_like(matrix)
        extent = c_int64(0), c_int64(rows), c_int64(columns)
        self.call("ggml_quantize_chunk", kind, _address(matrix), _address(packed), *extent, None)
        self.call(
            f"dequantize_row_{name}", _address(packed), _address(values), c_int64(values.size)
        )
        return packed, values


class UnsupportedError(Exception):
    """This build of ggml has no kernel for the type in that layout."""


class GgmlLayer:
    """Gate, up and down, with a copy of each matrix for every expert."""

    def __init__(
        self, ggml: Ggml, matrices: list[Floats], experts: int, name: str, buffer_type: c_void_p
    ) -> None:
        self._ggml = ggml
        self._hidden = matrices[0].shape[1]
        context, kind = ggml.context(), FOUR_BIT_TYPES[name]
        self._weights = [ggml.tensor(context, kind, experts, *m.shape) for m in matrices]
        buffer = ggml.pointer("ggml_backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        self.prepare(1, 1)
        if not ggml.call("ggml_backend_dev_supports_op", ggml.device, self._y, returns=c_bool):
            ggml.call("ggml_backend_buffer_free", buffer)
            raise UnsupportedError(name)
        self.dequantized: list[Floats] = []
        for tensor, matrix in zip(self._weights, matrices, strict=True):
            packed, values = ggml.quantize(matrix, name)
            ggml.write(tensor, np.tile(packed, (experts, 1)))
            self.dequantized.append(values)

    def prepare(self, tokens: int, top_k: int) -> None:
        """Builds the graph. It leaves out the weighted sum, which favours ggml slightly."""
        ggml, context = self._ggml, self._ggml.context()
        self._shape = (tokens, top_k, self._hidden)
        self._x = ggml.tensor(context, F32, tokens, 1, self._hidden)
        self._ids = ggml.tensor(context, I32, tokens, top_k)

        def project(weights: c_void_p, rows: c_void_p) -> c_void_p:
            return ggml.pointer("ggml_mul_mat_id", context, weights, rows, self._ids)

        gate, up, down = self._weights
        halves = project(gate, self._x), project(up, self._x)
        self._y = project(down, ggml.pointer("ggml_swiglu_split", context, *halves))
        self._graph = ggml.pointer("ggml_new_graph", context)
        ggml.call("ggml_build_forward_expand", self._graph, self._y)
        ggml.pointer("ggml_backend_alloc_ctx_tensors", context, ggml.backend)

    def set_input(self, x: Floats, ids: NDArray[np.int32]) -> None:
        self._ggml.write(self._x, x)
        self._ggml.write(self._ids, ids)

    def compute(self) -> None:
        ggml = self._ggml
        if ggml.call("ggml_backend_graph_compute", ggml.backend, self._graph, returns=c_int) != 0:
            raise RuntimeError("ggml could not compute the layer.")

    def output(self) -> Floats:
        """[tokens, top_k, hidden]"""
        y = np.empty(self._shape, np.float32)
        size = c_size_t(y.nbytes)
        self._ggml.call("ggml_backend_tensor_get", self._y, _address(y), c_size_t(0), size)
        return y
