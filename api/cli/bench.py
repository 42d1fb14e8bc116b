"""Time a saved program: loading, the first call, and later calls.

Without input files, it is called on made-up arrays of the traced shapes. The file is not changed.
"""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np

from ..ir.graph import Role
from ..ir.types import Array, TensorType, kind
from .options import whole_number
from .output import add_json_option, print_report, stage, table
from .programs import add_program_arguments, in_order, load_program, read_inputs

_SECONDS, _LEAST_CALLS = 2.0, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program_arguments(parser)
    parser.add_argument(
        "--calls", type=whole_number(1), help=f"default: as many as take {_SECONDS:.0f} s"
    )
    add_json_option(parser)


def _made_up(type: TensorType) -> Array:
    """An input to time the program on. Integers are ones, which are valid indices and masks."""
    if kind(type.dtype) in "fc":
        return np.asarray(np.random.default_rng(0).random(type.shape), type.dtype)
    return np.ones(type.shape, type.dtype)


def run(arguments: argparse.Namespace) -> None:
    found = read_inputs(arguments.inputs)
    start = time.perf_counter()
    program = load_program(arguments)
    loading = time.perf_counter() - start
    if arguments.inputs:
        inputs = in_order(found, [entry.name for entry in program.arguments])
    else:
        inputs = [_made_up(x.type) for x in program.traced.graph.inputs_of(Role.ARGUMENT)]

    def seconds() -> float:
        start = time.perf_counter()
        program.named_results(inputs)
        return time.perf_counter() - start

    with stage("timing"):
        first, times, end = seconds(), list[float](), time.perf_counter() + _SECONDS
        while len(times) < (arguments.calls or _LEAST_CALLS) or (
            arguments.calls is None and time.perf_counter() < end
        ):
            times.append(seconds())
    milliseconds = {
        "load_ms": loading * 1e3,
        "first_call_ms": first * 1e3,
        "median_ms": statistics.median(times) * 1e3,
        "fastest_ms": min(times) * 1e3,
        "slowest_ms": max(times) * 1e3,
    }
    about = {"device": program.device.name, "calls": len(times)}
    rows = [(name[:-3].replace("_", " "), f"{x:.3f} ms") for name, x in milliseconds.items()]
    print_report(arguments, about | milliseconds, table([*about.items(), *rows]))
