"""Tries each Metal kernel on small problems before it is trusted with a real one.

Compile errors, thread limits and NAX's results can all differ from one pipeline to the next, on
GPUs and compilers that this code has never met.
"""

import threading
import warnings

from mlx_moe import _ext
from mlx_moe._engines import Path, Stream
from mlx_moe._self_check import trial
from mlx_moe._self_check.sample import Arguments, Sample

# A thread that finds a check under way waits for its verdict.
_lock = threading.Lock()
# A kernel's name stands for its specification and its source. A simulated one proves nothing else.
_passed: set[tuple[str, bool]] = set()
_failures: dict[frozenset[tuple[str, bool]], str] = {}
_warned: set[tuple[str, str]] = set()


def passes(op: str, path: Path, stream: Stream, arguments: Arguments, *, is_last: bool) -> bool:
    """Checks a call's kernels once. A failure warns, or raises if no other path is left."""
    with _lock:
        planned: _ext.Planned = getattr(_ext, f"plan_{op}")(path.engine, stream, *arguments)
        kernels = {(kernel.name, path.simulated): kernel for kernel in planned.unchecked}
        key = frozenset(kernels.keys() - _passed)
        if key and key not in _failures:
            try:
                trial.run(
                    Sample(op, arguments, planned.plan), {name for name, _ in key}, path, stream
                )
            except Exception as error:
                # A fault in the check itself must not cost the caller its result either.
                _failures[key] = str(error) if isinstance(error, RuntimeError) else repr(error)
        if key not in _failures:
            _passed.update(key)
            for kernel in kernels.values():
                kernel.passed_check = True
            return True
        # Engines share most kernels, and one fault deserves one warning.
        is_news = (op, _failures[key]) not in _warned
        _warned.update([] if is_last else [(op, _failures[key])])

    message = f"mlx_moe: {op} failed its check on the {path.name} engine: {_failures[key]}"
    if is_last:
        raise RuntimeError(message) from None
    if is_news:
        warnings.warn(f"{message}. The next path takes over.", RuntimeWarning, stacklevel=5)
    return False
