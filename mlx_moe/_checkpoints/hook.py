"""One hook on the libraries' loaders, which serves `load`, `install` and the commands."""

import contextlib
import functools
import gc
import importlib.abc
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from mlx_moe._checkpoints import reading
from mlx_moe._checkpoints.libraries import MLX_LM, MLX_VLM, Library
from mlx_moe._checkpoints.locating import check_before_download
from mlx_moe._checkpoints.settling import settle
from mlx_moe._models.encoded import dequantize_encoded
from mlx_moe._models.patching import patch
from mlx_moe._models.share import wait_for_ranks
from mlx_moe._streaming.sizes import Budget, ExpertMemory, budget_of

_LIBRARIES = {f"{library.name}.utils": library for library in (MLX_LM, MLX_VLM)}

# The budget of each `install`, and of each command that is running. The last one counts.
_installs: list[Budget] = []
# Inside an outer loader, which will patch the model itself.
_is_nested = ContextVar("mlx_moe_is_nested", default=False)


def install(expert_memory: ExpertMemory = "auto") -> None:
    """From here on, mlx-lm's and mlx-vlm's loaders read what `load` does, and patch their models.

    It does not matter whether, or under what names, they have been imported. `expert_memory` is
    that of `load`, for each model.
    """
    budget = budget_of(expert_memory)
    _hook_libraries()
    _installs.append(budget)


def budget_for(expert_memory: ExpertMemory) -> Budget:
    """What a program leaves to "auto" follows `install`, and so a command's flag."""
    budget = budget_of(expert_memory)
    return _installs[-1] if budget == "auto" and _installs else budget


@contextlib.contextmanager
def installed(expert_memory: ExpertMemory = "auto") -> Iterator[None]:
    install(expert_memory)
    try:
        yield
    finally:
        _installs.pop()


@contextlib.contextmanager
def reading_only() -> Iterator[None]:
    """On this thread the loaders read every layout, and leave the patching to the caller."""
    _hook_libraries()
    token = _is_nested.set(True)
    try:
        yield
    finally:
        _is_nested.reset(token)


def _loader(library: Library, stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    is_outermost = not _is_nested.get()
    if is_outermost and not _installs:
        return stock(*arguments, **named)
    options = _by_name(stock, arguments, named)
    is_lazy, budget = bool(options.get("lazy")), _installs[-1] if is_outermost else None
    if stock.__name__ == "sharded_load" and isinstance(budget, int):
        raise ValueError(
            "expert_memory does not work with mlx-lm's own splitting over ranks. Use"
            " --expert-parallel, or mlx_moe.load_expert_parallel"
        )
    # mlx-vlm reports progress only as it reads the weights itself.
    reads_itself = budget == "auto" and options.get("progress_callback")
    settles = budget is not None and "lazy" in options and not reads_itself
    if settles:
        options["lazy"] = True
        arguments, named = (), options
    with reading_only():
        if stock.__name__ == "load_model":
            loaded = reading.load_model(library, stock, options)
        else:
            check_before_download(next(iter(options.values())), options.get("revision"))
            loaded = stock(*arguments, **named)
    if settles:
        settle(reading.model_in(loaded), budget, is_lazy=is_lazy)
    if is_outermost:
        # Tuning would read a lazy model's weights, before its caller has sharded them.
        tune = False if is_lazy else None
        print(patch(reading.model_in(loaded), tune=tune, dense=True).summary(), file=sys.stderr)
        if stock.__name__ == "sharded_load":
            wait_for_ranks()
    return loaded


def _by_name(function: Callable[..., Any], arguments: Any, named: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*arguments, **named)
    bound.apply_defaults()
    options = dict(bound.arguments)
    others = options.pop("kwargs", {})
    return {**options, **others}


def _dequantizer(stock: Callable[..., Any], model: Any) -> Any:
    return stock(dequantize_encoded(model))


def _forward(*arguments: Any, _mlx_moe_hook: Any = None, **named: Any) -> Any:
    return _mlx_moe_hook(*arguments, **named)


def _divert(utils: types.ModuleType, name: str, hook: Callable[..., Any]) -> None:
    """Changes the function itself, since programs hold references that no rebinding would reach."""
    if not hasattr(utils, name):
        return
    function = getattr(utils, name)
    if getattr(function, "__globals__", None) is not vars(utils):
        # A program has put its own wrapper in the function's place, and that holds the original.
        functions = filter(inspect.isfunction, gc.get_referrers(vars(utils)))
        if (function := next((f for f in functions if f.__code__.co_name == name), None)) is None:
            return
    stock = types.FunctionType(function.__code__, vars(utils), name, function.__defaults__)
    stock.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = inspect.signature(function)
    function.__kwdefaults__ = {"_mlx_moe_hook": functools.partial(hook, stock)}
    function.__code__, function.__defaults__ = _forward.__code__, None


def _hook(utils: types.ModuleType) -> None:
    for name in ("load_model", "load", "sharded_load"):
        _divert(utils, name, functools.partial(_loader, _LIBRARIES[utils.__name__]))
    _divert(utils, "dequantize_model", _dequantizer)


class _OnImport(importlib.abc.MetaPathFinder):
    """mlx-vlm takes seconds to import, so it is hooked only if the program does that."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _LIBRARIES else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_hook(module: types.ModuleType) -> None:
                execute(module)
                _hook(module)

            loader.exec_module = execute_and_hook
        return spec


@functools.cache
def _hook_libraries() -> None:
    sys.meta_path.insert(0, _OnImport())
    for name in _LIBRARIES.keys() & sys.modules.keys():
        _hook(sys.modules[name])
