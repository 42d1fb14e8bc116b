"""Mutable storage as a sequence of immutable values, and the views into it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.ops import strided
from ...ir.ops.strided import Geometry
from ...ir.program.origins import Origin
from ...ir.types import BOOL, UINT8, DType, is_complex, real_dtype
from ...ir.value import Value
from ..binding.aliasing import Span, span_of
from ..binding.trees import require_plain
from ..dtypes import ir_dtype
from ..frames import user_source


class Cell:
    """One storage. Writing to any tensor on it replaces `contents`, so all views see the write."""

    __slots__ = ("_contents", "_reads", "external", "initial", "whole")

    def __init__(self, contents: Value, whole: Geometry | None = None) -> None:
        self._contents = self.initial = contents
        self._reads: dict[tuple[Geometry, DType], Value] = {}
        # For a real tensor, its view. The cell holds only those elements, not the whole storage.
        self.whole = whole
        self.external: External | None = None

    @staticmethod
    def holding(value: Value, view: Geometry) -> Cell:
        """New memory with `value` laid out as `view`."""
        if view.offset == 0 and view.is_dense():
            cell = Cell(strided.in_memory_order(value, view))
        else:
            blank = ops.full((view.offset + view.span,), 0, value.dtype)
            cell = Cell(strided.write(blank, view, value))
        cell._reads[view, value.dtype] = value
        return cell

    @property
    def contents(self) -> Value:
        return self._contents

    @contents.setter
    def contents(self, value: Value) -> None:
        self._contents = value
        self._reads = {}

    def read(self, view: Geometry, dtype: DType) -> Value:
        value = self._reads.get((view, dtype))
        if value is None:
            memory = _reinterpret(self._contents, dtype)
            value = self._reads[view, dtype] = strided.read(memory, self._inside(view, dtype))
        return value

    def write(self, view: Geometry, value: Value) -> None:
        memory = _reinterpret(self._contents, value.dtype)
        memory = strided.write(memory, self._inside(view, value.dtype), value)
        self.contents = _reinterpret(memory, self._contents.dtype)
        self._reads[view, value.dtype] = value

    def _inside(self, view: Geometry, dtype: DType) -> Geometry:
        whole = self.whole
        if whole is None:
            return view
        ours, theirs = self._contents.dtype.itemsize, dtype.itemsize
        if ours != theirs and whole.is_dense():
            whole = Geometry((whole.span * ours // theirs,), (1,), whole.offset * ours // theirs)
        elif ours > theirs:
            parts = ours // theirs
            strides = (*(stride * parts for stride in whole.strides), 1)
            whole = Geometry((*whole.shape, parts), strides, whole.offset * parts)
        inside = strided.packed(view, whole) if ours >= theirs or whole.is_dense() else None
        if inside is None:
            raise CaptureError(
                "this view reaches memory outside the tensor that it was taken from. "
                "Pass in the whole base tensor, or make the tensor contiguous before the step.",
                user_source(),
            )
        return inside


class Place(NamedTuple):
    """Where a tensor's elements are."""

    cell: Cell
    view: Geometry
    dtype: DType
    device: torch.device

    def read(self) -> Value:
        return self.cell.read(self.view, self.dtype)


class External:
    """One input tensor, where a call finds it, and its memory as the step has changed it."""

    def __init__(self, origin: Origin, view: Geometry, dtype: DType, device: torch.device) -> None:
        self.origin, self.view = origin, view
        self.real: Tensor | None = None
        self.span: Span | None = None
        self.fill: float = 0
        """What it holds if there is no `real` tensor yet."""
        self.was_read = self.written = self.had_history = False
        self.read_only = view.repeats_elements() or view.interleaves()
        # The input's axes are in memory order, so that a channels-last tensor needs no copy.
        self.order = view.memory_order()
        shape = view.shape if self.order is None else [view.shape[axis] for axis in self.order]
        self.placeholder = ops.placeholder(dtype, shape)
        value = ops.from_order(self.placeholder, self.order)
        if view.interleaves():
            view = Geometry.contiguous(view.shape)
        self.cell = Cell(strided.in_memory_order(value, view), view)
        self.cell.external = self
        self.home = Place(self.cell, view, dtype, device)
        # Differs from `home` after an assignment to `.data`.
        self.place = self.home

    @staticmethod
    def of(tensor: Tensor, origin: Origin, view: Geometry | None = None) -> External:
        require_plain(tensor)
        view = view or Geometry.of(tensor)
        external = External(origin, view, ir_dtype(tensor.dtype), tensor.device)
        external.real, external.span = tensor, span_of(tensor)
        external.had_history = tensor.grad_fn is not None
        return external

    @property
    def changed(self) -> bool:
        return self.written or self.place is not self.home

    def final_value(self) -> Value:
        """What the tensor holds now, in the shape of `placeholder`."""
        return ops.in_order(self.place.read(), self.order)


def _reinterpret(memory: Value, dtype: DType) -> Value:
    """The same little-endian bytes as elements of another type."""
    if memory.dtype == dtype:
        return memory
    flat = ops.reshape(memory, (memory.size,))
    if is_complex(flat.dtype):
        return _reinterpret(ops.stack([ops.real(flat), ops.imag(flat)], 1), dtype)
    if is_complex(dtype):
        parts = _reinterpret(flat, real_dtype(dtype))
        return ops.make_complex(*(ops.narrow(parts, 0, i, parts.size // 2, 2) for i in (0, 1)))
    if flat.dtype == BOOL:
        return _reinterpret(ops.cast(flat, UINT8), dtype)
    if dtype == BOOL:
        return ops.cast(_reinterpret(flat, UINT8), BOOL)
    old, new = flat.dtype.itemsize, dtype.itemsize
    bits, new_bits = ops.bitcast(flat, np.dtype(f"u{old}")), np.dtype(f"u{new}")
    if old > new:
        shifts = ops.constant(np.arange(0, old * 8, new * 8), bits.dtype)
        bits = ops.cast(ops.shift_right(ops.unsqueeze(bits, 1), shifts), new_bits)
    elif old < new:
        groups = bits.size * old // new
        bits = ops.reshape(ops.narrow(bits, 0, 0, groups * new // old), (groups, new // old))
        shifts = ops.constant(np.arange(0, new * 8, old * 8), new_bits)
        bits = ops.reduce_sum(ops.shift_left(ops.cast(bits, new_bits), shifts), [1])
    return ops.reshape(ops.bitcast(bits, dtype), (bits.size,))
