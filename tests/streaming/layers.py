"""A lone expert layer, both in memory and on disk."""

from dataclasses import dataclass

import mlx.core as mx
import numpy as np
from support import problems

import mlx_moe
from mlx_moe import _ext
from mlx_moe._weights import named_arrays, with_arrays

NAMES = ("gate", "up", "down")


@dataclass
class Layer:
    resident: dict
    file: object

    @classmethod
    def make(cls, rng, file, experts=12, width=64, hidden=128, **options):
        shapes = [(experts, hidden, width)] * 2 + [(experts, width, hidden)]
        resident = {
            name: problems.weights(rng, shape, **options)
            for name, shape in zip(NAMES, shapes, strict=True)
        }
        layer = cls(resident, file)
        mx.save_safetensors(str(file), layer.arrays)
        return layer

    @property
    def arrays(self):
        return {k: a for n, w in self.resident.items() for k, a in named_arrays(w, f"{n}.").items()}

    @property
    def experts(self):
        return len(self.resident["up"].weight)

    @property
    def expert_bytes(self):
        return sum(array.nbytes for array in self.arrays.values()) // self.experts

    def on_disk(self, places):
        store = _ext.Store()
        return self.add_to(store, store.arena(places * self.expert_bytes)), store

    def add_to(self, store, arena):
        lazy = mx.load(str(self.file))
        keys = [list(named_arrays(self.resident[name], f"{name}.")) for name in NAMES]
        stand_ins = arena.add_layer([[store.locate(lazy[key]) for key in own] for own in keys])
        return {
            name: with_arrays(self.resident[name], dict(zip(own, arrays, strict=True)), f"{name}.")
            for name, own, arrays in zip(NAMES, keys, stand_ins, strict=True)
        }

    def inputs(self, rng, tokens, top_k=3, dtype=mx.bfloat16):
        """Skewed, so that experts have every count of rows."""
        noise = rng.gumbel(size=(tokens, self.experts)) + np.linspace(0, 2, self.experts)
        ids = np.argsort(-noise)[:, :top_k].astype(np.int32)
        x = problems.normal(rng, tokens, self.resident["down"].weight.shape[1], dtype=dtype)
        return x, mx.array(ids), problems.normal(rng, tokens, top_k, dtype=mx.float32)

    def assert_same(self, streamed, *inputs, **options):
        got, expected = (
            mlx_moe.expert_mlp(*inputs, **weights, **options)
            for weights in (streamed, self.resident)
        )
        assert_same_bits(got, expected)


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert mx.isfinite(expected).all() and mx.any(expected != 0)
    assert bytes(mx.contiguous(got)) == bytes(mx.contiguous(expected))
