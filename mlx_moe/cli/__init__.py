"""The `mlx-moe` command."""

import argparse
import importlib
import sys

from mlx_moe import _engines

_OWN_COMMANDS = {
    "compare": "every engine and stock MLX on one expert layer",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx-moe", description="Fast quantized Mixture-of-Experts layers for MLX."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _OWN_COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # Each command parses its own flags.
    command = _parser().parse_args(argv[:1]).command
    try:
        _engines.current()
        status: int = importlib.import_module(f"mlx_moe.cli.{command}").main(argv[1:])
    except (ValueError, OSError, ImportError) as error:
        print(f"mlx-moe {command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return status
