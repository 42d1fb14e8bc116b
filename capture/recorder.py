"""The state of one capture, from its first op to the restoring of all that it touched."""

from __future__ import annotations

import contextlib
import itertools
import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..ir import ops
from ..ir.errors import CaptureError, NodeLimitError, ScopeActiveError, ScopeCompletedError
from ..ir.graph import Check, Graph
from ..ir.interrupts import Uninterrupted
from ..ir.passes import simplify
from ..ir.passes.rewrite import Rules, rewrite
from ..ir.source import origin
from ..ir.value import Value
from . import interception, internals, overrides
from .binding.guards import ambient_modes
from .binding.origins import Fixed, Leaf, NumberOrigin, Origin
from .binding.trees import plain_attributes
from .context import active, outside_scope, suspended
from .dispatch import RecordingMode
from .dtypes import to_array
from .dynamic.sizes import NamedSizes
from .externals import External, Externals, show_write
from .frames import OpSources, raised_at, user_source
from .geometry import Geometry
from .host import HostValues, no_value
from .interrupts import InterruptedBetweenOps
from .memory import Cell, Place
from .numbers import Number, expire, number_of
from .tensor import CapturedTensor
from .tracking.gradients import Gradients
from .tracking.objects import ObjectWatcher
from .tracking.optimizers import Optimizers
from .tracking.randomness import Randomness


class Recorder:
    def __init__(self, max_nodes: int, named: NamedSizes | None = None) -> None:
        self.named = named
        self.ids = itertools.count()
        self.mode = RecordingMode(self)
        self.modes = ambient_modes()
        self.externals = Externals()
        self.host = HostValues()
        self.checks: list[Check] = []
        self.numbers: dict[Value, NumberOrigin] = {}
        self.symbolics: list[weakref.ref[Any]] = []
        self.objects = ObjectWatcher(interception.record_functions_in)
        self.gradients = Gradients(self)
        self.optimizers = Optimizers(self)
        self.randomness = Randomness(self)
        # For real tensors that a call must look up afresh, by id. The tensor keeps the id taken.
        self.origins: dict[int, tuple[Tensor, Origin]] = {}
        self.host_readable: set[int] = set()
        self.offset_matters: set[External] = set()
        # While it is a dict: what each cell held before its first write.
        self.journal: dict[Cell, Value] | None = None
        # Set within stock code that branches on data only to raise this message.
        self.raises_if_true: str | None = None
        self.completed = False
        self._max_nodes, self._op_count = max_nodes, 0
        self._sources = OpSources(self.objects.labels)
        self._undo, self._interrupts = contextlib.ExitStack(), InterruptedBetweenOps()

    def start(self) -> None:
        """The caller must reach `stop`, even if this raises."""
        if active.recorder is not None:
            raise ScopeActiveError(
                "this thread is already capturing. Complete and leave that scope first.",
                user_source(),
            )
        undo = self._undo
        undo.enter_context(self._interrupts)
        with Uninterrupted():
            # Autocast's cached copies of weights must cross neither into the graph nor out of it.
            torch.clear_autocast_cache()
            undo.callback(torch.clear_autocast_cache)
            undo.enter_context(interception.installed())
            # One thread, since a GPU's backward pass would otherwise run on another.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(self.mode)
            undo.enter_context(overrides.enabled())
            if self.named is not None:
                undo.enter_context(self.named.active(self))
            active.recorder = self
            undo.callback(setattr, active, "recorder", None)
            undo.callback(setattr, origin, "source", None)
            undo.callback(self.close)

    def stop(self) -> None:
        self._undo.close()

    def explain(self, error: BaseException | None) -> None:
        """Raises our own error in place of one that torch words in terms of its internals."""
        if error is not None and internals.is_data_access(error):
            raise no_value(next(self.ids), read_at=raised_at(error)) from error
        if isinstance(error, IndexError) and "(got CapturedInt)" in str(error):
            raise CaptureError(
                "the step indexes a tensor with a number from .item(), which exists only when the "
                "compiled program runs. Leave out the .item(): a 0-d tensor works as an index.",
                raised_at(error),
            ) from error

    def close(self) -> None:
        """Puts every real tensor and object back as it was. No op is recorded after this."""
        if not self.completed:
            with Uninterrupted(), suspended():
                self.completed = True
                for part in (self.optimizers, self.objects, self.gradients, self.externals):
                    part.restore()
                self.randomness.restore()
                for reference in self.symbolics:
                    if (symbolic := reference()) is not None:
                        expire(symbolic)

    def require_open(self) -> None:
        if self.completed:
            raise ScopeCompletedError(
                "this scope is complete, and records nothing more. "
                "Move the line before scope.complete, or after the with block.",
                user_source(),
            )

    def begin_op(self) -> None:
        self.require_open()
        self._interrupts.deliver()
        self._op_count += 1
        if self._op_count > self._max_nodes:
            raise NodeLimitError(
                f"the capture passed {self._max_nodes} operations. A Python loop is unrolled, so "
                "compile its body instead, or raise ws.Options(max_nodes=...).",
                user_source(),
            )
        origin.source = self._sources.current()

    def for_torch(self, view: Geometry) -> Geometry:
        return view if self.named is None else self.named.for_torch(view)

    def simplified(self, graph: Graph, fixed: Mapping[Value, Value] | None = None) -> Graph:
        """Most rewrites compare sizes, so with named ones they wait for binding."""
        return simplify(graph, fixed) if self.named is None else rewrite(graph, Rules(), fixed)

    def place(self, tensor: Tensor) -> Place:
        if not isinstance(tensor, CapturedTensor):
            return self.external(tensor).place
        if tensor.recorder is not self:
            raise outside_scope(tensor.made_at)
        return tensor.place

    def external(self, real: Tensor) -> External:
        external = self.externals.find(real)
        if external is None:
            with suspended():
                _, found = self.origins.get(id(real), (real, Fixed(real)))
                external = self.externals.add_real(real, found)
                if id(real) in self.host_readable:
                    self.host.offer(external.placeholder, to_array(real))
        return external

    def id_of(self, tensor: Tensor) -> int:
        """The number by which an error message names this tensor."""
        return tensor.capture_id if isinstance(tensor, CapturedTensor) else next(self.ids)

    def read(self, tensor: Tensor) -> Value:
        place = self.place(tensor)
        if place.cell.external is not None:
            place.cell.external.was_read = True
        return _lazy_signs(tensor, place.read())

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
        external = place.cell.external
        sharing = [] if external is None else self.externals.note_write(external)
        if self.journal is not None:
            for cell in (place.cell, *(other.cell for other in sharing)):
                self.journal.setdefault(cell, cell.contents)
        if self.named is not None:
            self.named.note_write(place.cell)
        place.cell.write(place.view, value)
        for other in sharing:
            assert external is not None
            show_write(external, other)

    def new_tensor(self, value: Value, view: Geometry, device: torch.device) -> CapturedTensor:
        return CapturedTensor.at(Place(Cell.holding(value, view), view, value.dtype, device), self)

    def stand_in(self, external: External) -> CapturedTensor:
        """A tensor for an input that will be another object, or does not exist yet."""
        return CapturedTensor.at(self.externals.add(external).home, self)

    def argument(self, example: Tensor, leaf: Leaf) -> tuple[External, CapturedTensor]:
        view = None if self.named is None else self.named.view_of(example, leaf)
        external = External.of(example, leaf, view)
        with torch.inference_mode(example.is_inference()):
            stand_in = self.stand_in(external)
            stand_in.requires_grad = example.requires_grad
        vars(stand_in).update(plain_attributes(example) | vars(stand_in))
        if isinstance(example, torch.nn.Parameter):
            internals.mark_as_parameter(stand_in)
        self.gradients.add_argument(stand_in, external)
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
        internals.set_geometry(tensor, *self.for_torch(view))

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

    def note_absolute_view(self, place: Place) -> None:
        """`as_strided` counts from the start of the storage, not from the tensor's own start."""
        if place.cell.external is not None:
            self.offset_matters.add(place.cell.external)

    def item(self, tensor: Tensor) -> Number:
        self.begin_op()
        if (count := math.prod(tensor.shape)) != 1:
            raise RuntimeError(f"a Tensor with {count} elements cannot be converted to Scalar")
        return Number(ops.reshape(self.read(tensor), ()), self, self.id_of(tensor))

    def number_input(self, found: NumberOrigin, current: float | None) -> Number:
        """A number that each call supplies. With its `current` value, Python may branch on it."""
        placeholder = ops.placeholder(found.dtype)
        self.numbers[placeholder] = found
        if current is not None:
            self.host.offer(placeholder, ops.constant(current, found.dtype).attrs["data"])
        return Number(placeholder, self, next(self.ids))

    def own_number(self, symbolic: Any) -> Number:
        number = number_of(symbolic)
        if number is None or number.recorder is not self:
            raise outside_scope()
        return number


def _lazy_signs(tensor: Tensor, value: Value) -> Value:
    """Applies, or equally undoes, the conjugation and negation that a view may only flag."""
    value = ops.conj(value) if tensor.is_conj() else value
    return -value if tensor.is_neg() else value
