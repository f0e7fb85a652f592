"""Makes mlx-lm's trainer treat expert-parallel ranks as one model, not as copies of it."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx

from mlx_moe._checkpoints.locating import mlx_lm_module
from mlx_moe._models.layers import expert_layers


@contextlib.contextmanager
def in_step() -> Iterator[None]:
    """Every rank takes every batch, and trains only weights that all ranks hold.

    Their gradients are then equal, so the trainer's averaging changes nothing.
    """
    lora, trainer = mlx_lm_module("lora"), mlx_lm_module("tuner.trainer")
    stock = {name: getattr(lora, name) for name in ("train", "train_model", "load_adapters")}

    def whole_batches(*arguments: Any, **options: Any) -> Any:
        return trainer.iterate_batches(*arguments, **options | {"comm_group": None})

    def train_model(args: Any, model: Any, *arguments: Any) -> None:
        if args.fine_tune_type == "full":
            _refuse_to_lose_experts(model, args.resume_adapter_file)
            print("With --expert-parallel the experts are frozen, and other layers are trained.")
        stock["train_model"](args, model, *arguments)

    def train(model: Any, **options: Any) -> None:
        for layer in expert_layers(model):
            # Rank 0 saves what is trained, and holds only its share of these.
            for base in layer.leaves:
                base.freeze()
        stock["train"](model=model, iterate_batches=whole_batches, **options)

    def evaluate(**options: Any) -> Any:
        return trainer.evaluate(iterate_batches=whole_batches, **options)

    def load_adapters(model: Any, folder: str) -> Any:
        config = json.loads(Path(folder, "adapter_config.json").read_text())
        if config.get("fine_tune_type") != "full":
            return stock["load_adapters"](model, folder)
        # mlx-lm would compare the whole experts' shapes with this rank's.
        return model.load_weights(str(Path(folder, "adapters.safetensors")), strict=False)

    ours = dict(
        train=train, train_model=train_model, evaluate=evaluate, load_adapters=load_adapters
    )
    with mock.patch.multiple(lora, **ours):  # type: ignore[call-overload]
        yield


def _refuse_to_lose_experts(model: Any, file: str | None) -> None:
    paths = tuple(f"{layer.path}." for layer in expert_layers(model))
    if file is not None and any(str(name).startswith(paths) for name in mx.load(file)):
        raise ValueError(
            f"{file} holds fully trained experts, which --expert-parallel could not save again."
            " Resume it on one rank"
        )
