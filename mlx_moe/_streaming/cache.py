"""What a model's expert cache has done."""

from dataclasses import dataclass
from typing import Any

from mlx_moe import _ext
from mlx_moe._streaming.sizes import size_text


@dataclass(frozen=True)
class CacheReport:
    """Each call of a layer counts a hit or a miss for each distinct expert that it uses."""

    budget: int
    resident_bytes: int
    hits: int
    misses: int
    bytes_read: int

    @property
    def hit_rate(self) -> float:
        return self.hits / max(1, self.hits + self.misses)

    def __str__(self) -> str:
        return (
            f"mlx_moe: expert cache of {size_text(self.budget)}: {self.hit_rate:.1%} hits,"
            f" {size_text(self.bytes_read)} read"
        )


@dataclass(frozen=True)
class Cache:
    budget: int
    store: _ext.Store

    def report(self) -> CacheReport:
        store = self.store
        counts = store.resident_bytes, store.hits, store.misses, store.bytes_read
        return CacheReport(self.budget, *counts)

    def __deepcopy__(self, memo: Any) -> "Cache":
        """A model's copy has the same stand-ins, and so the same cache."""
        return self
