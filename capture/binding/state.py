"""A graph's state as it is now: the tensors, and a fast test that they are still the right ones."""

from __future__ import annotations

import bisect
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from operator import add, call, is_, le
from typing import Any

import torch
from torch import Tensor

from ...ir.program import writes
from ...ir.program.environment import Executable
from ...ir.program.guards import Guard, MismatchError
from ...ir.program.origins import GradOf, IsFirstStep, NumberOrigin, OptimizerNumber
from ...ir.program.program import Program
from ...ir.program.tensors import TensorInput, require_memory
from ...ir.types import FLOAT64
from .. import internals
from .aliasing import Located, SpanIndex, extent_of, overlaps, span_of
from .guards import form_of, require_metadata
from .optimizers import OptimizerGuard
from .slots import Unchanged

_data_ptr, _storage_bytes = internals.TensorBase.data_ptr, torch.UntypedStorage.nbytes


def _is_buffered_gradient(tensor: TensorInput) -> bool:
    return isinstance(tensor.origin, GradOf) and not tensor.per_call


class ResolvedState:
    """The state's tensors and the numbers' tables, looked up. Stale once any has been replaced."""

    def __init__(self, program: Program, optimizers: Sequence[OptimizerGuard]) -> None:
        rebound = {entry for guard in optimizers for entry in guard.written}
        watched: list[Guard] = []
        for guard in optimizers:
            guard.begin_step()
            watched += guard.while_unchanged(rebound)
        self.unchanged = Unchanged(watched)
        """Unlike `is_current`, this does not depend on the caller's grad mode or autocast."""
        self.tensors: dict[int, Tensor] = {}
        for index, tensor in enumerate(program.tensors):
            if not tensor.per_call and not _is_buffered_gradient(tensor):
                self.tensors[index] = tensor.origin.fetch(())
                require_metadata(self.tensors[index], tensor.metadata, tensor.name)
        self._listed = list(self.tensors.values())
        self._same_metadata = internals.metadata_check(self._listed)
        self._readers = [_reader(number, optimizers) for number in program.numbers]
        self._types = [float if number.dtype == FLOAT64 else int for number in program.numbers]
        self._checked_types: Sequence[type] = self._types

    def is_current(self) -> bool:
        return self.unchanged.holds() and self._same_metadata(*self._listed)

    def numbers(self) -> list[Any]:
        try:
            values = [
                table[key] if item is None else table[key][item]
                for table, key, item in self._readers
            ]
        except (LookupError, TypeError):
            raise MismatchError("an optimizer's hyperparameters changed their form") from None
        types = [*map(type, values)]
        if types == self._checked_types:
            return values
        for value, wanted, (_, key, _) in zip(values, self._types, self._readers, strict=True):
            if isinstance(value, Tensor) or not hasattr(value, "real") or wanted(value) != value:
                raise MismatchError(f"an optimizer's {key!r} is no longer a {wanted.__name__}")
        # An int is a fine value for a float input, as for the default weight decay of 0.
        if all(found in (int, wanted) for found, wanted in zip(types, self._types, strict=True)):
            self._checked_types = types
        return [wanted(value) for value, wanted in zip(values, self._types, strict=True)]


def _reader(
    number: NumberOrigin, optimizers: Sequence[OptimizerGuard]
) -> tuple[Any, Any, int | None]:
    """The table that holds the number, its key there, and its position if that is a tuple."""
    if isinstance(number, OptimizerNumber):
        return number.entry.container(), number.entry.key, number.item
    if isinstance(number, IsFirstStep):
        guard = next(x for x in optimizers if x.optimizer is number.optimizer)
        return vars(guard), "is_first_step", None
    return [0], 0, None  # The seed is drawn last, when the call is sure to run.


class StateLayout:
    """Which of a graph's tensors play which part, by their indices."""

    def __init__(self, program: Program) -> None:
        self.inputs = inputs = program.tensors
        state = {i: x for i, x in enumerate(inputs) if not x.per_call}
        self.gradients = [i for i, x in state.items() if _is_buffered_gradient(x)]
        self.gradient_forms = [inputs[i].metadata[:3] for i in self.gradients]
        self.named = [i for i, x in state.items() if not _is_buffered_gradient(x)]
        self.bound = [i for i, x in state.items() if x.in_graph]
        self.orders = [inputs[i].order for i in self.bound]
        self.versioned = [i for i in self.bound if inputs[i].written and inputs[i].is_versioned]
        self.located = [i for i, x in state.items() if not x.fresh]
        """Those that may share memory with another."""
        self.are_written = [inputs[i].written for i in self.located]
        self.wrapped = [(i, wrapper) for i in self.bound for wrapper in inputs[i].wrappers]
        self.wrappers = [*{id(wrapper): wrapper for _, wrapper in self.wrapped}.values()]
        self.overlaps = {x for x in program.overlaps if {*x[:2]} <= state.keys()}


class BoundState:
    """The state, handed to the back end. Stale once any of it has moved."""

    def __init__(
        self, layout: StateLayout, executable: Executable, state: dict[int, Tensor]
    ) -> None:
        self._layout, self._state, self.overlaps = layout, state, layout.overlaps
        self.gradients = self._pick(layout.gradients)
        if [*map(form_of, self.gradients)] != layout.gradient_forms:
            for index in layout.gradients:
                assumed = layout.inputs[index]
                require_metadata(state[index], assumed.metadata, assumed.name)
        for index in layout.bound:
            require_memory(state[index], layout.inputs[index].name)
        located = self._pick(layout.located)
        starts, ends = _bounds(located)
        are_apart = all(map(le, sorted(ends), sorted(starts)[1:]))
        if (set() if are_apart else overlaps(self._located(), SpanIndex())) != layout.overlaps:
            raise MismatchError("the way in which the state tensors share memory changed")
        self._wrapper_versions = internals.versions(layout.wrappers)
        for index, wrapper in layout.wrapped:
            storage, count = state[index].untyped_storage(), internals.version(wrapper) or 0
            writes.set_count(storage, id(wrapper), count)
        with torch.inference_mode(False), torch.no_grad():
            self.executable = executable.bind(self._pick(layout.bound), layout.orders)
        if [*map(_data_ptr, located)] != starts:  # Binding may move tensors.
            starts, ends = _bounds(located)
        written = sorted(itertools.compress(zip(starts, ends, strict=True), layout.are_written))
        self._written_starts = [start for start, _ in written]
        self._written_reach = [*itertools.accumulate([end for _, end in written], max)]
        self.written = [*itertools.filterfalse(Tensor.is_inference, self._pick(layout.versioned))]

    def _pick(self, indices: list[int]) -> list[Tensor]:
        return [*map(self._state.__getitem__, indices)]

    def _located(self) -> list[Located]:
        parts = zip(self._layout.located, self._layout.are_written, strict=True)
        return [Located(index, span_of(self._state[index]), written) for index, written in parts]

    @functools.cached_property
    def spans(self) -> SpanIndex[Located]:
        spans = SpanIndex[Located]()
        for located in self._located():
            spans.add(located.span, located)
        return spans

    def watch(self) -> None:
        """Notes how things are now, which `holds` compares with."""
        self._named = self._pick(self._layout.named)
        self._addresses = [*map(_data_ptr, self._named)]
        self._gradient_addresses = [*map(_data_ptr, self.gradients)]
        self._same_gradient_metadata = internals.metadata_check(self.gradients)
        # A storage that is freed and then given less memory may well get its old address.
        storages = (tensor.untyped_storage() for tensor in self._pick(self._layout.bound))
        self._storages = [weakref.ref(x) for x in storages if x.resizable()]
        self._storage_sizes = self._present_sizes()

    def _present_sizes(self) -> list[int] | None:
        try:
            return [*map(_storage_bytes, map(call, self._storages))]  # type: ignore[arg-type]
        except TypeError:  # One is gone.
            return None

    def reaches_written(self, tensors: Iterable[Tensor], extents: Iterable[int]) -> bool:
        """Whether any reaches into state that the graph writes. May err toward yes."""
        for start, extent in zip(map(_data_ptr, tensors), extents):  # noqa: B905
            earlier = bisect.bisect_left(self._written_starts, start + extent)
            if earlier and self._written_reach[earlier - 1] > start:
                return True
        return False

    def holds(self, gradients: list[Tensor]) -> bool:
        """Whether it is still valid. `GradientMemory` repeats a list only if that is unchanged."""
        if gradients is not self.gradients:
            if not (
                all(map(is_, gradients, self.gradients))
                and [*map(_data_ptr, gradients)] == self._gradient_addresses
                and self._same_gradient_metadata(*gradients)
            ):
                return False
            self.gradients = gradients
        if (wrappers := self._layout.wrappers) and (
            internals.versions(wrappers) != self._wrapper_versions
        ):
            return False
        addresses = [*map(_data_ptr, self._named)]
        is_in_place = addresses == self._addresses and self._present_sizes() == self._storage_sizes
        return is_in_place and not self.executable.wants_rebinding()


def _bounds(tensors: list[Tensor]) -> tuple[list[int], list[int]]:
    starts = [*map(_data_ptr, tensors)]
    return starts, [*map(add, starts, map(extent_of, tensors))]
