"""The table of ops: for each, how it is typed and what it means."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .errors import InvalidGraphError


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
    elementwise: bool = False


OPS: dict[str, OpDef] = {}


def define(
    name: str,
    infer: Callable[..., Any],
    evaluate: Callable[..., Any] | None = None,
    *,
    expand: Callable[..., Any] | None = None,
    elementwise: bool = False,
) -> None:
    require(name not in OPS, f"{name} is defined twice")
    OPS[name] = OpDef(name, infer, evaluate, expand, elementwise)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidGraphError(problem)
