"""Reads, writes and creates the tensors of one capture, whether they are captured or real."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.ops.strided import Geometry
from ...ir.program.origins import Fixed, GradOf, Leaf, Origin
from ...ir.sizes import Size
from ...ir.source import origin
from ...ir.types import Array
from ...ir.value import Value
from .. import internals
from ..binding.trees import plain_attributes
from ..context import CurrentPart, outside_scope, suspended
from ..dtypes import to_array, torch_dtype
from ..frames import user_source
from ..recording.recorder import Recorder
from ..scalars.numbers import Number
from ..shapes.named_sizes import NamedSizes
from ..shapes.named_views import same
from .captured import CapturedTensor
from .cells import Cell, External, Place
from .externals import Externals, propagate_write


class TensorMemory:
    def __init__(self, recorder: Recorder, named_sizes: NamedSizes | None) -> None:
        self.recorder, self.named_sizes = recorder, named_sizes
        self.externals = Externals()
        self.journal: dict[Cell, Value] | None = None
        """Set it to a dict to collect what each cell holds before its first write, for undoing."""
        self.before_access: Callable[[Place], None] | None = None
        """Is told of each read and write, while a collective is writing somewhere."""
        # By id. Holding the tensor stops Python from reusing its id.
        self._origins: dict[int, tuple[Tensor, Origin]] = {}
        self._host_readable: set[int] = set()
        self._copies: dict[Cell, list[Place]] = collections.defaultdict(list)

    def locate(self, real: Tensor, where: Origin, host_readable: bool = False) -> None:
        """Says that each call must look `real` up at `where`, if the step goes on to use it."""
        self._origins[id(real)] = real, where
        if host_readable:
            self._host_readable.add(id(real))

    def is_located(self, real: Tensor) -> bool:
        return id(real) in self._origins

    def move_gradient(self, old_owner: Origin, new: GradOf) -> None:
        """For a tensor that each call turns out to find somewhere else."""
        for external in self.externals.all:
            if isinstance(external.origin, GradOf) and external.origin.owner is old_owner:
                external.origin = new
        for key, (real, where) in self._origins.items():
            if isinstance(where, GradOf) and where.owner is old_owner:
                self._origins[key] = real, new

    def place(self, tensor: Tensor) -> Place:
        if not isinstance(tensor, CapturedTensor):
            return self.external(tensor).place
        if tensor.recorder is not self.recorder:
            raise outside_scope(tensor.made_at)
        return tensor.place

    def external(self, real: Tensor) -> External:
        external = self.externals.find(real)
        if external is None:
            with suspended():
                _, found = self._origins.get(id(real), (real, Fixed(real)))
                external = self.externals.add_real(real, found)
                if id(real) in self._host_readable:
                    self.recorder.host_values.offer(external.placeholder, to_array(real))
        return external

    def id_of(self, tensor: Tensor) -> int:
        """The number by which an error message names this tensor."""
        return tensor.capture_id if isinstance(tensor, CapturedTensor) else next(self.recorder.ids)

    def read(self, tensor: Tensor) -> Value:
        place = self.place(tensor)
        if self.before_access is not None:
            self.before_access(place)
        if place.cell.external is not None:
            place.cell.external.was_read = True
        return _lazy_signs(tensor, place.read())

    def constant(self, tensor: Tensor) -> Array | None:
        """The contents of `tensor`, if they are the same on every call."""
        return self.recorder.host_values.constant(self.read(tensor))

    def write(self, tensor: Tensor, value: Value, repeats_allowed: bool = False) -> None:
        place = self.place(tensor)
        if place.view.repeats_elements() and not repeats_allowed:
            raise RuntimeError(
                "more than one element of the written-to tensor refers to a single memory "
                "location. Please clone() the tensor before performing the operation."
            )
        value = ops.broadcast(ops.cast(value, place.dtype), place.view.shape)
        self.write_place(place, _lazy_signs(tensor, value))

    def write_place(self, place: Place, value: Value) -> None:
        if self.before_access is not None:
            self.before_access(place)
        external = place.cell.external
        sharing = [] if external is None else self.externals.note_write(external)
        if self.journal is not None:
            for cell in (place.cell, *(other.cell for other in sharing)):
                self.journal.setdefault(cell, cell.contents)
        if self.named_sizes is not None:
            self._constrain_copies(place.cell, self.named_sizes)
        place.cell.write(place.view, value)
        for other in sharing:
            assert external is not None
            propagate_write(external, other)

    def tensor_at(self, place: Place) -> CapturedTensor:
        view, sizes = place.view, self.named_sizes
        shape, strides, offset = view if sizes is None else sizes.for_torch(view)
        tensor = internals.wrapper_tensor(
            CapturedTensor,
            shape,
            strides=strides,
            storage_offset=offset,
            dtype=torch_dtype(place.dtype),
            device=place.device,
        )
        tensor.place, tensor.recorder = place, self.recorder
        tensor.capture_id, tensor.made_at = next(self.recorder.ids), origin.source
        return tensor

    def new_tensor(self, value: Value, view: Geometry, device: torch.device) -> CapturedTensor:
        return self.tensor_at(Place(Cell.holding(value, view), view, value.dtype, device))

    def stand_in(self, external: External) -> CapturedTensor:
        """A captured tensor for an input that each call supplies, or that does not exist yet."""
        return self.tensor_at(self.externals.add(external).home)

    def argument(self, example: Tensor, leaf: Leaf, name: str) -> tuple[External, CapturedTensor]:
        view = None if self.named_sizes is None else self.named_sizes.view_of(example, leaf, name)
        external = External.of(example, leaf, view)
        with torch.inference_mode(example.is_inference()):
            stand_in = self.stand_in(external)
            stand_in.requires_grad = example.requires_grad
        vars(stand_in).update(plain_attributes(example) | vars(stand_in))
        if isinstance(example, torch.nn.Parameter):
            internals.mark_as_parameter(stand_in)
        return external, stand_in

    def reshape_in_place(self, tensor: Tensor, view: Geometry) -> None:
        place = self.place(tensor)
        if view == place.view:
            return
        external = place.cell.external
        if not isinstance(tensor, CapturedTensor) or (external and place is external.home):
            raise CaptureError(
                "the step changes the shape or strides of a tensor from outside it. "
                "Use the form without the trailing underscore, and keep its result.",
                user_source(),
            )
        memory = place.cell.contents
        if external is None and (missing := view.offset + view.span - memory.size) > 0:
            place.cell.contents = ops.pad(ops.reshape(memory, (memory.size,)), [(0, missing, 0)])
        tensor.place = place._replace(view=view)
        internals.set_geometry(
            tensor, *(view if self.named_sizes is None else self.named_sizes.for_torch(view))
        )

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        old, new = self.place(tensor), self.place(data)
        if old == new:  # As in `p.data -= step`.
            return
        if (new.view.shape, new.dtype, new.device) != (old.view.shape, old.dtype, old.device):
            raise CaptureError(
                "assigning to .data during capture must keep the shape, dtype and device. "
                "Convert the model before the step.",
                user_source(),
            )
        if new.view.strides != old.view.strides:
            new = self.new_tensor(new.read(), old.view, old.device).place
        external: External | None
        if not isinstance(tensor, CapturedTensor):
            external = self.external(tensor)
        else:
            external = next((x for x in self.externals.all if x.place is old), None)
            tensor.place = new
        if external is not None:
            external.place = external.home if new == external.home else new

    def note_absolute_view(self, base: Tensor) -> None:
        """`as_strided` counts from the start of the storage, not from the tensor's own start."""
        if (external := self.place(base).cell.external) is not None:
            self.externals.offset_matters.add(external)

    def note_copy(self, source: Place, copy: Place) -> None:
        """Where a named size is 1, eager's `contiguous` and `reshape` may return a view instead."""
        if copy.view.memory_order() != source.view.memory_order() or not source.view.is_dense():
            for cell in (source.cell, copy.cell):
                self._copies[cell].append(source)

    def _constrain_copies(self, written: Cell, named_sizes: NamedSizes) -> None:
        """A write tells a view from a copy, so the graph then depends on which sizes are 1."""
        for source in self._copies.pop(written, ()):
            named_sizes.layout_matters |= source.cell.external is not None
            for size in source.view.shape:
                if isinstance(size, Size):
                    same(size, 1)

    def number(self, tensor: Tensor) -> Number:
        """The only element of `tensor`."""
        self.recorder.begin_op()
        if (count := math.prod(tensor.shape)) != 1:
            raise RuntimeError(f"a Tensor with {count} elements cannot be converted to Scalar")
        return Number(ops.reshape(self.read(tensor), ()), self.recorder, self.id_of(tensor))

    def item(self, tensor: Tensor) -> Any:
        """A plain number if it can never change, and otherwise a symbolic one."""
        number = self.number(tensor)
        # An optimizer's first step is journaled. Its step count is constant only in that step.
        known = self.recorder.host_values.constant(number.value) if self.journal is None else None
        return number.symbolic() if known is None else known.item()


current_memory: CurrentPart[TensorMemory] = CurrentPart()


def _lazy_signs(tensor: Tensor, value: Value) -> Value:
    """Applies a view's lazy conjugation and negation. Each is its own inverse."""
    value = ops.conj(value) if tensor.is_conj() else value
    return -value if tensor.is_neg() else value
