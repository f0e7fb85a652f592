"""The flag that every command which loads a model has."""

import argparse


def add_expert_memory(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--expert-memory",
        default="auto",
        metavar="SIZE",
        help="leave the experts on disk, with a cache of this size, such as 8G. By default only if"
        " the model does not fit in memory; with 'none', never",
    )
