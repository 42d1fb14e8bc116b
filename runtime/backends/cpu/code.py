"""A compiled program as plain data, which can be stored."""

from __future__ import annotations

import itertools
import json
import struct
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir.graph import Graph
from ....ir.passes.partition import host_calls
from ....ir.patterns import nested_nodes
from ....ir.source import built_at
from ....lowering.cpu.machine import Machine
from ....lowering.fusion.kernels import Job, Plan, Space
from ....lowering.ranges.ops import RANGE_OPS, UnservedError
from .llvm import compile_object, compiling, host_machine, named_machine

_ALIGNMENT = 64
_HEADER = struct.Struct("<Q")


class Code(NamedTuple):
    instruction_set: str | None
    threads: int
    """How many its tasks and blocks were sized for. It runs on any number."""
    steps: Sequence[tuple[str, int, Sequence[tuple[str, int, int]]]]
    """A function, its tasks and its parameters' places. All constants are one buffer."""
    setup: Sequence[tuple[str, int, Sequence[tuple[str, int, int]]]]
    jobs: Sequence[Job]
    scratch_bytes: int
    thread_scratch_bytes: int
    most_tasks: int
    objects: Sequence[bytes]
    """An object file for each unit."""
    constants: bytes
    host_calls: Sequence[bytes] = ()
    """XLA's code for each host call."""


_TABLE_FIELDS = Code._fields.index("objects")


def to_bytes(codes: Sequence[Code]) -> bytes:
    """The codes are of one plan, for different numbers of threads. Equal parts are stored once."""
    parts: dict[bytes, int] = {}
    rows = []
    for code in codes:
        groups = code.objects, [code.constants], code.host_calls
        numbers = [[parts.setdefault(x, len(parts)) for x in group] for group in groups]
        rows.append([code[:_TABLE_FIELDS], numbers])
    table = zlib.compress(json.dumps([rows, [*map(len, parts)]]).encode(), 1)
    return b"".join([_HEADER.pack(len(table)), table, *parts])


def from_bytes(data: bytes) -> list[Code]:
    start = _HEADER.size + _HEADER.unpack_from(data)[0]
    rows, sizes = json.loads(zlib.decompress(data[_HEADER.size : start]))
    spans = itertools.pairwise(itertools.accumulate(sizes, initial=start))
    parts, codes = [bytes(data[a:b]) for a, b in spans], []
    for fields, numbers in rows:
        objects, (constants,), host_calls = ([parts[n] for n in group] for group in numbers)
        code = Code._make([*fields, objects, constants, host_calls])
        codes.append(code._replace(jobs=[*map(Job._make, code.jobs)]))
    return codes


def prepared(graph: Graph, machine: Machine, spare: float | None = None) -> Graph:
    from ....lowering.cpu.pipeline import prepare  # Stored code loads without the generator.

    ready = prepare(graph, machine, spare)
    for call in host_calls(ready):
        if any(node.op in RANGE_OPS for node in nested_nodes(call.attrs["graph"])):
            with built_at(call.source):
                raise UnservedError(f"XLA runs {call.attrs['target']}")
    return ready


def plan_of(graph: Graph, code: Code, spare: float | None) -> Plan:
    """The one that `code` was generated from."""
    from ....lowering.cpu.pipeline import plan_for_cpu

    machine = named_machine(code.instruction_set) if code.instruction_set else host_machine()
    return plan_for_cpu(prepared(graph, machine, spare), machine, spare)


def generate(
    plan: Plan,
    machine: Machine,
    compile: Callable[[str, str | None], bytes] = compile_object,
) -> Code:
    from ....lowering.cpu.program import write_program

    with compiling(lambda unit: compile(unit, machine.instruction_set)) as workers:
        program = write_program(plan, machine, workers.add)
    constants, starts = bytearray(), []
    for array in plan.constants:
        starts.append(len(constants))
        constants += array.tobytes() + bytes(-array.nbytes % _ALIGNMENT)
    steps = []
    for step, (name, tasks) in zip((*plan.steps, *plan.setup), program.kernels, strict=True):
        places = [
            (space.value, 0, starts[number] + offset)
            if space is Space.CONSTANT
            else (space.value, number, offset)
            for space, number, offset in step.places
        ]
        steps.append((name, tasks, places))
    needs = plan.scratch_bytes, program.thread_scratch_bytes, program.most_tasks
    made_for = machine.instruction_set, machine.threads
    work = steps[: len(plan.steps)], steps[len(plan.steps) :], plan.jobs
    return Code._make([*made_for, *work, *needs, workers.objects(), bytes(constants), ()])
