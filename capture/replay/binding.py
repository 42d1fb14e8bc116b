"""A graph's state as it is now: the tensors, and a fast test that they are still the right ones."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ...ir.types import FLOAT64
from .. import internals
from .aliasing import Located, SpanIndex, overlaps, span_of
from .captured import CapturedGraph
from .executable import Executable
from .origins import GradOf, IsFirstStep, OptimizerNumber, Seed
from .slots import MismatchError, Unchanged

_data_ptr = internals.TensorBase.data_ptr


def is_buffered_gradient(tensor: Any) -> bool:
    return isinstance(tensor.origin, GradOf) and not tensor.per_call


class Names:
    """The state and the numbers, looked up. Stale once the user has replaced any of them."""

    def __init__(self, captured: CapturedGraph) -> None:
        assumptions = captured.assumptions
        self._unchanged = Unchanged()
        for guard in assumptions.optimizers:
            with torch.inference_mode(False):
                guard.match()
            guard.watch(self._unchanged, assumptions.rebound_entries)
        self.tensors: dict[int, Tensor] = {}
        for index, tensor in enumerate(captured.tensors):
            if not tensor.per_call and not is_buffered_gradient(tensor):
                self.tensors[index] = tensor.origin.fetch(())
                tensor.traits.require(self.tensors[index], tensor.name)
        self._listed = list(self.tensors.values())
        self._same_metadata = internals.metadata_check(self._listed)
        self._readers = [_reader(number) for number in captured.numbers]
        self._types = [float if number.dtype == FLOAT64 else int for number in captured.numbers]
        self._checked_types: Sequence[type] = self._types

    def hold(self) -> bool:
        return self._unchanged.holds() and self._same_metadata(*self._listed)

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


def _reader(number: OptimizerNumber | IsFirstStep | Seed) -> tuple[Any, Any, int | None]:
    if isinstance(number, OptimizerNumber):
        return number.entry.container(), number.entry.key, number.item
    if isinstance(number, IsFirstStep):
        return vars(number.guard), "is_first_step", None
    return [0], 0, None  # The seed is drawn last, when the call is sure to run.


class Memory:
    """The state, handed to the back end. Stale once any of it has moved."""

    def __init__(
        self, captured: CapturedGraph, executable: Executable, state: dict[int, Tensor]
    ) -> None:
        inputs = captured.tensors
        indices = sorted(state)
        self._gradients = [state[i] for i in indices if is_buffered_gradient(inputs[i])]
        for index in indices:
            if is_buffered_gradient(inputs[index]):
                inputs[index].traits.require(state[index], inputs[index].name)
        self.overlaps = overlaps(self._located(captured, state), SpanIndex())
        expected = captured.assumptions.overlaps
        if self.overlaps != {x for x in expected if x[0] in state and x[1] in state}:
            raise MismatchError("the way in which the state tensors share memory changed")
        used = [index for index in indices if inputs[index].in_graph]
        with torch.inference_mode(False), torch.no_grad():
            self.executable = executable.bind(
                [state[index] for index in used], [inputs[index].order for index in used]
            )
        # Binding may have moved tensors, so addresses are taken after it.
        self.spans: SpanIndex[Located] = SpanIndex()
        everything = self._located(captured, state)
        for located in everything:
            self.spans.add(located.span, located)
        written = sorted(located.span for located in everything if located.written)
        self._written_starts = [span.start for span in written]
        self._written_reach = list(itertools.accumulate((span.end for span in written), max))
        self._named = [state[i] for i in indices if not is_buffered_gradient(inputs[i])]
        self._addresses = [*map(_data_ptr, self._named)]
        self._gradient_addresses = [*map(_data_ptr, self._gradients)]
        self._same_gradient_metadata = internals.metadata_check(self._gradients)
        self.written = [
            state[index]
            for index in used
            if inputs[index].written and not state[index].is_inference()
        ]

    @staticmethod
    def _located(captured: CapturedGraph, state: dict[int, Tensor]) -> list[Located]:
        inputs = captured.tensors
        return [
            Located(index, span_of(tensor), inputs[index].written)
            for index, tensor in state.items()
            if not inputs[index].fresh
        ]

    def reaches_written(self, tensors: Iterable[Tensor], extents: Iterable[int]) -> bool:
        """Whether any reaches into state that the graph writes. May err toward yes."""
        for start, extent in zip(map(_data_ptr, tensors), extents):  # noqa: B905
            earlier = bisect.bisect_left(self._written_starts, start + extent)
            if earlier and self._written_reach[earlier - 1] > start:
                return True
        return False

    def holds(self, gradients: list[Tensor]) -> bool:
        """`GradientMemory` gives the same list again only while nothing in it has changed."""
        if gradients is not self._gradients:
            if not (
                all(map(is_, gradients, self._gradients))
                and [*map(_data_ptr, gradients)] == self._gradient_addresses
                and self._same_gradient_metadata(*gradients)
            ):
                return False
            self._gradients = gradients
        return [
            *map(_data_ptr, self._named)
        ] == self._addresses and not self.executable.wants_rebinding()
