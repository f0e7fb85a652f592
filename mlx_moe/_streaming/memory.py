"""How much memory a model may have on this machine."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx

from mlx_moe import _ext

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
# Metal's working set already leaves the system its share. The other limits do not.
_USABLE = 0.9
# Of what the other weights leave. The rest is for the KV cache, a prompt's activations and other
# programs: a cache that makes the system page is slower than a small one.
_CAUTIOUS = 0.6


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _container_limits() -> Iterator[int]:
    """Of this process's control group and those above it, in either version."""
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root = _CGROUPS / "memory" if controllers else _CGROUPS
        names = ["memory.limit_in_bytes"] if controllers else ["memory.max", "memory.high"]
        own = Path(group.lstrip("/"))
        texts = (_text(root / up / name).strip() for up in (own, *own.parents) for name in names)
        yield from (int(text) for text in texts if text.isdigit())


def _host() -> int:
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(_USABLE * min([installed, *_container_limits()]))


def room() -> int:
    """The most bytes of weights that fit beside MLX's other arrays."""
    limit = _host()
    if _ext.is_on_gpu(None):
        info = mx.device_info(mx.gpu)
        working_set = info.get("max_recommended_working_set_size")
        limit = int(working_set or _USABLE * int(info["total_memory"]))
    return limit - mx.get_active_memory()


def cautious_budget(other_weights: int) -> int:
    """Unlike `room`, it also yields to what other programs hold now, where the system says."""
    free = [int(kb) << 10 for kb in re.findall(r"MemAvailable:\s*(\d+)", _text(_PROC / "meminfo"))]
    return int(_CAUTIOUS * (min(room(), _host(), *free) - other_weights))
