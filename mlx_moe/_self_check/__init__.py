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
# Why kernels failed, by their names, which stand for their specifications and their source.
_failures: dict[frozenset[str], str] = {}
_warned: set[tuple[str, str]] = set()


def passes(op: str, path: Path, stream: Stream, arguments: Arguments, *, is_last: bool) -> bool:
    """Checks a call's kernels once. A failure warns, or raises if no other path is left."""
    with _lock:
        planned: _ext.Planned = getattr(_ext, f"plan_{op}")(path.engine, stream, *arguments)
        key = frozenset(kernel.name for kernel in planned.unchecked)
        if not key:
            return True
        if key not in _failures:
            try:
                trial.run(Sample(op, arguments, planned.plan), planned.unchecked, path, stream)
            except Exception as error:
                # A fault in the check itself must not cost the caller its result either.
                _failures[key] = str(error) if isinstance(error, RuntimeError) else repr(error)
            else:
                for kernel in planned.unchecked:
                    kernel.passed_check = True
                return True
        # Engines share most kernels, and one fault deserves one warning.
        is_news = (op, _failures[key]) not in _warned
        _warned.update([] if is_last else [(op, _failures[key])])

    message = f"mlx_moe: {op} failed its check on the {path.name} engine: {_failures[key]}"
    if is_last:
        raise RuntimeError(message)
    if is_news:
        warnings.warn(f"{message}. The next path takes over.", RuntimeWarning, stacklevel=5)
    return False
