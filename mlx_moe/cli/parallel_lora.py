"""Makes mlx-lm's trainer treat expert-parallel ranks as one model, not as copies of it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from mlx_moe._models.checkpoints import mlx_lm_module
from mlx_moe._models.experts import projection_names
from mlx_moe._models.layers import expert_layers


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    """Every rank takes every batch, and trains only weights that all ranks hold.

    Their gradients are then equal, so the trainer's averaging changes nothing.
    """
    lora, trainer = mlx_lm_module("lora"), mlx_lm_module("tuner.trainer")
    train = lora.train

    def whole_batches(*arguments: Any, **options: Any) -> Any:
        return trainer.iterate_batches(*arguments, **options | {"comm_group": None})

    def train_shared_weights(model: Any, **options: Any) -> None:
        for layer in expert_layers(model):
            # Rank 0 saves the adapter, and would save only its own experts' part.
            names = projection_names(layer.module)
            layer.module.update_modules(dict(zip(names, layer.leaves, strict=True)))
            layer.module.freeze()
        print("With --expert-parallel the experts are frozen, and the other layers are trained.")
        train(model=model, iterate_batches=whole_batches, **options)

    def evaluate(**options: Any) -> Any:
        return trainer.evaluate(iterate_batches=whole_batches, **options)

    with mock.patch.multiple(lora, train=train_shared_weights, evaluate=evaluate):
        yield
