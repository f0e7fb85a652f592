"""Evaluates an op in memory that is known to hold garbage, so that an unwritten element shows."""

import mlx.core as mx
import numpy as np

from mlx_moe.reference import to_numpy

# NaN in every float type, then a large finite value in each. As ids, -1 and one out of range.
POISONS = (0xFF, 0x5A)


def _fill_cache(sizes, byte, stream):
    mx.synchronize(mx.default_stream(stream))
    mx.clear_cache()
    poison = [
        mx.contiguous(mx.full((-(-size // 8), 8), byte, mx.uint8, stream=stream), stream=stream)
        for size in sizes
        for _ in range(3 if size < 2**28 else 1)
    ]
    mx.eval(poison)
    mx.synchronize(mx.default_stream(stream))
    wanted = sum(array.nbytes for array in poison if array.nbytes > 8)
    del poison
    assert mx.get_cache_memory() >= wanted, "the allocator did not keep the poison"


def poisoned(build, engine, scratch=()):
    """`build()` gives an array or a tuple of them, from evaluated inputs. Returns NumPy's form.

    It runs once per poison, and both runs must agree bit for bit. `scratch` lists the sizes in
    bytes of arrays in between.
    """
    runs = []
    limit = mx.set_cache_limit(2**36)
    try:
        # The simulator knows which bytes were written, so once is enough there.
        for byte in POISONS[: 1 if engine.is_simulated else 2]:
            built = build()
            arrays = [built] if isinstance(built, mx.array) else list(built)
            sizes = [size for size in (*(array.nbytes for array in arrays), *scratch) if size]
            _fill_cache(sizes, byte, mx.Device(engine.stream))
            mx.eval(arrays)
            runs.append([np.array(to_numpy(array)) for array in arrays])
    finally:
        mx.set_cache_limit(limit)
    for first, last in zip(runs[0], runs[-1], strict=True):
        assert first.tobytes() == last.tobytes(), "two runs differ"
    return runs[0][0] if isinstance(built, mx.array) else runs[0]
