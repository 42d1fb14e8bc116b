"""Forms of `math`'s functions, `max`, `min` and `len` that work with symbolic numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.sizes.expressions import assuming
from ...ir.value import Value
from ..scalars.numbers import as_number, number_of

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
MATH_NAMES = " ".join(_BUILDERS)


@functools.cache
def math_function(module: Any, name: str) -> Callable[..., Any]:
    original, builders = getattr(module, name), _BUILDERS[name]

    @functools.wraps(original)
    def recorded(*args: Any) -> Any:
        number = next(filter(None, map(number_of, args)), None)
        if number is None or len(args) not in builders:
            return original(*args)
        first, *others = (as_number(x, number) or number.wrap(float(x)) for x in args)
        return first.function(name, builders[len(args)], *others).symbolic()

    return recorded


@functools.cache
def extreme(builtins: Any, name: str) -> Callable[..., Any]:
    builtin, method = getattr(builtins, name), f"sym_{name}"

    @functools.wraps(builtin)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        number = next(filter(None, map(number_of, items)), None)
        operands: list[Any] = [as_number(x, number) for x in items] if number else [None]
        if kwargs or None in operands:
            return builtin(*args, **kwargs)
        return functools.reduce(lambda a, b: getattr(a, method)(b), operands).symbolic()

    return recorded


def length(*_: Any) -> Callable[..., Any] | None:
    return None if assuming.facts is None else _length


@functools.wraps(len)
def _length(sized: Any) -> Any:
    is_tensor = isinstance(sized, Tensor) and type(sized).__len__ is Tensor.__len__
    return sized.shape[0] if is_tensor and sized.ndim else len(sized)
