"""Padding that mirrors or repeats the border. Circular padding is made of views and copies."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from ...ir import ops
from ...ir.types import TensorType
from ...ir.value import Value
from ..shapes.meta import Meta
from .layouts import channels_last_like
from .table import aten, rule


def _sides(x: Value, amounts: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each padded axis, and how much goes before and after it."""
    return zip(range(x.ndim - 1, -1, -1), amounts[::2], amounts[1::2], strict=False)


def _pad(mirrors: bool, out: TensorType, x: Value, amounts: list[int]) -> Value:
    def border(x: Value, axis: int, count: int, at_end: bool) -> Value:
        last = x.shape[axis] - 1
        if mirrors:
            return ops.reverse(ops.narrow(x, axis, last - count if at_end else 1, count), [axis])
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return ops.broadcast(ops.narrow(x, axis, last if at_end else 0, 1), shape)

    for axis, before, after in _sides(x, amounts):
        parts = [border(x, axis, max(before, 0), False), x, border(x, axis, max(after, 0), True)]
        x = ops.pad_axis(ops.concat(parts, axis), axis, min(before, 0), min(after, 0))
    return x


def _backward(mirrors: bool, out: TensorType, grad: Value, x: Value, amounts: list[int]) -> Value:
    grad = ops.widen(grad)
    for axis, before, after in _sides(x, amounts):
        padded = ops.pad_axis(grad, axis, -min(before, 0), -min(after, 0))
        size, before, after = x.shape[axis], max(before, 0), max(after, 0)
        grad = ops.narrow(padded, axis, before, size)
        for start, count, at_end in ((0, before, False), (before + size, after, True)):
            if count:
                part = ops.narrow(padded, axis, start, count)
                part = ops.reverse(part, [axis]) if mirrors else ops.reduce_sum(part, [axis], True)
                near, far = int(mirrors), size - int(mirrors) - part.shape[axis]
                grad = grad + ops.pad_axis(part, axis, *((far, near) if at_end else (near, far)))
    return grad


def _layout(described: Meta, x: Tensor, amounts: list[int]) -> Meta | None:
    """On a CPU, a batch of images or volumes stays channels-last."""
    is_batch = x.ndim == 2 + len(amounts) // 2
    return channels_last_like(described, x) if x.is_cpu and is_batch else described


for _name, _mirrors in (("reflection", True), ("replication", False)):
    for _count in (1, 2, 3):
        rule(getattr(aten, f"{_name}_pad{_count}d"), layout=_layout)(partial(_pad, _mirrors))
        rule(getattr(aten, f"{_name}_pad{_count}d_backward"))(partial(_backward, _mirrors))
