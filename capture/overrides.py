"""Replaces an ATen op before autograd sees it, however the step has come by the function.

The dispatch mode lies below autograd. That is too late for an op whose C++ definition or gradient
formula reads tensor data. These kernels have a dispatch key that only a capturing thread turns on.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import internals
from .context import active
from .internals import Op

F = TypeVar("F", bound=Callable[..., Any])
_OVERRIDES: dict[Op, Callable[..., Any]] = {}


def override(*targets: Op) -> Callable[[F], F]:
    """Registers `function(original, *the op's arguments)`. NotImplemented passes the call on."""

    def register(function: F) -> F:
        _OVERRIDES.update(dict.fromkeys(targets, function))
        return function

    return register


def enabled() -> AbstractContextManager[Any]:
    _libraries()
    return internals.including_spare_key()


def are_plain(*values: Any) -> bool:
    """Whether none is the wrapper of a `torch.func` transform, which capture cannot read."""
    return not any(isinstance(x, Tensor) and internals.is_transformed(x) for x in values)


def _kernel(op: Op, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    original = functools.partial(op.redispatch, internals.without_spare_key(keys))
    if active.recorder is not None:
        result = _OVERRIDES[op](original, *args, **kwargs)
        if result is not NotImplemented:
            return result
    return original(*args, **kwargs)


@functools.cache
def _libraries() -> tuple[torch.library.Library, ...]:
    """The kernels stay registered for as long as these live."""
    every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    every_op.fallback(torch.library.fallthrough_kernel, internals.SPARE_KEY)
    for op in _OVERRIDES:
        aten.impl(op, functools.partial(_kernel, op), internals.SPARE_KEY, with_keyset=True)
    return every_op, aten
