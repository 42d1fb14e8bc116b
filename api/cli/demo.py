"""Train a small language model eagerly and compiled, and compare the two."""

from __future__ import annotations

import argparse

from .options import add_device_option, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=whole_number(2), default=300, help="default: %(default)s")
    add_device_option(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..demo import run_demo

    run_demo(arguments.steps, arguments.device)
