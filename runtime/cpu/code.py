"""A compiled program as plain data, which can be stored."""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.graph import Graph
from ...lowering.cpu.machine import Machine
from ...lowering.fusion.kernels import Plan, Space

_ALIGNMENT = 64
_HEADER = struct.Struct("<QQ")


class Code(NamedTuple):
    steps: Sequence[tuple[str, int, Sequence[tuple[str, int, int]]]]
    """A function, its tasks and its parameters' places. All constants are one buffer."""
    scratch_bytes: int
    thread_scratch_bytes: int
    object_code: bytes
    constants: bytes

    def to_bytes(self) -> bytes:
        table = zlib.compress(json.dumps(self[:3]).encode(), 1)
        return b"".join([_HEADER.pack(len(table), len(self.object_code)), table, *self[3:]])

    @staticmethod
    def from_bytes(data: bytes) -> Code:
        table_size, object_size = _HEADER.unpack_from(data)
        start = _HEADER.size + table_size
        steps, scratch, per_thread = json.loads(zlib.decompress(data[_HEADER.size : start]))
        end = start + object_size
        return Code(steps, scratch, per_thread, bytes(data[start:end]), bytes(data[end:]))


def plan_of(graph: Graph) -> Plan:
    from ...lowering.cpu.pipeline import plan_for_cpu, prepare

    return plan_for_cpu(prepare(graph))


def generate(plan: Plan, machine: Machine) -> Code:
    from ...lowering.cpu.program import write_program
    from .llvm import compile_object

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
