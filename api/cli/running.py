"""The commands that call a saved program on arrays from files: `run` and `bench`."""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Sequence

import numpy as np

import wholestep as ws

from ..ir.errors import WholestepError
from ..ir.graph import Role
from ..ir.types import Array, TensorType, kind
from ..runtime.artifact.container import require_writable
from ..runtime.artifact.program import LoadedProgram
from .array_files import read_arrays, write_arrays
from .commands import BENCH_SECONDS
from .output import print_report, stage, table, warn

_ELEMENTS_SHOWN = 6
_LEAST_CALLS = 3


def run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.output, arguments.save)):
        require_writable(path)
    found = _read_inputs(arguments.inputs)
    program = _load_program(arguments)
    inputs = _in_order(found, program)
    with stage("running"):
        results = program.named_results(inputs)
    if arguments.output:
        write_arrays(arguments.output, results)
    if arguments.save:
        ws.save(program, arguments.save)
    elif program.traced.graph.updates:
        warn("the step's updates were not kept. --save FILE keeps them.")
    described, rows = [], []
    for name, x in results.items():
        first = [str(element) for element in x.flat[:_ELEMENTS_SHOWN]]
        described.append({"name": name, "dtype": x.dtype.name, "shape": x.shape, "first": first})
        more = ["..."] * (x.size > _ELEMENTS_SHOWN)
        rows.append((name, TensorType(x.dtype, x.shape), " ".join(first + more)))
    print_report(arguments, {"results": described, "output": arguments.output}, table(rows))


def bench(arguments: argparse.Namespace) -> None:
    found = _read_inputs(arguments.inputs)
    start = time.perf_counter()
    program = _load_program(arguments)
    loading = time.perf_counter() - start
    if arguments.inputs:
        inputs = _in_order(found, program)
    else:
        inputs = [_made_up(x.type) for x in program.traced.graph.inputs_of(Role.ARGUMENT)]

    def seconds() -> float:
        start = time.perf_counter()
        program.named_results(inputs)
        return time.perf_counter() - start

    with stage("timing"):
        first, times, end = seconds(), list[float](), time.perf_counter() + BENCH_SECONDS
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


def _made_up(type: TensorType) -> Array:
    """An input to time the program on. Integers are ones, which are valid indices and masks."""
    if kind(type.dtype) in "fc":
        return np.asarray(np.random.default_rng(0).random(type.shape), type.dtype)
    return np.ones(type.shape, type.dtype)


def _load_program(arguments: argparse.Namespace) -> LoadedProgram:
    with stage(f"loading {arguments.file}"):
        return ws.load(arguments.file, arguments.device, arguments.native)


def _read_inputs(inputs: Sequence[str]) -> list[tuple[str, str, Array]]:
    """The file, the name and the contents of each array. One that goes by position has no name."""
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


def _in_order(found: Sequence[tuple[str, str, Array]], program: LoadedProgram) -> list[Array]:
    """One array for each of the program's tensor arguments."""
    names = [entry.name for entry in program.arguments]
    takes = f"The program takes {', '.join(names) or 'no arrays'}."
    given: dict[str, Array] = {}
    for path, name, array in sorted(found, key=lambda entry: not entry[1]):
        name = name or next((x for x in names if x not in given), "")
        if name in given:
            raise WholestepError(f"{path} gives {name!r} again. {takes}")
        if name not in names:
            problem = f"the unknown {name!r}" if name else "an array too many"
            raise WholestepError(f"{path} gives {problem}. {takes}")
        given[name] = array
    if missing := [name for name in names if name not in given]:
        raise WholestepError(f"no array was given for {', '.join(missing)}. {takes}")
    return [given[name] for name in names]
