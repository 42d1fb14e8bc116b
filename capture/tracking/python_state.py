"""Turns what the tracer has recorded into a program's guards, looked-up objects and effects.

An outer object is fixed, and guarded by its identity, or else loose: each call finds its own, by
the path by which the step has read it. It is loose if every such path leads through a slot that has
been seen to change, or that the step itself rebinds.
"""

from __future__ import annotations

import collections
import functools
import types
import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from torch import Tensor

from ...ir.program.effects import Effect, Invoke, Store
from ...ir.program.guards import Guard, HasLength, Holds, IsState, Reads, is_plain
from ...ir.program.origins import MISSING, Field, Fixed, Found, GradOf, Leaf, Slot
from ...ir.program.signature import Rebound
from ...ir.program.trees import Constant, ObjectAt, Tree
from ...ir.program.trees import Container as Node
from ..binding import fields
from ..binding.slots import Unchanged
from ..binding.trees import Flattened, is_number
from ..tensors.memory import TensorMemory
from ..tracing.history import child
from ..tracing.outer import Outer
from ..tracing.state import OuterState
from ..tracing.tracer import Tracer
from .graph_policy import GraphPolicy, module_tables, require_no_new_parameter
from .python_changes import Assignment, Change, changes_of


class PythonState:
    def __init__(
        self,
        tracer: Tracer,
        memory: TensorMemory,
        call: Flattened,
        changes: Iterable[Change],
        declared: Container[int] | None,
    ) -> None:
        """`call` is a fork, to which the objects and tensors that each call looks up are added."""
        self._tracer, self._state, self._memory, self._call = tracer, tracer.state, memory, call
        state = tracer.state
        self._policy = GraphPolicy(state, memory, declared) if state.is_for_graph else None
        self._replayed, self._once = list(changes), list[Change]()
        if self._policy is not None:
            self._replayed, self._once = self._policy.sort(self._replayed)
        else:
            tables = module_tables(state)
            for change in self._replayed:
                require_no_new_parameter(change, tables, state.known)
        for change in self._replayed:
            keys = [change.key] if isinstance(change, Assignment) else change.outer.reads
            if isinstance(change, Assignment) or change.replaces:
                state.varying.update((change.outer, key) for key in keys)
        self.rebound: list[Rebound] = [*state.sized.arguments] if state.sized else []
        self._places: dict[Outer, Found | Leaf] = {}
        """Where a call has each loose object."""
        self._loose = self._find_loose()
        self._looked_up: set[tuple[Outer, Any]] = set()
        self._resolved = 0
        self._argument_guards = [*self._place_arguments()]
        self._resolve()

    def _child(self, outer: Outer, key: Any) -> Outer | None:
        value = outer.reads[key]
        if is_plain(value) and (outer, key) not in self._state.varying:
            return None
        return self._state.known.get(id(value))

    def _find_loose(self) -> set[Outer]:
        state, follow = self._state, collections.defaultdict(list)
        fixed = [x for x in state.records() if x.is_pinned or self._is_found_otherwise(x)]
        reached = set(state.loose_arguments)
        for outer, key in state.log:
            if (held := self._child(outer, key)) is None:
                continue
            reached.add(held)
            is_constant = type(key) is Field and key.is_constant
            if is_constant or (outer, key) not in state.varying:
                follow[outer].append(held)
            if is_constant and outer.stored(key) is not held.value:  # A new view of an array.
                follow[held].append(outer)
        loose = reached
        while fixed:
            loose.discard(outer := fixed.pop())
            fixed += follow.pop(outer, ())
        return loose

    def _is_found_otherwise(self, outer: Outer) -> bool:
        return isinstance(outer.value, Tensor) and self._memory.is_located(outer.value)

    def _place_arguments(self) -> Iterator[Guard]:
        for outer, place in self._state.loose_arguments.items():
            if outer in self._loose or isinstance(place, Leaf):
                self._places[outer] = place
            if outer not in self._loose:
                yield IsState(place, outer.value)

    def _slot(self, outer: Outer, key: Any) -> Slot:
        return Slot(self._places.get(outer, outer.value), key, outer.label_of(key))

    def _resolve(self) -> None:
        """Lists the lookups. It runs again after the backward pass, whose hooks may read more."""
        call, log, sized = self._call, self._state.log, self._state.sized
        for outer, key in log[self._resolved :]:
            value, held = outer.reads[key], self._child(outer, key)
            if (number := self._state.number_inputs.get((outer, key))) is not None:
                tree = call.find(value)
                number.index = tree.position  # type: ignore[union-attr]
            elif sized is not None and (outer, key) in sized.numbers:
                tree = Constant(int, sized.numbers[outer, key])
            elif held is None or held not in self._loose:
                continue
            elif isinstance(value, Tensor):
                tree = call.describe(value)
                leaf = self._places.setdefault(held, Leaf(call.position(value)))
                self._make_argument(value, leaf)  # type: ignore[arg-type]
                if sized is not None and id(value) in sized.leaves:
                    sized.leaves[id(value)].index = leaf.index
            else:
                tree = call.find(value)
                self._places.setdefault(held, Found(tree.position, label=held.label))  # type: ignore[union-attr]
            self.rebound.append(Rebound(self._slot(outer, key), tree))
            self._looked_up.add((outer, key))
        self._resolved = len(log)

    def _make_argument(self, tensor: Tensor, leaf: Leaf) -> None:
        memory = self._memory
        external = memory.externals.find(tensor)
        if external is None:
            memory.locate(tensor, leaf)
        elif isinstance(old := external.origin, Fixed):
            external.origin = leaf
            memory.move_gradient(old, GradOf(leaf))

    def tree_of(self, value: Any) -> Tree | None:
        """How a call refers to an outer object. None if it is the step's own."""
        if (outer := self._state.known.get(id(value))) is None:
            return None
        place = self._places.get(outer)
        if isinstance(place, Found):
            return ObjectAt(place.index, type(outer.value))
        return Constant.of(outer.value)

    def is_loose(self, value: Any) -> bool:
        return self._state.known.get(id(value)) in self._places

    def effects(self, tree_in: Callable[[str, Any], Tree]) -> Iterator[Effect]:
        for change in self._replayed:
            tree = functools.partial(tree_in, change.label)
            if isinstance(change, Assignment):
                outer, key = change.target()
                container = self._places.get(outer, outer.value)
                yield Store(Slot(container, key, change.label), tree(change.new))
            else:
                arguments = [tree(change.outer.value), Node(list, [*map(tree, change.new)], list)]
                verb = "is refilled" if change.replaces else "grows"
                yield Invoke(
                    change.function, Node(tuple, arguments, tuple), f"{change.label} {verb}"
                )
        for warning in self._tracer.calls.warnings:
            yield Invoke(warnings.warn_explicit, Constant.of(warning), f"warn {warning[0]!r}")

    def apply_once(self) -> None:
        for change in self._once:
            change.apply()

    def fixed_objects(self) -> dict[int, Any] | None:
        self._resolve()
        if not self._call.found:
            return None
        arguments = self._state.loose_arguments
        fixed = (x for x in self._state.records() if x not in self._places and x not in arguments)
        return {id(x.value): x.value for x in fixed if not isinstance(x.value, Tensor | tuple)}

    def guards(self, used: Iterable[Any]) -> tuple[list[Guard], list[str]]:
        """The guards on all that was read, and the numbers that a graph keeps without one."""
        self._resolve()
        state, policy = self._state, self._policy
        if policy is None:
            for outer in self._tracer.containers.touched_tensors.values():
                if outer not in self._places and self._memory.externals.find(outer.value) is None:
                    state.read_shallow(outer, fields.METADATA)
        else:
            written = (change.outer for change in self._replayed)
            policy.note_used([*filter(None, (state.known.get(id(x)) for x in used)), *written])
        guards = [*self._argument_guards, *self._tracer.guards]
        kept = [*self._tracer.models.kept_items]
        for outer, key in state.log:
            if (outer, key) in self._looked_up or self._is_implied(outer, key):
                continue
            value = outer.reads[key]
            if policy is None or policy.guards(outer, key):
                guards.append(self._guard(outer, key, value))
            elif is_number(value) and key in outer.read_by_user and outer not in self._places:
                slot = self._slot(outer, key)
                kept.append(f"{slot} = {value!r}")
                if type(key) is not Field or not key.is_computed:
                    guards.append(_stays_a_number(slot))
        return guards, kept

    def _is_implied(self, outer: Outer, key: Any) -> bool:
        if outer in self._places:
            return key is fields.CLASS
        if key is fields.KEYS and isinstance(outer.value, dict):
            return outer.reads[fields.LENGTH] == 1 and not outer.writes
        is_item = type(key) is not Field or key is fields.LENGTH
        return isinstance(outer.value, tuple) if is_item else key.is_constant

    def _guard(self, outer: Outer, key: Any, value: Any) -> Guard:
        is_code = value is MISSING or callable(value) or isinstance(value, types.ModuleType)
        is_plumbing = type(key) is Field and not key.is_computed and key is not fields.CELL
        is_shown = isinstance(value, Tensor) or (key in outer.read_by_user and not is_code)
        is_incidental = is_plumbing or not is_shown
        if key in (fields.LENGTH, fields.COUNT) and outer not in self._places:
            return HasLength(outer.value, value, outer.label, is_incidental)
        return Holds(self._slot(outer, key), value, is_incidental)


def _stays_a_number(slot: Slot) -> Guard:
    """A guard that fails once a variable such as `previous = 0` comes to hold a tensor."""
    return Reads(f"whether {slot} is a tensor", lambda: isinstance(slot.fetch(), Tensor), False)


def reads_so_far(state: OuterState) -> Guard:
    """Holds for as long as nothing changes that a refused capture had read."""
    guards = (Holds(Slot(outer.value, key, ""), outer.reads[key]) for outer, key in state.log)
    return Unchanged(x for x in guards if not getattr(x.slot.key, "is_constant", False))


def learn_counters(tracer: Tracer) -> bool:
    """Notes the numbers that the step has read and then changed. True if any was not yet known."""
    state, history, is_new = tracer.state, tracer.state.history, False
    assert history is not None
    for change in changes_of(state):
        outer = change.outer
        if isinstance(change, Assignment):
            keys = [change.key]
        else:
            keys = [*outer.reads] if change.replaces else [fields.COUNT]
        for key in keys:
            path = child(outer.path, key)
            is_counter = is_number(outer.reads.get(key)) and key is not fields.LENGTH
            if is_counter and path not in history.varying:
                history.varying.add(path)
                is_new = True
    return is_new
