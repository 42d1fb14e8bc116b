"""The `wholestep` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from . import __version__
from .ir.errors import WholestepError


def _step_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 2")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wholestep", description="Compiles whole PyTorch training steps."
    )
    parser.add_argument("--version", action="version", version=f"wholestep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "train a small language model eagerly and compiled, and compare the two"
    demo = commands.add_parser("demo", help=about, description=about)
    demo.add_argument("--steps", type=_step_count, default=300, help="default: %(default)s")
    demo.add_argument("--device", help="default: BURN_DEVICE, or else the first that is enabled")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        from .demo import run_demo  # Not before the arguments are known to be good: it loads torch.

        run_demo(arguments.steps, arguments.device)
    except WholestepError as error:
        print(f"wholestep: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
