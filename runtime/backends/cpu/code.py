"""A compiled program as plain data, which can be stored."""

from __future__ import annotations

import itertools
import json
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ....ir.graph import Graph
from ....lowering.cpu.machine import Machine
from ....lowering.fusion.kernels import Plan, Space
from .llvm import compile_object, host_machine

_ALIGNMENT = 64
_HEADER = struct.Struct("<Q")


class Code(NamedTuple):
    steps: Sequence[tuple[str, int, Sequence[tuple[str, int, int]]]]
    """A function, its tasks and its parameters' places. All constants are one buffer."""
    scratch_bytes: int
    thread_scratch_bytes: int
    object_code: bytes
    constants: bytes
    host_calls: Sequence[bytes] = ()
    """XLA's code for each host call."""

    def to_bytes(self) -> bytes:
        parts = [self.object_code, self.constants, *self.host_calls]
        table = zlib.compress(json.dumps([*self[:3], [*map(len, parts)]]).encode(), 1)
        return b"".join([_HEADER.pack(len(table)), table, *parts])

    @staticmethod
    def from_bytes(data: bytes) -> Code:
        start = _HEADER.size + _HEADER.unpack_from(data)[0]
        steps, scratch, per_thread, sizes = json.loads(zlib.decompress(data[_HEADER.size : start]))
        spans = itertools.pairwise(itertools.accumulate(sizes, initial=start))
        object_code, constants, *host_calls = (bytes(data[a:b]) for a, b in spans)
        return Code(steps, scratch, per_thread, object_code, constants, host_calls)


def prepared(graph: Graph) -> Graph:
    from ....lowering.cpu.pipeline import prepare  # Stored code loads without the generator.

    return prepare(graph, host_machine().has_half)


def plan_of(graph: Graph) -> Plan:
    from ....lowering.cpu.pipeline import plan_for_cpu

    return plan_for_cpu(prepared(graph))


def generate(plan: Plan, machine: Machine) -> Code:
    from ....lowering.cpu.program import write_program

    program, constants, starts = write_program(plan, machine), bytearray(), []
    for array in plan.constants:
        starts.append(len(constants))
        constants += array.tobytes() + bytes(-array.nbytes % _ALIGNMENT)
    steps = []
    for step, (name, tasks) in zip(plan.steps, program.kernels, strict=True):
        places = [
            (space.value, 0, starts[number] + offset)
            if space is Space.CONSTANT
            else (space.value, number, offset)
            for space, number, offset in step.places
        ]
        steps.append((name, tasks, places))
    object_code = compile_object(program.text)
    return Code(
        steps, plan.scratch_bytes, program.thread_scratch_bytes, object_code, bytes(constants)
    )
