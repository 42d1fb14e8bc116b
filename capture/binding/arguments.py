"""The tensors that a call looks up each time, and hands to the back end as arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ir.program.guards import MismatchError
from ...ir.program.origins import Fixed, GradOf, Leaf
from ...ir.program.program import Program
from ...ir.program.tensors import require_memory
from .aliasing import Located, extent_of, overlaps, span_of
from .guards import require_metadata
from .state import BoundState
from .trees import Flattened


class Gathered(NamedTuple):
    arguments: list[Tensor]
    tensors: dict[int, Tensor]
    """By their index among the graph's tensors."""
    new_grads: list[tuple[Tensor, Tensor]]
    """Owners, and the gradients that they get if the call succeeds."""


class Arguments:
    def __init__(self, program: Program) -> None:
        self._program, inputs = program, program.tensors
        self._entries = [(index, entry) for index, entry in enumerate(inputs) if entry.per_call]
        self._writes = any(entry.written for entry in inputs)
        shared = {index for overlap in program.overlaps for index in overlap[:2]}
        self._reads_only_unshared = not any(x.written or i in shared for i, x in self._entries)
        self._state_ids = {id(x.origin.tensor) for x in inputs if isinstance(x.origin, Fixed)}
        plain = [
            (entry.origin.index, entry)
            for _, entry in self._entries
            if isinstance(entry.origin, Leaf) and not entry.metadata.requires_grad
        ]
        self._are_plain = self._reads_only_unshared and len(plain) == len(self._entries)
        self._positions = [position for position, entry in plain if entry.in_graph]
        self._orders = [entry.order for _, entry in plain if entry.in_graph]
        self._names = [(position, entry.name) for position, entry in plain if entry.in_graph]
        self._permutes = any(order is not None for order in self._orders)
        self._strides: Any = None
        self._extents: list[int] = []
        """The bytes that each leaf spans, kept for as long as their strides equal `_strides`."""

    def plain(self, call: Flattened, state: BoundState) -> list[Tensor] | None:
        """The fast path: the arguments, if they are only read and overlap nothing written."""
        if not self._are_plain:
            return None
        leaves = call.tensors
        for position, name in self._names:
            require_memory(leaves[position], name)
        if self._writes:
            if call.strides != self._strides:
                self._extents, self._strides = [*map(extent_of, leaves)], call.strides
            if state.reaches_written(leaves, self._extents):
                return None
        arguments = [*map(leaves.__getitem__, self._positions)]
        return [*map(_permuted, arguments, self._orders)] if self._permutes else arguments

    def gather(self, leaves: Sequence[Tensor], state: BoundState) -> Gathered:
        """The general path, which also finds gradients, optimizer entries and shared memory."""
        tensors, new_grads = {}, []
        for index, entry in self._entries:
            origin = entry.origin
            tensor = origin.fetch(leaves)
            if isinstance(origin, Leaf):
                if entry.metadata.requires_grad and id(tensor) in self._state_ids:
                    raise MismatchError(f"{entry.name} is now also part of the state")
            elif isinstance(origin, GradOf) and tensor is None:
                owner = origin.owner.fetch(leaves)
                tensor = torch.zeros_like(owner, requires_grad=False)
                new_grads.append((owner, tensor))
            else:
                require_metadata(tensor, entry.metadata, entry.name)
            if entry.in_graph:
                require_memory(tensor, entry.name)
            tensors[index] = tensor
        shared = self._shared_memory(tensors, state) if self._writes else ()
        arguments = []
        for index, entry in self._entries:
            if entry.in_graph:
                # The program may overwrite state before it has read an argument that lies in it.
                tensor = tensors[index].detach().clone() if index in shared else tensors[index]
                arguments.append(_permuted(tensor, entry.order))
        return Gathered(arguments, tensors, new_grads)

    def _shared_memory(self, tensors: dict[int, Tensor], state: BoundState) -> set[int]:
        given = tensors.values()
        if self._reads_only_unshared and not state.reaches_written(given, map(extent_of, given)):
            return set()
        located = [Located(i, span_of(tensors[i]), entry.written) for i, entry in self._entries]
        found = overlaps(located, state.spans)
        if found | state.overlaps != self._program.overlaps:
            raise MismatchError("the way in which arguments and state share memory changed")
        return {index for overlap in found for index in overlap[:2]}

    def write_back(self, gathered: Gathered, outputs: Sequence[Tensor]) -> None:
        program = self._program
        if program.write_backs:
            with torch.no_grad():
                for index, output in program.write_backs:
                    target = _permuted(gathered.tensors[index], program.tensors[index].order)
                    target.copy_(outputs[output])
        for owner, grad in gathered.new_grads:
            owner.grad = grad


def _permuted(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    return tensor if order is None else tensor.permute(order)
