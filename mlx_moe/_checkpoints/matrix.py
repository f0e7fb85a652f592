"""A quantized matrix of a checkpoint: as it is stored, and as the kernels take it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx

from mlx_moe._checkpoints.files import CheckpointError, Tensor
from mlx_moe._weights import ExpertWeights

CONVERT = "Use the unquantized checkpoint, or one that mlx_lm.convert made of it"


@dataclass(frozen=True)
class Stored:
    """The tensors of one matrix, or of a stack of them, by the ends of their names."""

    # What an unquantized checkpoint calls the matrix.
    name: str
    tensors: dict[str, Tensor]
    # All of the checkpoint's arrays, none of them read yet.
    arrays: dict[str, mx.array]
    # The checkpoint's quantization config.
    settings: dict[str, Any]

    def __contains__(self, part: str) -> bool:
        return part in self.tensors

    def __getitem__(self, part: str) -> mx.array:
        if part not in self.tensors:
            raise CheckpointError(f"{self.name} has no {part}. Download the model again")
        return self.arrays[self.tensors[part].name]

    def dtype(self, part: str) -> str | None:
        return self.tensors[part].dtype if part in self else None

    def shaped(self, part: str, *shape: int) -> mx.array:
        if self[part].shape != shape:
            raise self.misshapen(part, shape)
        return self[part]

    def misshapen(self, part: str, needed: object) -> CheckpointError:
        tensor = self.tensors[part]
        return CheckpointError(
            f"{tensor.name} has shape {tensor.shape}, but needs {needed}. Download the model again"
        )

    def unreadable(self, what: str) -> CheckpointError:
        return CheckpointError(f"{self.name} has {what}, which cannot be read exactly. {CONVERT}")


@dataclass(frozen=True)
class Matrix:
    """`weights` is lazy, and holds the stored codes in MLX's arrangement."""

    weights: ExpertWeights
    # The tensors that it is made from, by the field of `weights` that each becomes.
    tensors: dict[str, Tensor]
    # The codes' bytes are in the file just as the kernels read them, row after row.
    is_verbatim: bool = True
    # The checkpoint has the transpose of `weights`.
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        """[..., N, K]"""
        *rows, words = self.weights.weight.shape
        return (*rows, words * 8 * self.weights.weight.itemsize // (self.weights.bits or 8))

    @property
    def rows(self) -> int:
        return math.prod(self.weights.weight.shape[:-1])

    @property
    def can_transpose(self) -> bool:
        return self.weights.block is not None and len(self.shape) == 3

    def transposed(self) -> "Matrix":
        own = self.weights
        assert own.block is not None
        codes, scales = own.weight.swapaxes(-1, -2), own.scales.swapaxes(-1, -2)
        weights = replace(own, weight=codes, scales=scales, block=own.block[::-1])
        return replace(self, weights=weights, is_verbatim=False, is_transposed=True)
