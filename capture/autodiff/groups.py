"""Splits a backward pass into the parts that eager could run, and free, one without another."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

from ...ir.value import ancestors
from .captured import BackwardPass


class Group:
    """Some roots, with the targets that they reach and the saved tensors that they need."""

    def __init__(self, backward: BackwardPass, members: int) -> None:
        self._positions = [i for i in range(len(backward.roots)) if members >> i & 1]
        self.roots = [backward.roots[position] for position in self._positions]
        self.bits = [1 << position for position in self._positions]
        targets = enumerate(backward.targets)
        self.target_outputs: list[int | None] = [i for i, x in targets if x.reach & members]
        """Where each target's gradient is among the outputs of the backward graph."""
        self.target_recipes = [x.recipe for x in backward.targets if x.reach & members]
        inflows = {x.recipe: i for i, x in enumerate(backward.inflows, len(backward.targets))}
        self.inflow_outputs = [inflows.get(root.recipe) for root in self.roots]
        self._saved = self._needed(backward)
        if backward.refusals:
            self.target_recipes += backward.behind_refusals
            self.target_outputs += [None] * len(backward.behind_refusals)
        sources = {
            index: [i for i, root in enumerate(self.roots) if root.feeds & bit]
            for index, bit in enumerate(self.bits)
        }
        self.in_order = [(i, sources[i]) for i in TopologicalSorter(sources).static_order()]
        """The index of each root, with those of the earlier ones that it is computed from."""
        self._root_count, self._saved_count = len(backward.roots), backward.shared
        self.saved_types: list[Any] | None = None

    def _needed(self, backward: BackwardPass) -> list[int] | None:
        """The positions of its saved tensors, or None for all."""
        if len(backward.groups) == 1:
            return None
        graph = backward.ir
        outputs = (i for i in (*self.target_outputs, *self.inflow_outputs) if i is not None)
        used = set(
            ancestors([*(graph.outputs[i] for i in outputs), *(x.passed for x in graph.checks)])
        )
        saved = graph.inputs[len(graph.inputs) - backward.shared :]
        return [position for position, entry in enumerate(saved) if entry.value in used]

    def own(self, saved: list[Any]) -> list[Any]:
        return saved if self._saved is None else [saved[position] for position in self._saved]

    def offered(self, tangents: Sequence[Any], saved: Sequence[Any]) -> list[Any]:
        """A tangent for every root of the call and then all it has saved, or None for another's."""
        if self._saved is None:
            return [*tangents, *saved]
        offered = [None] * (self._root_count + self._saved_count)
        positions = (*self._positions, *(self._root_count + x for x in self._saved))
        for position, tensor in zip(positions, (*tangents, *saved), strict=True):
            offered[position] = tensor
        return offered


def groups_of(backward: BackwardPass) -> list[Group]:
    return [Group(backward, members) for members in backward.groups]
