"""Forms of `math`'s functions, `max`, `min` and `einsum` that work with symbolic numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ...ir.sizes import example_of
from ..scalars.math_functions import FUNCTIONS, TESTS
from ..scalars.numbers import Number, as_number, number_of
from ..scalars.sizes import SizeNumber, as_sizes
from ..tracing.code_kinds import invoke, relay
from ..tracing.lookalikes import is_in_domain, is_python_state, value_number
from ..tracking.trackers import current_trackers
from .kernels.composites import has_named_size

MATH_NAMES = " ".join([*FUNCTIONS, *TESTS])


def math_function(original: Callable[..., Any], *args: Any) -> Any:
    name, number = original.__name__, next(filter(None, map(number_of, args)), None)
    if number is not None and name in TESTS and value_number(args[0]):
        return number.combine(TESTS[name], to_float=True).for_comparison()
    if number is None or len(args) not in FUNCTIONS.get(name, ()):
        return original(*args)
    first, *others = (as_number(x, number) or number.wrap(float(x)) for x in args)
    result = first.function(name, FUNCTIONS[name][len(args)], *others)
    if current_trackers().tracer.checks_arithmetic and not is_in_domain(first, result):
        return original(*(x.concrete() for x in (first, *others)))
    return result.symbolic()


def _may_branch_on(number: Number) -> bool:
    """Not on a size that the user has named, whose graph may have to serve every value."""
    return not number.is_declared if isinstance(number, SizeNumber) else is_python_state(number)


@relay
def extreme(builtin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
    number = next(filter(None, map(number_of, items)), None)
    operands: list[Any] = [as_number(x, number) for x in items] if number else [None]
    if kwargs or None in operands:
        return builtin(*args, **kwargs)
    # The result has the type of whichever is chosen, which the host can tell by a branch.
    numbers = filter(None, map(number_of, items))
    if len({x.kind for x in operands}) > 1 and all(map(_may_branch_on, numbers)):
        return builtin(*args)
    method = f"sym_{builtin.__name__}"
    return functools.reduce(lambda a, b: getattr(a, method)(b), operands).symbolic()


def floor_division(_owner: Any, _name: str) -> Callable[[Any, Any], Any]:
    return operator.floordiv


def einsum(original: Callable[..., Any], equation: Any, *operands: Any) -> Any:
    """Any order of the products is right, so that for the example's sizes serves all."""
    planner = torch.backends.opt_einsum
    is_named = type(equation) is str and len(operands) > 2 and has_named_size(*operands)
    if not (is_named and planner.enabled and planner.is_available()):
        return invoke(original, equation, *operands)
    shapes = [[*map(example_of, as_sizes([*x.shape]))] for x in operands]
    find = planner.get_opt_einsum().contract_path
    pairs, _ = find(equation, *shapes, shapes=True, optimize=planner.strategy)
    return torch.ops.aten.einsum(equation, operands, path=[i for pair in pairs for i in pair])
