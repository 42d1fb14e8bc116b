"""Forms of `math`'s functions, `max`, `min` and `torch.tensor` that take symbolic numbers."""

from __future__ import annotations

import builtins
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.value import Value
from .numbers import as_number, number_of

_BUILDERS: dict[str, dict[int, Callable[..., Value]]] = {
    **{
        name: {1: getattr(ops, name)}
        for name in ("sqrt", "exp", "expm1", "log1p", "sin", "cos", "tanh")
    },
    "log": {1: ops.log, 2: lambda x, base: ops.log(x) / ops.log(base)},
    "log2": {1: lambda x: ops.log(x) / math.log(2)},
    "log10": {1: lambda x: ops.log(x) / math.log(10)},
    "fabs": {1: ops.absolute},
    "pow": {2: ops.power},
}
"""By name, and then by the number of arguments."""


def _recorded(name: str) -> Callable[..., Any]:
    original, builders = getattr(math, name), _BUILDERS[name]

    @functools.wraps(original)
    def recorded(*args: Any) -> Any:
        number = next(filter(None, map(number_of, args)), None)
        if number is None or len(args) not in builders:
            return original(*args)
        first, *others = (as_number(x, number) or number.wrap(float(x)) for x in args)
        return first.function(name, builders[len(args)], *others).symbolic()

    return recorded


def _extreme(builtin: Callable[..., Any], method: str) -> Callable[..., Any]:
    @functools.wraps(builtin)
    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        number = next(filter(None, map(number_of, items)), None)
        operands: list[Any] = [as_number(x, number) for x in items] if number else [None]
        if kwargs or None in operands:
            return builtin(*args, **kwargs)
        return functools.reduce(lambda a, b: getattr(a, method)(b), operands).symbolic()

    return extreme


MATH = {name: _recorded(name) for name in _BUILDERS}
BUILTINS = {"max": _extreme(builtins.max, "sym_max"), "min": _extreme(builtins.min, "sym_min")}


def replacements(namespace: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    """What a module's globals need, for its `max` and its `from math import sqrt` to record."""
    by_id = {id(function.__wrapped__): function for function in MATH.values()}  # type: ignore[attr-defined]
    imported = {name: by_id[id(x)] for name, x in list(namespace.items()) if id(x) in by_id}
    return imported | {name: x for name, x in BUILTINS.items() if name not in namespace}


def holds_captured(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(holds_captured, data))
    return isinstance(data, Tensor) or number_of(data) is not None


def stacked(data: Any, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor` of numbers and one-element tensors, nested in lists."""
    if isinstance(data, list | tuple):
        return torch.stack([stacked(item, dtype) for item in data])
    if isinstance(data, Tensor):
        return data.detach().reshape(()).to(dtype)
    return torch.full((), data, dtype=dtype)
