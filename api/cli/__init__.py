"""The `wholestep` command. Only the chosen command's module is imported, so it starts quickly."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from ..ir.errors import WholestepError
from ..version import __version__
from .commands import COMMANDS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="wholestep", description="Compiles whole PyTorch training steps."
    )
    parser.add_argument("--version", action="version", version=f"wholestep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, about, arguments) in COMMANDS.items():
        command = commands.add_parser(name, help=about.partition("\n")[0], description=about)
        for argument in arguments:
            command.add_argument(*argument.flags, **argument.settings)
    return parser


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"wholestep: note: {message}", file=sys.stderr)


def _parsed(argv: Sequence[str] | None) -> argparse.Namespace:
    """Parses the arguments. Unlike plain argparse, it takes input files after an option too."""
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and (not hasattr(arguments, "inputs") or any(x.startswith("-") for x in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.inputs = [*arguments.inputs, *rest]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parsed(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            module = importlib.import_module(f".{COMMANDS[arguments.command].module}", __name__)
            return getattr(module, arguments.command)(arguments) or 0
    except BrokenPipeError:  # As under `| head`. Python would complain again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (WholestepError, OSError) as error:
        print(f"wholestep: {error}", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:  # An install for running saved files lacks torch.
        package = (error.name or "").partition(".")[0]
        print(f"wholestep: {arguments.command} needs: pip install {package}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
