"""What `run` and `bench` share: a saved program, and files with its arguments."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..ir.errors import WholestepError
from ..ir.types import Array
from .options import add_device_option
from .output import stage

if TYPE_CHECKING:
    from ..runtime.artifact.program import LoadedProgram


def add_program_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a .wstep file")
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="[NAME=]INPUT",
        help=".npy files in the order of the arguments, or by name; or .npz or safetensors files "
        "whose arrays have the arguments' names",
    )
    add_device_option(parser)
    parser.add_argument(
        "--no-native",
        dest="native",
        action="store_false",
        help="run none of the file's stored code, and compile its IR",
    )


def load_program(arguments: argparse.Namespace) -> LoadedProgram:
    from ..artifacts import load

    with stage(f"loading {arguments.file}"):
        return load(arguments.file, arguments.device, arguments.native)


def read_inputs(inputs: Sequence[str]) -> list[tuple[str, str, Array]]:
    """The file, the name and the contents of each array. One that goes by position has no name."""
    from .array_files import read_arrays

    found = []
    for text in inputs:
        name, _, path = (
            ("", "", text) if os.path.exists(text) or "=" not in text else text.partition("=")
        )
        arrays = read_arrays(path)
        if name and len(arrays) != 1:
            raise WholestepError(
                f"{text} names one argument, but {path} holds {len(arrays)} arrays."
            )
        if list(arrays) == [f"arr_{index}" for index in range(len(arrays))]:  # numpy.savez(x, y)
            found += [(path, name, array) for array in arrays.values()]
        else:
            found += [(path, name or key, array) for key, array in arrays.items()]
    return found


def in_order(found: Sequence[tuple[str, str, Array]], names: Sequence[str]) -> list[Array]:
    """One array for each of the program's tensor arguments."""
    takes = f"The program takes {', '.join(names) or 'no arrays'}."
    given: dict[str, Array] = {}
    for path, name, array in sorted(found, key=lambda entry: not entry[1]):
        name = name or next((x for x in names if x not in given), "")
        if name in given or name not in names:
            problem = (
                f"{name!r} again"
                if name in given
                else f"the unknown {name!r}"
                if name
                else "an array too many"
            )
            raise WholestepError(f"{path} gives {problem}. {takes}")
        given[name] = array
    if missing := [name for name in names if name not in given]:
        raise WholestepError(f"no array was given for {', '.join(missing)}. {takes}")
    return [given[name] for name in names]
