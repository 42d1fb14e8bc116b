"""What rules share: PyTorch's type promotion, its axis conventions, and checks at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...ir import ops
from ...ir.graph import Check, Graph, Input, Role
from ...ir.types import INT64, DType, Shape, TensorType, widened
from ...ir.value import Scalar, Value
from ..context import current, suspended
from ..dtypes import ir_dtype, torch_dtype
from ..frames import user_source
from ..scalars.numbers import Number
from ..tensors.memory import current_memory

Operand: TypeAlias = Value | Number | Scalar


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Number):
        return ops.cast(operand.value, dtype)
    if isinstance(operand, Value):
        return ops.cast(operand, dtype)
    return ops.constant(operand, dtype)


def rounded(operand: Operand | None, dtype: DType) -> Operand | None:
    """The operand as `dtype` holds it. None and 1, for which rules have shortcuts, stay plain."""
    is_one = isinstance(operand, int | float) and operand == 1
    return operand if operand is None or is_one else as_value(operand, dtype)


def promoted(dtype: DType, *operands: Operand) -> list[Value]:
    """The operands of an op whose result is `dtype`, in the type that eager computes it in."""
    # A scalar goes straight to the wide type, without being rounded to 16 bits on the way.
    narrowed = (ops.cast(x, dtype) if isinstance(x, Value) and x.ndim else x for x in operands)
    return [as_value(x, widened(dtype)) for x in narrowed]


def common_dtype(a: Operand, b: Operand) -> DType:
    """`torch.result_type`, for ops whose result does not show it."""
    if isinstance(a, Value) and isinstance(b, Value) and a.dtype == b.dtype:
        return a.dtype

    def example(x: Operand) -> Any:
        if isinstance(x, Value):
            return torch.empty((1,) * min(x.ndim, 1), dtype=torch_dtype(x.dtype), device="meta")
        return x.value.dtype.type(1).item() if isinstance(x, Number) else x

    with suspended():
        return ir_dtype(torch.result_type(example(a), example(b)))


def axes_of(x: Value | TensorType, dims: int | Sequence[int] | None) -> Shape:
    """None and the empty list mean all axes, and a 0-d tensor accepts axis 0."""
    dims = [dims] if isinstance(dims, int) else dims
    return tuple(sorted(dim % x.ndim for dim in dims) if dims and x.ndim else range(x.ndim))


def at_least_1d(x: Value) -> Value:
    return x if x.ndim else ops.reshape(x, (1,))


def per_axis(setting: Sequence[int], count: int) -> Shape:
    return tuple(setting) * (count if len(setting) == 1 else 1)


def require_at_run_time(condition: Value | Tensor, message: str, is_limit: bool = False) -> None:
    """The call raises, and changes nothing, unless `condition` holds for all elements.

    If that `is_limit` of graphs and not of PyTorch, a compiled function runs in pieces instead.
    """
    condition = current_memory().read(condition) if isinstance(condition, Tensor) else condition
    passed = ops.reduce("min", condition)
    current().add_check(Check(passed, message, source=user_source(), is_limit=is_limit))


def checked_index(index: Value, size: int, what: str, wraps: bool = False) -> Value:
    """`index` as int64 in [0, size). The call raises IndexError if it is out of range."""
    index = ops.cast(index, INT64)
    low = -size if wraps else 0
    message = f"{what} is out of range: expected {low} to {size - 1}"
    current().add_check(Check(ops.in_range(index, low, size), message, True, user_source()))
    return ops.select(index < 0, index + size, index) if wraps else index


def loop(start: Sequence[Value], step: Callable[..., Sequence[Value]]) -> tuple[Value, ...]:
    """A while loop on `values[0]`. Each `step(*values)` gives new values for the first few."""
    values = [ops.placeholder(x.dtype, x.shape) for x in start]
    inputs = [Input(x, Role.ARGUMENT, f"carried{i}") for i, x in enumerate(values)]
    return ops.while_loop(start, Graph(inputs, step(*values)))
