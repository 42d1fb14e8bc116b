"""Call a saved program once, on arrays from files."""

from __future__ import annotations

import argparse
import warnings

import numpy as np

from ..ir.errors import WholestepWarning
from ..ir.types import TensorType
from .output import add_json_option, print_report, stage, table
from .programs import add_program_arguments, in_order, load_program, read_inputs

_SHOWN = 6


def _output_path(text: str) -> str:
    if not text.endswith((".npy", ".npz", ".safetensors")):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .npy, .npz or .safetensors")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=_output_path,
        help="a .npy, .npz or .safetensors file for the results",
    )
    parser.add_argument(
        "--save", metavar="FILE", help="write the program, with its state after the call, to FILE"
    )
    add_json_option(parser)


def run(arguments: argparse.Namespace) -> None:
    from ..artifacts import save
    from ..runtime.artifact.container import require_writable
    from .array_files import write_arrays

    for path in filter(None, (arguments.output, arguments.save)):
        require_writable(path)
    found = read_inputs(arguments.inputs)
    program = load_program(arguments)
    inputs = in_order(found, [entry.name for entry in program.arguments])
    with stage("running"):
        results = program.named_results(inputs)
    if arguments.output:
        write_arrays(arguments.output, results)
    if arguments.save:
        save(program, arguments.save)
    elif program.traced.graph.updates:
        warnings.warn(
            "the step's updates were not kept. --save FILE keeps them.",
            WholestepWarning,
            stacklevel=1,
        )
    first = {name: [str(x) for x in array.flat[:_SHOWN]] for name, array in results.items()}
    data = {
        "results": [
            {"name": name, "dtype": x.dtype.name, "shape": x.shape, "first": first[name]}
            for name, x in results.items()
        ],
        "output": arguments.output,
    }
    rows = [
        (
            name,
            TensorType(x.dtype, x.shape),
            " ".join(first[name] + ["..."] * (np.size(x) > _SHOWN)),
        )
        for name, x in results.items()
    ]
    print_report(arguments, data, table(rows))
