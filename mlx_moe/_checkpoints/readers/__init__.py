"""One reader for each layout. A reader gives None for a matrix that is in another."""

from collections.abc import Callable

from mlx_moe._checkpoints.matrix import Matrix, Stored
from mlx_moe._checkpoints.readers import awq, compressed, fp4, fp8, gptq, native

READERS: list[Callable[[Stored], Matrix | None]] = [
    native.read,
    awq.read,
    gptq.read,
    fp8.read,
    fp4.read,
    compressed.read,
]
