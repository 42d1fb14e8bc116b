"""Makes stand-ins pass for what they stand for, and symbolic numbers compute as Python's do."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Tensor, nn

from ...ir import ops
from ...ir.program.origins import is_a
from ...ir.types import FLOAT64
from ...ir.value import Value
from .. import internals
from ..binding.trees import LARGEST_EXACT_INT
from ..context import StandIn
from ..scalars.numbers import Number, as_number, number_of
from ..scalars.sizes import SizeNumber
from ..tensors.memory import current_memory
from .code_kinds import invoke


def is_thread_local(value: Any) -> bool:
    return is_a(value, threading.local)


def value_number(value: Any) -> Number | None:
    """Like `number_of`, but not for a named size, which has rules of its own."""
    number = number_of(value) if is_a(value, _SYMBOLIC) else None
    return None if is_a(number, SizeNumber) else number


_SYMBOLIC = (torch.SymFloat, torch.SymInt, torch.SymBool)


def type_of(value: Any) -> type:
    """The class that `value` has when the step runs eagerly."""
    cls = type(value)
    if issubclass(cls, StandIn):
        return nn.Parameter if internals.is_marked_as_parameter(value) else Tensor
    number = number_of(value) if issubclass(cls, _SYMBOLIC) else None
    return cls if number is None else number.python_type


def are_cached_alike(a: Any, b: Any) -> bool:
    """Whether `a is b` may depend on their values: Python keeps one of each bool and small int."""
    return type_of(a) is type_of(b) and type_of(a) in (bool, int)


def is_instance(value: Any, classes: Any) -> bool:
    if (number := value_number(value)) is not None and issubclass(number.python_type, classes):
        return True
    return invoke(isinstance, value, classes)


def converted(kind: type, value: Any, may_be_data: bool) -> Any:
    """`float(value)` or `int(value)` as a symbolic number, or None to let Python convert it."""
    size: Any = number_of(value)
    if is_a(size, SizeNumber) and not size.is_bool():
        return (size.sym_float() if kind is float else size.trunc()).symbolic()
    number = value_number(value)
    is_scalar = is_a(value, Tensor) and value.numel() == 1 and not value.is_complex()
    if number is None and may_be_data and is_scalar and not internals.is_transformed(value):
        number = value_number(item := current_memory().item(value))
        if number is None:
            return kind(item)
    if number is None or not (may_be_data or number.has_hint()):
        return None
    if kind is float:
        return number.combine(lambda x: x, to_float=True).symbolic()
    if number.is_float() and not _holds(number, ops.absolute(number.value) < LARGEST_EXACT_INT):
        return None
    return number.trunc().symbolic()  # type: ignore[attr-defined]


def is_python_state(number: Number) -> bool:
    known = number.recorder.host_values
    return number.has_hint() and number.value in known.from_python_state


def _holds(number: Number, condition: Value) -> bool:
    return number.recorder.expect(condition, "a number is divided by zero, or is out of range")


def is_in_domain(argument: Number, result: Number) -> bool:
    """False where a function of `math` raises, and the graph would give an infinity or a NaN."""
    if is_a(result, SizeNumber):
        return True
    x = ops.cast(argument.value, FLOAT64)
    return _holds(result, (ops.absolute(result.value) < float("inf")) | ops.ne(x, x))


def is_exact(operator: str, left: Any, right: Any) -> bool:
    """Whether the graph gives Python's result for this operation on a symbolic number.

    That is checked in each call. Python's ints do not wrap, and it raises on a division by zero.
    """
    number = value_number(left) or value_number(right)
    assert number is not None
    if any(type(x) is int and abs(x) >= LARGEST_EXACT_INT for x in (left, right)):
        return False
    a, b = as_number(left, number), as_number(right, number)
    if a is None or b is None or operator in ("+", "-", "&", "|", "^"):
        return True
    x, y = ops.cast(a.value, FLOAT64), ops.cast(b.value, FLOAT64)
    are_ints = not (a.is_float() or b.is_float())
    limit = LARGEST_EXACT_INT if are_ints else float("inf")
    if operator in ("/", "//", "%"):
        return b.truth().concrete() if is_a(b, SizeNumber) else _holds(number, ops.ne(y, 0))
    if operator == "*":
        return not are_ints or _holds(number, ops.absolute(x * y) < limit)
    if operator == "**":
        # A power of data that is NaN already is NaN in Python too.
        return _holds(number, (ops.absolute(ops.power(x, y)) < limit) | ops.ne(x, x))
    return False
