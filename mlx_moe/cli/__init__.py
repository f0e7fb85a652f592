"""The `mlx-moe` command."""

import argparse
import importlib
import sys

from mlx_moe import _engines

_OWN_COMMANDS = {
    "compare": "every engine and stock MLX on one expert layer",
    "tune": "time the candidate kernels on a model's layers, and cache the winners",
}
# With the module of mlx-lm that each one runs.
_MLX_LM_COMMANDS = {
    "generate": "generate",
    "chat": "chat",
    "serve": "server",
    "lora": "lora",
    "benchmark": "benchmark",
    "perplexity": "perplexity",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx-moe", description="Fast quantized Mixture-of-Experts layers for MLX."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _OWN_COMMANDS.items():
        commands.add_parser(name, help=summary)
    for name, module in _MLX_LM_COMMANDS.items():
        commands.add_parser(name, help=f"mlx_lm.{module}, with the model patched")
    return parser


def _run(command: str, argv: list[str]) -> int:
    _engines.current()
    if command in _MLX_LM_COMMANDS:
        from mlx_moe.cli import wrapped

        return wrapped.main(command, _MLX_LM_COMMANDS[command], argv)
    status: int = importlib.import_module(f"mlx_moe.cli.{command}").main(argv)
    return status


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # Each command parses its own flags.
    command = _parser().parse_args(argv[:1]).command
    try:
        return _run(command, argv[1:])
    except (ValueError, OSError, ImportError) as error:
        print(f"mlx-moe {command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
