"""How the scheduler calls a kernel: `kernel(pointers, task, scratch)`, once for each task."""

from __future__ import annotations

from typing import NamedTuple

from .builder import Function, Module, Register


class Written(NamedTuple):
    tasks: int
    scratch_bytes: int = 0
    """For each thread."""


class Entry(NamedTuple):
    f: Function
    pointers: list[Register]
    task: Register
    scratch: Register


def begin_kernel(module: Module, name: str, parameter_count: int) -> Entry:
    f = module.function(name, ["ptr", "i64", "ptr"])
    table, task, scratch = f.parameters
    return Entry(f, [table.at(n, "ptr").load("ptr") for n in range(parameter_count)], task, scratch)


def share_of(task: Register, units: int, tasks: int) -> tuple[Register, Register]:
    """Where this task's units start and stop."""
    return (task * units) // tasks, ((task + 1) * units) // tasks
