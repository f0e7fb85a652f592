"""Between MLX's arrays and NumPy's."""

from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def to_numpy(array: Any) -> Array:
    """The same values in NumPy, which holds bfloat16's in float32."""
    if isinstance(array, mx.array) and array.dtype == mx.bfloat16:
        array = array.astype(mx.float32, stream=mx.cpu)
    return np.asarray(array)


def wide(array: Any) -> Array:
    return to_numpy(array).astype(np.float64)


def floats(array: Any, name: str) -> Array:
    """For an argument in whose place bytes would be codes, and not numbers."""
    values = to_numpy(array)
    if values.dtype == np.uint8:
        raise ValueError(f"{name} has type uint8, but needs to be floating point")
    return values


def rounded(values: Array, dtype: Any) -> Array:
    """The nearest values of an MLX or NumPy float type, ties to even, in float64."""
    name = str(dtype).rpartition(".")[2]
    if name != "bfloat16":
        return values.astype(name).astype(np.float64)
    fraction, exponent = np.frexp(values)
    result: Array = np.ldexp(np.rint(fraction * 256), exponent - 8)
    return result


def checked_ids(ids: Any, bound: int, expert_map: Any = None) -> Array:
    """The ids as int64, mapped, with -1 for each one outside [0, bound)."""
    if expert_map is not None:
        table = np.append(checked_ids(expert_map, bound), -1)
        mapped: Array = table[checked_ids(ids, len(table) - 1)]
        return mapped
    values = to_numpy(ids).astype(np.int64)
    return np.where((values >= 0) & (values < bound), values, -1)
