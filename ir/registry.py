"""The table of ops: for each, how it is typed and what it means."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from .errors import InvalidGraphError
from .traits import ELEMENTWISE, MOVEMENT, VIEW, Trait


@dataclass(frozen=True)
class OpDef:
    """A primitive has `evaluate`, and a composite has `expand`.

    Each function takes the operands by position and the attributes by name.
    """

    name: str
    infer: Callable[..., Any]
    """Operand types to the result's type, or to a list of them for an op with several results."""
    evaluate: Callable[..., Any] | None = None
    """The op's definition, on NumPy arrays."""
    expand: Callable[..., Any] | None = None
    """The op's definition, in terms of other ops. A back end may claim the whole instead."""
    flops: Callable[..., int] | None = None
    """The result's type and then the operands' to a count, where it is not one per element."""

    @property
    def elementwise(self) -> bool:
        return self.name in ELEMENTWISE


OPS: dict[str, OpDef] = {}


def define(
    name: str,
    infer: Callable[..., Any],
    evaluate: Callable[..., Any] | None = None,
    *,
    expand: Callable[..., Any] | None = None,
    elementwise: bool = False,
    traits: Iterable[Trait] = (),
    flops: Callable[..., int] | None = None,
) -> None:
    """Adds an op to `OPS`. `elementwise=True` is short for the trait `ELEMENTWISE`."""
    require(name not in OPS, f"{name} is defined twice")
    OPS[name] = OpDef(name, infer, evaluate, expand, flops)
    for trait in (*traits, ELEMENTWISE) if elementwise else traits:
        trait.add(name)
    if name in VIEW:
        MOVEMENT.add(name)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidGraphError(problem)
