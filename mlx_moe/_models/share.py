"""The experts that one rank holds, and how its modules stay true to the whole layer.

An adapter is small, so every rank holds all of it, and uses its own experts' part. Training,
resuming and saving one then need to know nothing of ranks.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlx_moe._models.projections import base_of
from mlx_moe._models.swap import Module, Swapped, swap, with_children


@dataclass(frozen=True, eq=False)
class Share:
    group: mx.distributed.Group
    experts: range
    # Each of the whole layer's experts' place on this rank, or -1.
    expert_map: mx.array

    @property
    def rows(self) -> range:
        """A rank with no experts holds one that it never uses, so all ranks build one graph."""
        return self.experts or range(1)

    def of(self, array: mx.array) -> mx.array:
        """This rank's part of an array of the whole layer. Unlike a slice, it lets go of that."""
        if array.ndim == 0 or len(array) != self.expert_map.size:
            return array
        return array[mx.arange(self.rows.start, self.rows.stop)]

    def adopt(self, leaf: Module) -> None:
        if (base := base_of(leaf)) is None:
            return
        for module in (base, leaf):
            swap(module, PartialProjection if module is base else PartialAdapter)
            module._share = self
        for name, value in list(base.items()):
            base[name] = value


class PartialProjection(Swapped):
    _share: Share

    @property
    def num_experts(self) -> int:
        """LoRA sizes its matrices by this."""
        return self._share.expert_map.size

    def __setitem__(self: Module, name: str, value: Any) -> None:
        own = self._share.of(value) if isinstance(value, mx.array) else value
        self.stock_class.__setitem__(self, name, own)


class PartialAdapter(Swapped):
    def fuse(self: Module, *arguments: Any, **options: Any) -> Module:
        arrays = {name: self._share.of(self[name]) for name in ("lora_a", "lora_b")}
        return with_children(self, **arrays).fuse(*arguments, **options)


def with_summed_gradients(arrays: list[mx.array], group: mx.distributed.Group) -> list[mx.array]:
    """The same arrays. One collective sums all their gradients, so ranks cannot differ in order."""

    @mx.custom_function
    def same(*arrays: mx.array) -> Any:
        return arrays

    def summed(_: Any, cotangents: Any, __: Any) -> Any:
        parts = cotangents if isinstance(cotangents, tuple | list) else [cotangents]
        joined = mx.concatenate([part.flatten().astype(mx.float32) for part in parts])
        ends = list(itertools.accumulate(part.size for part in parts))[:-1]
        sums = mx.split(mx.distributed.all_sum(joined, group=group), ends)
        return tuple(s.reshape(p.shape).astype(p.dtype) for s, p in zip(sums, parts, strict=True))

    same.vjp(summed)
    results: Any = same(*arrays)
    return list(results)


def wait_for_ranks(group: mx.distributed.Group | None = None) -> None:
    """A rank that loads or tunes slowly would time out the others' first GPU collective."""
    mx.eval(mx.distributed.all_sum(mx.array(1), group=group, stream=mx.cpu))
