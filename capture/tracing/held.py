"""Finds the stand-ins and the tensors inside Python objects."""

from __future__ import annotations

import gc
import types
from collections.abc import Container, Iterator
from typing import Any

from torch import Tensor

from ...ir.program.guards import PLAIN_TYPES
from ...ir.program.origins import is_a
from ..context import StandIn
from ..scalars.numbers import SYMBOLIC, number_of
from .outer import stored_items


def reachable(value: Any, skipped: Container[int]) -> Iterator[Any]:
    """`value` and what it refers to, short of classes, modules and objects with these ids."""
    pending, visited = [value], set()
    while pending:
        item = pending.pop()
        cls = type(item)  # `isinstance` would ask a proxy for its `__class__`.
        if cls in PLAIN_TYPES or id(item) in visited:
            continue
        visited.add(id(item))
        yield item
        if id(item) in skipped or issubclass(cls, (Tensor, type, types.ModuleType, *SYMBOLIC)):
            continue
        if cls is types.FunctionType:
            pending += (item.__closure__, item.__defaults__, item.__kwdefaults__)
        elif not issubclass(cls, types.FrameType):
            pending += gc.get_referents(item)


def is_captured(value: Any) -> bool:
    cls = type(value)
    return issubclass(cls, StandIn) or (issubclass(cls, SYMBOLIC) and number_of(value) is not None)


def captured_within(value: Any, skipped: Container[int]) -> Iterator[Any]:
    """The captured tensors and numbers in `value`."""
    return filter(is_captured, reachable(value, skipped))


def holds_tensor(value: Any) -> bool:
    if is_a(value, tuple | list):
        return any(map(holds_tensor, stored_items(value)))
    return is_a(value, Tensor)
