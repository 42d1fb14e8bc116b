"""The functions of `math` that work on symbolic numbers."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ir import ops
from ...ir.value import Value

FUNCTIONS: dict[str, dict[int, Callable[..., Value]]] = {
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
TESTS: dict[str, Callable[[Value], Value]] = {
    "isnan": lambda x: ops.ne(x, x),
    "isinf": lambda x: ops.eq(ops.absolute(x), math.inf),
    "isfinite": lambda x: ops.absolute(x) < math.inf,
}
