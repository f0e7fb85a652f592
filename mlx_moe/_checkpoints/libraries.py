"""What differs between mlx-lm and mlx-vlm: how a config becomes an empty model."""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mlx_moe._checkpoints.placement import Arrays
from mlx_moe._models.swap import Module

Config = dict[str, Any]


class Library:
    name: str
    # The files that hold the weights.
    pattern: str

    @property
    def utils(self) -> Any:
        return importlib.import_module(f"{self.name}.utils")

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.name) is not None

    def config(self, folder: Path, options: dict[str, Any]) -> Config:
        return dict(self.utils.load_config(folder) | (options.get("model_config") or {}))

    def build(
        self, folder: Path, config: Config, options: dict[str, Any]
    ) -> tuple[Module, Callable[[Arrays], Arrays]]:
        """The unquantized model, and what arranges a checkpoint's weights for it."""
        raise NotImplementedError

    def finish(self, model: Module, config: Config, weights: Arrays, strict: bool) -> Any:
        """Gives what the library's `load_model` would."""
        raise NotImplementedError


class MlxLm(Library):
    name, pattern = "mlx_lm", "model*.safetensors"

    def has(self, config: Config) -> bool:
        try:
            return bool(config.get("model_file") or self.utils._get_classes(config))
        except (ValueError, KeyError):
            return False

    def build(
        self, folder: Path, config: Config, options: dict[str, Any]
    ) -> tuple[Module, Callable[[Arrays], Arrays]]:
        kind, arguments = options["get_model_classes"](config=config)
        model = kind(arguments.from_dict(config))
        return model, getattr(model, "sanitize", dict)

    def finish(self, model: Module, config: Config, weights: Arrays, strict: bool) -> Any:
        model.load_weights(list(weights.items()), strict=strict)
        model.eval()
        return model, config


class MlxVlm(Library):
    name, pattern = "mlx_vlm", "*.safetensors"

    def build(
        self, folder: Path, config: Config, options: dict[str, Any]
    ) -> tuple[Module, Callable[[Arrays], Arrays]]:
        utils = self.utils
        family, _ = utils.get_model_and_args(config=config)
        config.setdefault("text_config", config.pop("llm_config", {}))
        config = {"vision_config": {}, "audio_config": {}} | config
        parts = ["text", "vision", "perceiver", "projector", "audio"]
        arguments = family.ModelConfig.from_dict(config)
        arguments = utils.update_module_configs(arguments, family, config, parts)
        arguments = utils.apply_generation_config_defaults(arguments, config)
        if hasattr(arguments, "model_path"):
            arguments.model_path = str(folder)
        model = family.Model(arguments)
        model.model_path = folder

        def sanitize(weights: Arrays) -> Arrays:
            weights = utils.sanitize_weights(model, weights)
            for kind, part in (("Vision", "vision"), ("Language", "text"), ("Audio", "audio")):
                if hasattr(family, f"{kind}Model") and hasattr(arguments, f"{part}_config"):
                    own = getattr(arguments, f"{part}_config")
                    weights = utils.sanitize_weights(getattr(family, f"{kind}Model"), weights, own)
            return dict(weights)

        return model, sanitize

    def finish(self, model: Module, config: Config, weights: Arrays, strict: bool) -> Any:
        # A text-only export of a vision model has no tower.
        self.utils._drop_modules_without_weights(model, weights)
        model.load_weights(list(weights.items()), strict=strict)
        model.eval()
        return model


MLX_LM, MLX_VLM = MlxLm(), MlxVlm()
