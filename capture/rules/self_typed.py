"""Rules for the ops whose meta kernel is missing, or reads data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...ir.value import Value
from ..context import current
from ..geometry import Geometry
from ..internals import Op
from ..scalars.numbers import SYMBOLIC, own_number
from ..schemas import signature
from ..tensors.memory import current_memory
from .table import F, equivalent


def _read(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return current_memory().read(argument)
    return own_number(argument, current()) if isinstance(argument, SYMBOLIC) else argument


def _as_equivalent(op: Op, build: Callable[..., Any]) -> Callable[..., Any]:
    def record(*args: Any, **kwargs: Any) -> Any:
        def tensor(value: Value) -> Tensor:
            return current_memory().new_tensor(
                value, Geometry.contiguous(value.shape), args[0].device
            )

        result = build(*map(_read, signature(op).bind(args, kwargs)))
        return tensor(result) if isinstance(result, Value) else tuple(map(tensor, result))

    return record


def self_typed(*targets: Op) -> Callable[[F], F]:
    """Like `rule`, but `build` gets no `out`, and must check its arguments and cast its results."""

    def register(build: F) -> F:
        for op in targets:
            equivalent(op)(_as_equivalent(op, build))
        return build

    return register
