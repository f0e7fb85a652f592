"""The `mlx-moe` command."""

import argparse
import importlib.metadata
import sys
import textwrap

from mlx_moe import _engines, _ext

_OWN_COMMANDS = {
    "compare": "every engine and stock MLX on one expert layer",
    "tune": "time the candidate kernels on a model's layers, and cache the winners",
    "run": "any Python program, with the models that it loads patched",
}
# With the module of mlx-lm that each one runs.
_MLX_LM_COMMANDS = {
    "generate": "generate",
    "chat": "chat",
    "serve": "server",
    "lora": "lora",
    "benchmark": "benchmark",
    "perplexity": "perplexity",
    "cache_prompt": "cache_prompt",
    "evaluate": "evaluate",
    "fuse": "fuse",
    "convert": "convert",
    **{name: f"quant.{name}" for name in ("awq", "dwq", "dynamic_quant", "gptq")},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx-moe", description="Fast quantized Mixture-of-Experts layers for MLX."
    )
    version = importlib.metadata.version("mlx-moe-kernels")
    parser.add_argument("--version", action="version", version=f"mlx-moe {version}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _OWN_COMMANDS.items():
        commands.add_parser(name, help=summary)
    for name, module in _MLX_LM_COMMANDS.items():
        commands.add_parser(name, help=f"mlx_lm.{module}, with the model patched")
    return parser


def _run(command: str, argv: list[str]) -> int:
    _engines.current()
    # A bad MLX_MOE_THREADS would otherwise surface in the first product, on another thread.
    _ext.thread_count()
    if command in _MLX_LM_COMMANDS:
        from mlx_moe.cli import wrapped

        return wrapped.main(command, _MLX_LM_COMMANDS[command], argv)
    status: int = importlib.import_module(f"mlx_moe.cli.{command}").main(argv)
    return status


def _one_line(error: Exception) -> str:
    speaks_for_itself = isinstance(error, ValueError | OSError | ImportError)
    text = str(error) if speaks_for_itself else f"{type(error).__name__}: {error}"
    return textwrap.shorten(text, 500, placeholder=" ...", break_on_hyphens=False)


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # Each command parses its own flags.
    command = _parser().parse_args(argv[:1]).command
    try:
        return _run(command, argv[1:])
    except Exception as error:  # Bad files make other libraries raise errors of every class.
        if sys.flags.dev_mode:
            raise
        print(f"mlx-moe {command}: {_one_line(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
