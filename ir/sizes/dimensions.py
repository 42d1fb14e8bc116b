"""Which axes of a graph's arguments are named, and for which sizes the graph is right."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ..errors import GuardError
from ..source import Source
from . import Formula, named_dim
from .facts import Facts

Ranges: TypeAlias = Mapping[str, tuple[int, int]]
"""The least and the greatest size of each dimension."""


class NamedAxis(NamedTuple):
    position: int
    """Among the call's flattened tensors."""
    axis: int
    name: str
    argument: str


class Constraint(NamedTuple):
    condition: Formula
    source: Source | None = None
    reason: str = ""

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            return bool(self.condition.evaluate(sizes))
        except (ArithmeticError, ValueError):
            return False

    def __str__(self) -> str:
        where = f" at {self.source}" if self.source else ""
        return f"{self.condition}{where}{f' ({self.reason})' if self.reason else ''}"


def describe(sizes: Mapping[str, int]) -> str:
    return " and ".join(f"the dimension '{name}' is {size}" for name, size in sorted(sizes.items()))


@dataclass(frozen=True, eq=False)
class Dimensions:
    axes: Sequence[NamedAxis]
    example: Mapping[str, int]
    """Sizes that meet the constraints."""
    constraints: Sequence[Constraint] = ()

    def sizes(self, shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        """Reads each name's size from the shapes of the call's tensors."""
        found: dict[str, tuple[int, str]] = {}
        for position, axis, name, argument in self.axes:
            if position >= len(shapes) or axis >= len(shapes[position]):
                raise GuardError(f"{argument} has no axis {axis} for the dimension '{name}'.")
            size = int(shapes[position][axis])
            first, where = found.setdefault(name, (size, argument))
            if size != first:
                raise GuardError(
                    f"the dimension '{name}' is {first} in {where} but {size} in {argument}. "
                    "Axes that share a name must have one size."
                )
            if size == 0:
                raise GuardError(
                    f"the dimension '{name}' is 0 in {argument}. It must be 1 or more."
                )
        return {name: size for name, (size, _) in found.items()}

    def broken(self, sizes: Mapping[str, int]) -> list[Constraint]:
        return [constraint for constraint in self.constraints if not constraint.holds(sizes)]

    def limits(self) -> Ranges:
        """For each name, bounds on the sizes that meet the constraints."""
        facts, found = Facts(), {}
        for constraint in self.constraints:
            facts.decide(constraint.condition)
        for name, size in self.example.items():
            low, high = facts.bounds(named_dim(name, size))
            found[name] = int(low), int(min(high, sys.maxsize))
        return found

    def __str__(self) -> str:
        return "\n".join(f"assume {constraint}" for constraint in self.constraints)


def choose(
    cases: Sequence[Dimensions], shapes: Sequence[Sequence[int]] | Mapping[str, int]
) -> tuple[int, dict[str, int]]:
    """The first case that is right for these shapes or sizes, and the sizes. Or a GuardError."""
    sizes = dict(shapes) if isinstance(shapes, Mapping) else cases[0].sizes(shapes)
    for index, case in enumerate(cases):
        if not case.broken(sizes):
            return index, sizes
    # A later case serves sizes of 1, and has the most to say about a call that has those.
    ones = {name for name, size in sizes.items() if size == 1}
    near = [x for x in cases if {name for name, size in x.example.items() if size == 1} <= ones]
    constraint = (near or cases)[-1].broken(sizes)[0]
    raise GuardError(
        f"{describe({name: sizes[name] for name in constraint.condition.names})}, but capture "
        f"assumed {constraint}. Pass a size that meets this, or capture again with an example "
        "of this size."
    )
