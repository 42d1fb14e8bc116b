"""New tensors, copies and fills. Uninitialized memory is recorded as zeros."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...ir import ops
from ...ir.errors import PythonWriteError
from ...ir.ops.strided import Geometry
from ...ir.types import COMPLEX128, FLOAT64, INT64, TensorType, is_complex, is_integer
from ...ir.value import Value
from ..context import suspended
from ..dtypes import to_array
from ..frames import user_source
from ..tensors.captured import CapturedTensor
from ..tensors.cells import Cell, Place
from ..tensors.memory import current_memory
from ..tracking.trackers import current_trackers
from .operands import Operand, as_value
from .table import aten, equivalent, rule


@rule(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted)
@rule(aten.new_empty, aten.new_empty_strided, aten._efficientzerotensor)
@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@rule(aten.zero_, fills=True)
def zeros(out: TensorType, *_: Any) -> Value:
    return ops.constant(0, out.dtype)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def ones(out: TensorType, *_: Any) -> Value:
    return ops.constant(1, out.dtype)


@rule(aten.full, aten.full_like, aten.fill, aten.copy.default, aten.copy_.default)
@rule(aten.fill_, fills=True)
def filled(out: TensorType, _: Any, source: Operand, *__: Any) -> Value:
    return as_value(source, out.dtype)


@rule(aten.new_full)
def new_full(out: TensorType, like: Value, size: Any, fill: Operand, *_: Any) -> Value:
    return as_value(fill, out.dtype)


@rule(aten.scalar_tensor, aten.clone, aten._to_copy, aten.lift_fresh_copy)
def same_values(out: TensorType, x: Operand, *_: Any) -> Value:
    return as_value(x, out.dtype)


@rule(aten.arange.start_step)
def arange(out: TensorType, start: Operand, end: Operand, step: Operand, *_: Any) -> Value:
    dtype = INT64 if is_integer(out.dtype) else FLOAT64
    return as_value(start, dtype) + as_value(step, dtype) * ops.cast(ops.iota(out.size), dtype)


@rule(aten.linspace)
def linspace(out: TensorType, start: Operand, end: Operand, steps: int, *_: Any) -> Value:
    """The ends are first rounded to the result's type, and each half counts from its own end."""
    dtype = COMPLEX128 if is_complex(out.dtype) else FLOAT64
    start, end = (ops.cast(as_value(x, out.dtype), dtype) for x in (start, end))
    if steps <= 1:
        return start
    index, step = ops.iota(steps), (end - start) / (steps - 1)
    from_end = end - step * ops.cast(steps - 1 - index, dtype)
    return ops.select(index < steps // 2, start + step * ops.cast(index, dtype), from_end)


@equivalent(aten.lift_fresh)
def literal(tensor: Tensor) -> Tensor:
    """Captures the real tensor that `torch.tensor(data)` or `torch.from_numpy` has just made."""
    memory, python = current_memory(), current_trackers().python
    if isinstance(tensor, CapturedTensor):
        return tensor
    with suspended():
        is_borrowed = not tensor.untyped_storage().resizable()
        # An array from before the step is state, like a tensor from before it.
        if is_borrowed and python.pin_arrays_under(tensor.numpy()):
            return tensor
        value, view = ops.constant(to_array(tensor)), Geometry.contiguous(tuple(tensor.shape))
    if is_borrowed:
        return memory.tensor_at(Place(_Borrowed(tensor, value), view, value.dtype, tensor.device))
    return memory.new_tensor(value, view, tensor.device)


class _Borrowed(Cell):
    """The memory of a NumPy array that the step made or was given. Only NumPy can write it."""

    def __init__(self, tensor: Tensor, value: Value) -> None:
        super().__init__(value)
        self._tensor, self._bytes = tensor, b""

    def read(self, *where: Any) -> Value:
        with suspended():
            array = to_array(self._tensor)
        if (now := array.tobytes()) != self._bytes:
            self.contents, self._bytes = ops.constant(array), now
        return super().read(*where)

    def write(self, *_: Any) -> None:
        raise PythonWriteError(
            "the step writes to a tensor that shares its memory with a NumPy array, and the array "
            "would not change. Pass torch.from_numpy(array) to the step, or write to a .clone().",
            user_source(),
        )
