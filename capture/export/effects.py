"""A step's effects on Python objects, for a program that has no such objects.

An effect that the next call would read becomes an update of state. Nobody could see the others.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...ir import ops
from ...ir.program.effects import Store
from ...ir.program.guards import Guard, HasGrad, first_violation
from ...ir.program.origins import Attribute, Entry, Fixed, GradOf, Slot
from ...ir.program.trees import Constant, Container, Copy, NumberAt, TensorAt, Tree, builder
from ...ir.types import FLOAT64, INT64
from ..binding.trees import split
from .saved_graph import SavedGraph, entry_key, first_call_differs


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class EffectsAsUpdates:
    def __init__(self, graph: SavedGraph, object_guards: list[Guard]) -> None:
        self._graph, self._program, self._state = graph, graph.program, graph.state
        self._object_guards = object_guards
        self._carried: dict[str, TensorAt] = {}

    def add_all(self) -> None:
        for effect in self._program.effects:
            match effect:
                case Store(Slot() as slot, value):
                    self._store_in_slot(slot, value)
                case Store(Entry() as entry, value):
                    self._store_in_optimizer(entry, value)
                case Store(Attribute() as attribute, value):
                    self._store_on_tensor(attribute, value)
        self._require_same_gradients()

    def _store_on_tensor(self, attribute: Attribute, value: Tree) -> None:
        graph, owner = self._graph, attribute.owner
        if attribute.name == "data":
            graph.assign_data(owner, value)  # type: ignore[arg-type]
            return
        if not isinstance(attribute, GradOf):
            if isinstance(owner, Fixed) and Constant.of(attribute.fetch(())) != value:
                raise first_call_differs(f"a tensor's {attribute.name}")
            return
        for index, saved in graph.saved.items():
            origin = self._program.tensors[index].origin
            if isinstance(origin, GradOf) and origin.owner is owner:
                zeros = ops.full_like(graph.final[index], 0)
                graph.write(saved, graph.value(value) if isinstance(value, TensorAt) else zeros)

    def _store_in_slot(self, slot: Slot, value: Tree) -> None:
        old, rebound = slot.fetch(self._graph.leaves), self._program.signature.rebound
        if not any(x.container is slot.container and x.key == slot.key for x, _ in rebound):
            self._require_guards_survive(slot, value)
            if not (isinstance(old, Tensor) and self._state.key_of(old) in self._state.tensors):
                return
        self._carry(old, value, slot.label)

    def _require_guards_survive(self, slot: Slot, value: Tree) -> None:
        program, old = self._program, slot.fetch(self._graph.leaves)
        zero = torch.tensor(0, device="cpu")  # An integer, since a torch.Size may be built of it.
        zeros = [zero] * len([*program.recipes, *program.graph.outputs])
        slot.store(
            self._graph.leaves,
            builder(value)([*zeros, *reversed(self._graph.leaves.objects)], zeros),
        )
        try:
            if first_violation(self._object_guards, self._graph.leaves) is not None:
                raise first_call_differs(slot.label)
        finally:
            slot.store(self._graph.leaves, old)

    def _store_in_optimizer(self, entry: Entry, value: Tree) -> None:
        old, key = entry.fetch(), entry_key(entry, None)
        self._state.note_written(entry)
        if _is_number(old) and isinstance(value, NumberAt):
            new = self._program.graph.outputs[value.position]
        elif _is_number(old) and isinstance(value, Constant) and _is_number(value.value):
            new = ops.constant(value.value)
        else:
            self._carry(old, value, str(entry))
            return
        if key in self._state.tensors:
            saved = self._state.add(old, entry.key, key)
            if new.dtype == FLOAT64 and saved.type.dtype == INT64:
                raise first_call_differs(f"{entry} from an int to a float")
            self._graph.write(saved, ops.cast(ops.reshape(new, ()), saved.type.dtype))

    def _carry(self, old: Any, new: Tree, label: str) -> None:
        """Makes the tensors in `old` state, which the call leaves holding those in `new`."""
        if isinstance(old, Tensor) and isinstance(new, TensorAt):
            saved = self._state.add(old, label)
            if self._carried.setdefault(saved.name, new) != new:
                raise first_call_differs(f"which tensors in {label} are the same")
            self._graph.write(saved, self._graph.value(new))
            return
        if isinstance(new, Constant) and (opened := split(new.value)) is not None:
            new = opened._replace(children=[*map(Constant.of, opened.children)])
        if isinstance(new, Container) and (opened := split(old)) and opened.kind == new.kind:
            if len(opened.children) != len(new.children):
                raise first_call_differs(f"the length of {label}")
            for old_child, new_child in zip(opened.children, new.children, strict=True):
                self._carry(old_child, new_child, label)
        elif (
            not isinstance(new, Constant | Copy)
            or isinstance(new.value, Tensor)
            or repr(old) != repr(new.value)
        ):
            raise first_call_differs(label)

    def _require_same_gradients(self) -> None:
        """Where the step asks whether a gradient is None, the answer has to stay the same."""
        written = (tensor.origin for tensor in self._program.tensors if tensor.written)
        made = {origin.owner for origin in written if isinstance(origin, GradOf)}
        for guard in self._program.guards:
            match guard:
                case HasGrad(Fixed() as owner, False, name) if owner in made:
                    raise first_call_differs(f"whether {name}.grad is None")
