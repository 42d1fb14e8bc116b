"""Views whose place depends on data: `x[i]` and `x.narrow(dim, i, n)` for a 0-d tensor `i`."""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ....ir import ops
from ....ir.errors import CaptureError
from ....ir.ops import strided
from ....ir.ops.strided import Geometry
from ....ir.value import Value
from ... import internals
from ...context import current
from ...frames import user_source
from ...scalars.numbers import number_of
from ...tensors.captured import CapturedTensor
from ...tensors.cells import Cell
from ...tensors.memory import current_memory
from ...tensors.named_indexing import SUBSCRIPTS
from ...tracking.trackers import current_trackers
from .composites import are_plain

aten = torch.ops.aten
_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8)


class IndexedView(Cell):
    """Gathered rows that act as a view: they see writes to their base, and write through to it.

    Autograd takes them for a copy, which is right until either side is written. A `copy_` is
    repeated on the base for autograd to see. Any other write that affects gradients is refused.
    """

    def __init__(self, base: Tensor, axis: int, positions: Tensor, rows: CapturedTensor) -> None:
        self._memory = memory = current_memory()
        self._base, self._axis, self._positions, self._rows = base, axis, positions, rows
        self._parent, self._index = memory.place(base), memory.read(positions)
        # With the base's strides, `contiguous` and `reshape` copy exactly where eager's do.
        self.view = Geometry(tuple(rows.shape), self._parent.view.strides)
        if self.view.interleaves():
            self.view = Geometry.contiguous(self.view.shape)
        super().__init__(strided.in_memory_order(memory.read(rows), self.view), self.view)
        self._seen = self._parent.read()
        self._requirements = current_trackers().gradients.requirements
        self._unseen_write: CaptureError | None = None

    @property
    def contents(self) -> Value:
        self._follow()
        return self._contents

    @contents.setter
    def contents(self, value: Value) -> None:
        self._contents, self._reads = value, {}

    def read(self, *where: Any) -> Value:
        self._follow()
        return super().read(*where)

    def write(self, view: Geometry, value: Value) -> None:
        if self._parent.view.repeats_elements() or self._parent.view.interleaves():
            raise _refusal("writes to overlapping memory through")
        self._follow()
        super().write(view, value)
        rows = ops.move_axis(super().read(self.view, self._parent.dtype), self._axis, 0)
        updated = ops.scatter(self._seen, rows, [self._index], [self._axis])
        self._memory.write_place(self._parent, updated)
        internals.bump_versions([self._base])
        self._seen = self._parent.read()
        self._note_unseen_write()

    def _follow(self) -> None:
        now = self._parent.read()
        if now is self._seen:
            return
        if internals.backward_sequence_number() is not None:
            raise _refusal("changes the base of a tensor that the backward pass needs, which is")
        rows = ops.move_axis(ops.gather(now, [self._index], [self._axis]), 0, self._axis)
        self._seen, self.contents = now, strided.in_memory_order(rows, self.view)
        self._note_unseen_write()

    def _note_unseen_write(self) -> None:
        if self._unseen_write is None:
            self._unseen_write = _refusal("needs gradients through an in-place change of")
            self._requirements.append(self._require_no_gradient)

    def _require_no_gradient(self) -> None:
        has_history = self._rows.requires_grad or self._base.grad_fn is not None
        if self._unseen_write is not None and has_history:
            raise self._unseen_write

    def copy_into(self, write: Callable[[], Tensor]) -> Tensor:
        """Makes a write, and repeats it on the base for autograd to see."""
        self._follow()
        chain = self._chain()
        before = [link._unseen_write for link in chain]
        result = write()
        for link in chain:
            if torch.is_grad_enabled() and link._rows.requires_grad:
                index = [*[None] * link._axis, link._positions]
                aten.index_put_(link._base, index, link._rows)
        for link, unseen in reversed(list(zip(chain, before, strict=True))):
            link._seen, link._unseen_write = link._parent.read(), unseen
        return result

    def _chain(self) -> list[IndexedView]:
        outer = self._parent.cell
        return [self, *(outer._chain() if isinstance(outer, IndexedView) else ())]


def _refusal(what: str) -> CaptureError:
    return CaptureError(
        f"the step {what} a view at a position that depends on data. "
        "Read it as x[i].clone(), and write it as x[i] = new.",
        user_source(),
    )


def _indexed_view(x: Tensor, axis: int, start: Tensor, length: int) -> Tensor:
    start = start.to(x.device, torch.int64)
    start = torch.where(start < 0, start + x.shape[axis], start)
    positions = start + torch.arange(length, device=x.device)
    rows = x.index_select(axis, positions)
    assert isinstance(rows, CapturedTensor)
    cell = IndexedView(x, axis % x.ndim, positions, rows)
    rows.place = rows.place._replace(cell=cell, view=cell.view)
    with torch.no_grad():
        internals.set_geometry(rows, *cell.view)
    return rows


def _unknown_position(position: Any) -> Tensor | None:
    """`position` as a 0-d tensor if it depends on data, and None if the host knows it."""
    if (number := number_of(position)) is not None:
        is_known = number.has_hint() or number.fits_in_shape()
        return None if is_known else torch.full((), position, dtype=torch.int64)
    if not isinstance(position, Tensor) or position.ndim or position.dtype not in _INDEX_TYPES:
        return None
    if not are_plain(position):
        return None
    known, value = current().host_values, current_memory().read(position)
    return position if value in known.left_to_graph or known.peek(value) is None else None


def _is_indexable(x: Tensor) -> bool:
    return are_plain(x) and x.ndim > 0 and not x.is_conj() and not x.is_neg()


def narrow(original: Any, x: Tensor, dim: int, start: Any, length: int) -> Any:
    position = _unknown_position(start)
    if position is None or not _is_indexable(x):
        return NotImplemented
    if not 0 <= length <= x.shape[dim]:
        raise RuntimeError(f"narrow cannot take {length} of {x.shape[dim]} elements")
    return _indexed_view(x, dim, position, int(length))


class _Subscript(threading.local):
    """PyTorch's indexing turns a 0-d tensor into a C integer, and then selects by that."""

    index: Tensor | None = None
    place: tuple[int, int] | None = None
    """The frame and instruction that set `index`, so that one left by an error is never used."""


_subscript = _Subscript()


def _is_subscripting(frame: FrameType) -> bool:
    code = frame.f_code
    if code in SUBSCRIPTS:
        return True
    if code.co_name == "__torch_function__" and code.co_argcount > 1:
        function = frame.f_locals.get(code.co_varnames[1])
        if getattr(function, "__name__", "") in ("__getitem__", "__setitem__"):
            return True
    running = next(x for x in dis.get_instructions(code) if x.offset >= frame.f_lasti)
    return running.opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or running.argrepr == "[]"


def item(original: Any, tensor: Tensor) -> Any:
    if _unknown_position(tensor) is None or not _is_subscripting(caller := sys._getframe(2)):
        return NotImplemented
    _subscript.index, _subscript.place = tensor, (id(caller), caller.f_lasti)
    return 0


def select(original: Any, x: Tensor, dim: int, index: Any) -> Any:
    pending, _subscript.index = _subscript.index, None
    caller = sys._getframe(2)
    is_ours = pending is not None and _subscript.place == (id(caller), caller.f_lasti)
    position = pending if is_ours else _unknown_position(index)
    if position is None:
        return NotImplemented
    if not _is_indexable(x):
        return original(x, dim, int(position))  # `int` raises, since this is data.
    return _indexed_view(x, dim, position, 1).squeeze(dim)


def copy(original: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if type(target) is not CapturedTensor or not isinstance(cell := target.place.cell, IndexedView):
        return NotImplemented
    return cell.copy_into(lambda: original(target, *args, **kwargs))
