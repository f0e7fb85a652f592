"""Runs one of mlx-lm's own commands, and patches each model as it loads."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import mlx.core as mx

from mlx_moe._checkpoints.hook import installed
from mlx_moe._checkpoints.locating import located, mlx_lm_module
from mlx_moe._checkpoints.parallel import load_expert_parallel
from mlx_moe._checkpoints.settling import reporting_caches
from mlx_moe._models.encoded import dequantize_encoded
from mlx_moe._models.patching import patch, status
from mlx_moe._models.share import wait_for_ranks
from mlx_moe._streaming.sizes import budget_of
from mlx_moe.cli.flags import add_expert_memory
from mlx_moe.cli.parallel_lora import in_step
from mlx_moe.cli.serving import ending_on_failure

Loader = Callable[..., tuple[Any, ...]]

_SPLITTING = ("generate", "chat", "serve", "lora", "benchmark", "perplexity")
# Under mlx.launch their ranks each load the whole model, and then average their results.
_AVERAGING = ("lora", "dwq")
# They would pass over a layer that is not a plain one of MLX's.
_CALIBRATING = ("awq", "gptq", "dynamic_quant")
# They train or save, for which the experts have to be in memory.
_CHANGING = ("lora", "fuse", "convert", "dwq", *_CALIBRATING)


def _parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"mlx-moe {command}", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False
    )
    parser.set_defaults(expert_parallel=False)
    own = parser.add_argument_group("options of mlx-moe")
    add_expert_memory(own)
    if command not in _SPLITTING:
        return parser
    own.add_argument(
        "--expert-parallel",
        action="store_true",
        help="under mlx.launch, give each rank only its share of the experts",
    )
    return parser


def _load_share(
    group: mx.distributed.Group,
    path: str,
    pipeline_group: Any = None,
    tensor_group: Any = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Takes the place of both `load` and `sharded_load`."""
    loaded = load_expert_parallel(path, group, **options)
    if group.rank() == 0:
        print(f"{status(loaded[0]).summary()}, over {group.size()} ranks", file=sys.stderr)
    # Ranks that sampled different tokens would sum unrelated results.
    seed = mx.distributed.all_sum(mx.random.randint(0, 2**16), group=group, stream=mx.cpu)
    mx.random.seed(int(seed))
    return loaded


def _splitting(group: mx.distributed.Group, load_whole: Loader) -> Loader:
    def load(path: str, *arguments: Any, **options: Any) -> tuple[Any, ...]:
        # mlx-lm loads a draft, and nothing else, by its path alone.
        is_draft = not arguments and not options
        return load_whole(path) if is_draft else _load_share(group, path, *arguments, **options)

    return load


def _after_loading(module: Any, step: Callable[[Any], object]) -> Any:
    load: Loader = module.load

    def load_and_step(*arguments: Any, **options: Any) -> tuple[Any, ...]:
        loaded = load(*arguments, **options)
        step(loaded[0])
        return loaded

    return mock.patch.object(module, "load", load_and_step)


def _for_calibration(model: Any) -> None:
    patch(dequantize_encoded(model), tune=False, dense=True)


def _refuse_changing(*_: Any, **__: Any) -> None:
    raise ValueError("experts that stay on disk cannot be trained or saved: drop --expert-memory")


def _split_experts(stack: contextlib.ExitStack, command: str, module: Any) -> None:
    group = mx.distributed.init()
    for name in vars(module).keys() & {"load", "sharded_load"}:
        loader = _splitting(group, getattr(module, name))
        stack.enter_context(mock.patch.object(module, name, loader))
    if command == "lora" and group.size() > 1:
        stack.enter_context(in_step())
    if group.rank() != 0:
        silence = stack.enter_context(open(os.devnull, "w"))  # noqa: SIM115
        stack.enter_context(contextlib.redirect_stdout(silence))


def main(command: str, module_name: str, argv: list[str]) -> int:
    parser = _parser(command)
    own, theirs = parser.parse_known_args(argv)
    module = mlx_lm_module(module_name)
    if {"-h", "--help"} & set(theirs):
        print(parser.format_help())
    else:
        _check(theirs, own.expert_parallel)

    budget = budget_of(own.expert_memory)
    if command in _CHANGING and budget == "auto":
        budget = None
    if command in _CHANGING and command != "lora" and budget is not None:
        _refuse_changing()

    with installed(budget), reporting_caches(), contextlib.ExitStack() as stack:
        if command == "lora" and budget is not None:
            # Testing an adapter works. A config file can ask for training, as the flag can.
            stack.enter_context(mock.patch.object(module, "train_model", _refuse_changing))
        if own.expert_parallel:
            _split_experts(stack, command, module)
        elif command in _AVERAGING:
            stack.enter_context(_after_loading(module, lambda _: wait_for_ranks()))
        elif command in _CALIBRATING:
            stack.enter_context(_after_loading(module, _for_calibration))
        if command == "serve":
            stack.enter_context(ending_on_failure(module))
        stack.enter_context(mock.patch.object(sys, "argv", [parser.prog, *theirs]))
        module.main()
    return 0


def _check(argv: list[str], expert_parallel: bool) -> None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--model")
    parser.add_argument("--pipeline", action="store_true")
    given = parser.parse_known_args(argv)[0]
    if expert_parallel and given.pipeline:
        raise ValueError("--expert-parallel and --pipeline each split the model: give only one")
    if given.model:
        located(given.model)
