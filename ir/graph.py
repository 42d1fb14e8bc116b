"""A whole program: inputs, pure ops, and the three things that leave it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from .errors import CheckFailedError, IndexOutOfRangeError
from .printer import format_nodes
from .source import Source
from .value import Value, ancestors


class Role(StrEnum):
    ARGUMENT = "argument"
    """A tensor that may be another one on every call."""
    STATE = "state"
    """A tensor that stays at one address from call to call. Only state can be updated."""
    NUMBER = "number"
    """A Python number, such as a learning rate: a 0-d float64 or int64."""


@dataclass(frozen=True)
class Input:
    value: Value
    role: Role
    name: str


@dataclass(frozen=True)
class Check:
    """The call raises, and updates nothing, unless the 0-d `passed` is true."""

    passed: Value
    message: str
    about_index: bool = False
    source: Source | None = None
    is_branch: bool = False
    """Whether it stands for a branch that Python took on data. Then failing is no error."""
    is_limit: bool = False
    """Whether eager may well succeed on the data that fails it, where only a graph cannot."""
    follows_sending: bool = False
    """Whether a collective comes before it, so that a call that fails it cannot be made again."""

    def error(self, detail: str = "") -> Exception:
        if self.is_branch:
            return OtherBranch(self)
        kind = IndexOutOfRangeError if self.about_index else CheckFailedError
        kind = BeyondGraphError if self.is_limit else kind
        if self.follows_sending:
            detail += ". The collectives before this line have run, and none after it"
        error = kind(f"{self.message}{detail}. The call changed no state.", self.source)
        error.follows_sending = self.follows_sending
        return error


class BeyondGraphError(CheckFailedError):
    """A check that `is_limit` has failed."""


class OtherBranch(Exception):
    """This call's data takes another branch than the graph's did. Nothing has been changed."""

    def __init__(self, check: Check) -> None:
        super().__init__(check.message + (f" (at {check.source})" if check.source else ""))
        self.source = check.source


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Input]
    outputs: Sequence[Value]
    updates: Mapping[Value, Value] = field(default_factory=dict)
    """For each state input that the program writes, its contents after the call."""
    checks: Sequence[Check] = ()

    @staticmethod
    def of(arguments: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        """A graph with only arguments and outputs, such as a loop's body."""
        return Graph([Input(x, Role.ARGUMENT, f"in{n}") for n, x in enumerate(arguments)], outputs)

    @property
    def roots(self) -> list[Value]:
        return [*self.outputs, *self.updates.values(), *(check.passed for check in self.checks)]

    @cached_property
    def nodes(self) -> list[Value]:
        """The ops that the roots need, in program order. Dead code is never part of a graph."""
        return [value for value in ancestors(self.roots) if value.op != "input"]

    @property
    def has_branches(self) -> bool:
        return any(check.is_branch for check in self.checks)

    def inputs_of(self, role: Role) -> list[Value]:
        return [entry.value for entry in self.inputs if entry.role is role]

    def call_inputs(self) -> list[Value]:
        """The arguments, then the state, then the numbers: the order in which a call gives them."""
        return [value for role in Role for value in self.inputs_of(role)]

    def updated_positions(self) -> list[int]:
        """For each of `updates`, its position among the state inputs."""
        position = {value: index for index, value in enumerate(self.inputs_of(Role.STATE))}
        return [position[value] for value in self.updates]

    def map_roots(self, new: Callable[[Value], Value]) -> Graph:
        return Graph(
            self.inputs,
            [new(output) for output in self.outputs],
            {state: new(value) for state, value in self.updates.items()},
            [replace(check, passed=new(check.passed)) for check in self.checks],
        )

    def applied_to(self, operands: Sequence[Value]) -> list[Value]:
        """The outputs of a copy of the graph, which reads `operands` in place of its inputs."""
        copies = dict(zip((entry.value for entry in self.inputs), operands, strict=True))
        for node in self.nodes:
            copies[node] = node.with_operands(tuple(copies[x] for x in node.operands))
        return [copies[output] for output in self.outputs]

    def __str__(self) -> str:
        names = {entry.value: f"%{entry.name}" for entry in self.inputs}
        lines = ["graph("]
        lines += [f"  {entry.role} %{entry.name}: {entry.value.type}" for entry in self.inputs]
        lines += ["):", *format_nodes(self.nodes, names)]
        lines += [f"  check {names[check.passed]} else {check.message!r}" for check in self.checks]
        lines += [f"  update {names[state]} <- {names[new]}" for state, new in self.updates.items()]
        lines.append(f"  return {', '.join(names[output] for output in self.outputs)}".rstrip())
        return "\n".join(lines)
