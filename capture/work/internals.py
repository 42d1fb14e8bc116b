"""The private torch names that counting uses."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..internals import Op

_C: Any = torch._C
_COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd

mode_count: Callable[[], int] = _C._len_torch_dispatch_stack
push_mode: Callable[[Any], None] = _C._push_on_torch_dispatch_stack
"""Unlike a mode's own `__enter__`, it sets no flag that other threads see."""


def pop_mode() -> None:
    _C._pop_torch_dispatch_stack(None)


def innermost_mode() -> Any:
    count = mode_count()
    return _C._get_dispatch_stack_at(count - 1) if count else None


@functools.cache
def is_only_composite(op: Op) -> bool:
    """Whether its one kernel calls other ops."""
    has_kernel = _C._dispatch_has_kernel_for_dispatch_key
    name = op.name()
    if op.namespace != "aten" or not _C._dispatch_has_kernel(name):
        return False
    return has_kernel(name, _COMPOSITE) and not any(has_kernel(name, x) for x in ("CPU", "CUDA"))


def call_composite(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def stored_values(sparse: torch.Tensor) -> int:
    return sparse._nnz()
