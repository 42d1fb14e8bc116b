"""The tensors that a call looks up each time, and hands to the back end as arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .aliasing import Located, extent_of, overlaps, span_of
from .captured import CapturedGraph
from .origins import Fixed, GradOf, Leaf
from .slots import MismatchError
from .state import Memory
from .trees import Flattened


class Gathered(NamedTuple):
    arguments: list[Tensor]
    tensors: dict[int, Tensor]
    """By their index among the graph's tensors."""
    new_grads: list[tuple[Tensor, Tensor]]
    """Owners, and the gradients that they get if the call succeeds."""


class Arguments:
    def __init__(self, captured: CapturedGraph) -> None:
        self._captured, inputs = captured, captured.tensors
        self._entries = [(index, entry) for index, entry in enumerate(inputs) if entry.per_call]
        self._writes = any(entry.written for entry in inputs)
        shared = {index for overlap in captured.assumptions.overlaps for index in overlap[:2]}
        self._reads_only_unshared = not any(x.written or i in shared for i, x in self._entries)
        self._state_ids = {id(x.origin.tensor) for x in inputs if isinstance(x.origin, Fixed)}
        plain = [
            (entry.origin.index, entry)
            for _, entry in self._entries
            if isinstance(entry.origin, Leaf) and not entry.traits.requires_grad
        ]
        self._are_plain = self._reads_only_unshared and len(plain) == len(self._entries)
        self._positions = [position for position, entry in plain if entry.in_graph]
        self._orders = [entry.order for _, entry in plain if entry.in_graph]
        self._permutes = any(order is not None for order in self._orders)
        self._strides: Any = None
        self._extents: list[int] = []
        """Of the leaves when they last had `_strides`. Their shapes never differ."""

    def plain(self, call: Flattened, memory: Memory) -> list[Tensor] | None:
        """The arguments, if they are only data: read, and apart from all that is written."""
        if not self._are_plain:
            return None
        leaves = call.tensors
        if self._writes:
            if call.strides != self._strides:
                self._extents, self._strides = [*map(extent_of, leaves)], call.strides
            if memory.reaches_written(leaves, self._extents):
                return None
        arguments = [*map(leaves.__getitem__, self._positions)]
        return [*map(_permuted, arguments, self._orders)] if self._permutes else arguments

    def gather(self, leaves: Sequence[Tensor], memory: Memory) -> Gathered:
        tensors, new_grads = {}, []
        for index, entry in self._entries:
            origin = entry.origin
            tensor = origin.fetch(leaves)
            if isinstance(origin, Leaf):
                if entry.traits.requires_grad and id(tensor) in self._state_ids:
                    raise MismatchError(f"{entry.name} is now also part of the state")
            elif isinstance(origin, GradOf) and tensor is None:
                owner = origin.owner.fetch(leaves)
                tensor = torch.zeros_like(owner, requires_grad=False)
                new_grads.append((owner, tensor))
            else:
                entry.traits.require(tensor, entry.name)
            tensors[index] = tensor
        shared = self._shared_memory(tensors, memory) if self._writes else ()
        arguments = []
        for index, entry in self._entries:
            if entry.in_graph:
                # The program may overwrite state before it has read an argument that lies in it.
                tensor = tensors[index].detach().clone() if index in shared else tensors[index]
                arguments.append(_permuted(tensor, entry.order))
        return Gathered(arguments, tensors, new_grads)

    def _shared_memory(self, tensors: dict[int, Tensor], memory: Memory) -> set[int]:
        given = tensors.values()
        if self._reads_only_unshared and not memory.reaches_written(given, map(extent_of, given)):
            return set()
        located = [Located(i, span_of(tensors[i]), entry.written) for i, entry in self._entries]
        found = overlaps(located, memory.spans)
        if found | memory.overlaps != self._captured.assumptions.overlaps:
            raise MismatchError("the way in which arguments and state share memory changed")
        return {index for overlap in found for index in overlap[:2]}

    def write_back(self, gathered: Gathered, outputs: Sequence[Tensor]) -> None:
        captured = self._captured
        if captured.write_backs:
            with torch.no_grad():
                for index, output in captured.write_backs:
                    target = _permuted(gathered.tensors[index], captured.tensors[index].order)
                    target.copy_(outputs[output])
        for owner, grad in gathered.new_grads:
            owner.grad = grad


def _permuted(tensor: Tensor, order: tuple[int, ...] | None) -> Tensor:
    return tensor if order is None else tensor.permute(order)
