"""Views as pure ops.

A tensor is a size, strides and an offset into some memory. These three are all that reading and
writing need, so no view op has a rule of its own, and `as_strided` is no special case.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .. import ops
from ..registry import define, require
from ..sizes import is_symbolic
from ..sizes.expressions import typical
from ..traits import DEFERRED
from ..types import INT64, Order, Shape, TensorType, strides_of
from ..value import Value, apply


class Geometry(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    def of(tensor: Any) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @staticmethod
    def contiguous(shape: Shape, order: Order = None) -> Geometry:
        """A dense geometry, with the axes in `order` from outermost to innermost."""
        sizes = tuple([1 if size == 0 else size for size in shape])  # As PyTorch counts them.
        return Geometry(shape, strides_of(sizes, order))

    def is_symbolic(self, *others: int) -> bool:
        return is_symbolic((*self.shape, *self.strides, self.offset, *others))

    @property
    def span(self) -> int:
        """How many elements of memory lie between the first and the last, both included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def moving_axes(self) -> list[int]:
        """The axes along which the address changes, outermost first."""
        shape, strides, _ = self
        if is_symbolic(strides):
            strides = tuple(map(typical, strides))
        axes = [axis for axis, n in enumerate(shape) if n not in (0, 1) and strides[axis]]
        return sorted(axes, key=lambda axis: -strides[axis])

    def repeats_elements(self) -> bool:
        if 0 not in self.strides or 0 in self.shape:
            return False
        return any(n != 1 and stride == 0 for n, stride in zip(*self[:2], strict=True))

    def interleaves(self) -> bool:
        """Whether one axis reaches into the next step of another, as `unfold`'s windows do."""
        reach = 1
        for axis in reversed(self.moving_axes()):
            if self.strides[axis] < reach:
                return True
            reach += (self.shape[axis] - 1) * self.strides[axis]
        return False

    def is_dense(self) -> bool:
        if 0 in self.shape:
            return not self.interleaves()
        reach = 1
        for axis in reversed(self.moving_axes()):
            if self.strides[axis] != reach:
                return False
            reach *= self.shape[axis]
        return not self.repeats_elements()

    def covers(self, size: int) -> bool:
        """Whether it picks each of `size` elements of memory once, apart from broadcast axes."""
        distinct = tuple(1 if stride == 0 else n for n, stride in zip(*self[:2], strict=True))
        is_dense = Geometry(distinct, self.strides).is_dense()
        return is_dense and self.offset == 0 and math.prod(distinct) == size

    def partly_overlaps(self, other: Geometry) -> bool:
        """PyTorch's test for a partial overlap, which passes any tensor that has gaps."""
        if not (self.span and other.span and self.is_dense() and other.is_dense()):
            return False
        if (self.offset, self.span) == (other.offset, other.span):
            return self.shape == other.shape and self.moving_axes() != other.moving_axes()
        return self.offset < other.offset + other.span and other.offset < self.offset + self.span

    def memory_order(self) -> Order:
        """The permutation that makes a dense tensor contiguous, or None if it needs none."""
        moving = self.moving_axes()
        if moving == sorted(moving) or 0 in self.shape or not self.is_dense():
            return None
        return (*(axis for axis in range(len(self.shape)) if axis not in moving), *moving)


def in_memory_order(value: Value, view: Geometry) -> Value:
    """The distinct elements of a tensor with this geometry, with its moving axes sorted."""
    if 0 in view.shape:
        return value
    moving = view.moving_axes()
    kept = sorted(moving)
    if view.repeats_elements():
        region = ((0, n if axis in moving else 1, 1) for axis, n in enumerate(view.shape))
        value = ops.slice_region(value, region)
    if moving == kept:
        return value
    squeezed = ops.reshape(value, (view.shape[axis] for axis in kept))
    return ops.transpose(squeezed, map(kept.index, moving))


def _in_view_order(elements: Value, view: Geometry) -> Value:
    """The inverse of `in_memory_order`."""
    moving = view.moving_axes()
    if moving != sorted(moving):
        elements = ops.reshape(elements, (view.shape[axis] for axis in moving))
        elements = ops.transpose(elements, ops.inverse_order(moving))
    distinct = (n if axis in moving else 1 for axis, n in enumerate(view.shape))
    return ops.broadcast(ops.reshape(elements, distinct), view.shape)


def _as_slice(view: Geometry, size: int) -> tuple[Shape, ops.Region] | None:
    """A shape for memory of `size` elements in which the view is a strided slice, if any."""
    grid, region = [], []
    offset, reach = view.offset, view.span
    for axis in view.moving_axes():
        count, stride = view.shape[axis], view.strides[axis]
        row = math.gcd(size, stride)
        reach -= (count - 1) * stride
        if offset % row + reach > row:
            return None
        grid.append(size // row)
        region.append((offset // row, count, stride // row))
        size, offset = row, offset % row
    if size > 1:
        grid.append(size)
        region.append((offset, 1, 1))
    return tuple(grid), tuple(region)


def _addresses(view: Geometry) -> Value:
    moving = view.moving_axes()
    addresses = ops.constant(view.offset, INT64)
    for position, axis in enumerate(moving):
        steps = ops.iota(view.shape[axis]) * view.strides[axis]
        addresses = addresses + ops.along(steps, position, len(moving))
    return addresses


def read(memory: Value, view: Geometry) -> Value:
    """The tensor that `view` picks from `memory`, whose elements count in row-major order."""
    if 0 in view.shape:
        return ops.full(view.shape, 0, memory.dtype)
    if view.is_symbolic(memory.size):
        if view.covers(memory.size):
            return _in_view_order(memory, view)
        return apply("strided_read", memory, **view._asdict())
    found = _as_slice(view, memory.size)
    if found is None:
        return _in_view_order(ops.gather(ops.flatten(memory), [_addresses(view)], [0]), view)
    grid, region = found
    if region != ops.whole_region(grid):
        memory = ops.slice_region(ops.reshape(memory, grid), region)
    return _in_view_order(memory, view)


def write(memory: Value, view: Geometry, value: Value) -> Value:
    """`memory` after storing `value` through `view`."""
    if 0 in view.shape:
        return memory
    if view.is_symbolic(memory.size):
        if view.covers(memory.size):
            return in_memory_order(value, view)
        return apply("strided_write", memory, value, **view._asdict())
    elements = in_memory_order(value, view)
    found = _as_slice(view, memory.size)
    if found is None:
        addresses = _addresses(view)
        flat = ops.flatten(memory)
        return ops.scatter(flat, ops.reshape(elements, addresses.shape), [addresses], [0])
    grid, region = found
    if region == ops.whole_region(grid):
        return elements
    elements = ops.reshape(elements, (count for _, count, _ in region))
    return ops.update_slice(ops.reshape(memory, grid), elements, region)


def _infer_read(memory: TensorType, *, shape: Shape, strides: Shape, offset: int) -> TensorType:
    view = Geometry(shape, strides, offset)
    if not view.is_symbolic(memory.size):
        inside = min((*shape, *strides, offset)) >= 0 and offset + view.span <= memory.size
        require(inside or 0 in shape, "the view reaches outside its memory")
    return TensorType(memory.dtype, shape)


def _infer_write(memory: TensorType, value: TensorType, **view: Any) -> TensorType:
    require(_infer_read(memory, **view) == value, "the value does not fit the view")
    return memory


def _expand_read(memory: Value, **view: Any) -> Value:
    return read(memory, Geometry(**view))


def _expand_write(memory: Value, value: Value, **view: Any) -> Value:
    return ops.reshape(write(memory, Geometry(**view), value), memory.shape)


# Which slices a view is made of depends on its sizes, so with named ones that waits for binding.
define("strided_read", _infer_read, expand=_expand_read, traits=[DEFERRED])
define("strided_write", _infer_write, expand=_expand_write, traits=[DEFERRED])


def packed(view: Geometry, whole: Geometry) -> Geometry | None:
    """`view` within a gapless copy of `whole`, or None if it leaves the elements of `whole`."""
    if 0 in view.shape:
        return view
    if view.is_symbolic(*whole.shape) and whole.is_dense():
        return view._replace(offset=view.offset - whole.offset)  # Bounds are checked later.
    # Runs of memory, outermost first. Axes that are contiguous with each other form one run.
    runs: list[tuple[int, int]] = []
    for axis in whole.moving_axes():
        count, stride = whole.shape[axis], whole.strides[axis]
        if runs and runs[-1][1] == count * stride:
            count *= runs.pop()[0]
        runs.append((count, stride))
    reached = [0] * len(runs)

    def translate(distance: int, times: int) -> int | None:
        result = 0
        for index, (count, stride) in enumerate(runs):
            digit, distance = divmod(distance, stride)
            reached[index] += digit * times
            result = result * count + digit
            if digit < 0 or reached[index] >= count:
                return None
        return None if distance else result

    offset = translate(view.offset - whole.offset, 1)
    steps = zip(view.shape, view.strides, strict=True)
    strides = [translate(stride, n - 1) if n > 1 else 1 for n, stride in steps]
    if offset is None or None in strides:
        return None
    return Geometry(view.shape, tuple(stride or 0 for stride in strides), offset)
