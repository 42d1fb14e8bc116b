"""What a call of a program reads and writes, by which it takes turns with other threads' calls."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from ...ir.errors import WholestepError
from ...ir.ops.strided import Geometry
from ...ir.program.effects import Call, Refill
from ...ir.program.origins import (
    Attribute,
    Entry,
    Leaf,
    LeavesAndObjects,
    OptimizerTensor,
    Saved,
    Seed,
    Slot,
)
from ...ir.program.program import Program
from ...ir.program.trees import ObjectAt, TensorArgument
from ...ir.program.turns import Footprint, Span
from .lock import ONE_AT_A_TIME

_UNKNOWN_EFFECT = "whatever an effect with no target changes"
# The call may not fit the program, or another thread may be changing what is looked up.
_NOT_THERE = (LookupError, AttributeError, RuntimeError, WholestepError)


class ProgramUse:
    def __init__(self, program: Program, is_thread_safe: bool, saved_state: object) -> None:
        """`saved_state` is whatever holds the tensors and the seeds of a loaded program."""
        self._program, self._is_thread_safe = program, is_thread_safe
        self._saved_state = saved_state
        self._writes_memory = any(x.written for x in program.tensors) or bool(program.write_backs)
        has_seed = any(isinstance(x, Seed) for x in program.numbers)
        self._writes_saved = saved_state is not None and (bool(program.graph.updates) or has_seed)
        self._targets: list[Any] = [getattr(x, "target", x) for x in program.effects]
        """What it writes besides memory. Reading a gradient or an optimizer counts as writing."""
        self._targets += [x.origin for x in program.tensors if isinstance(x.origin, Attribute)]
        self._optimizers = {id(x.optimizer) for x in program.guards if hasattr(x, "optimizer")}
        writes = self._writes_memory or self._writes_saved or self._targets or self._optimizers
        self.changes_nothing = not (writes or has_seed)
        self.may_block = bool(writes) or not is_thread_safe

    @functools.cached_property
    def _reads(self) -> frozenset[Hashable]:
        parts = (*self._program.guards, *self._program.signature.rebound)
        slots = (getattr(part, "slot", None) for part in parts)
        found = (_place_of(x, _NoCall()) for x in slots if isinstance(x, Slot))
        places = {(id(owner), key) for owner, key in found}
        return frozenset(places if self._saved_state is None else {id(self._saved_state)})

    def footprint(self, call: Call) -> Footprint:
        writes: set[Hashable] = set(self._optimizers)
        changes = set(writes)
        for target in self._targets:
            with contextlib.suppress(*_NOT_THERE):
                owner, key = _place_of(target, call)
                writes.add((id(owner), key))
                changes |= {id(owner), (id(owner), key)}
        if self._writes_memory:
            changes.update(id(x) for x, is_written in self._tensors(call) if is_written)
        if self._writes_saved:
            writes.add(id(self._saved_state))
        if not self._is_thread_safe:
            writes.add(ONE_AT_A_TIME)
        return Footprint(
            self._reads,
            writes,
            changes,
            find_spans=lambda: spans_of(self._tensors(call)),
            writes_memory=self._writes_memory,
        )

    def reader(self) -> Footprint:
        """That of looking at all the program's state, as saving it does."""
        whole = self.footprint(_NoCall())
        return Footprint(
            reads={*whole.reads, *whole.writes} - {ONE_AT_A_TIME},
            find_spans=lambda: [x._replace(is_written=False) for x in whole.find_spans()],
        )

    def _tensors(self, call: Call) -> Iterator[tuple[Any, bool]]:
        """Each tensor that can be looked up now, and whether it is written."""
        leaves = getattr(call, "given", call.tensors)  # A loaded program may take a copy.
        written_back = {write.tensor for write in self._program.write_backs}
        for index, tensor in enumerate(self._program.tensors):
            origin, is_written = tensor.origin, tensor.written or index in written_back
            with contextlib.suppress(*_NOT_THERE):
                if isinstance(origin, OptimizerTensor):
                    yield _held_by_optimizer(origin), is_written
                elif isinstance(origin, Leaf) and origin.index >= len(leaves):
                    # It is among what the rebound slots hold, which only the call can flatten.
                    yield from ((x, is_written) for x in _in_rebound_slots(self._program, call))
                elif not isinstance(origin, Saved):
                    yield origin.fetch(leaves), is_written


class _NoCall:
    structure, tensors, containers = None, (), ()


def _place_of(target: Any, call: Call) -> tuple[Any, Hashable]:
    if isinstance(target, Slot):
        return (None, _UNKNOWN_EFFECT) if target.is_per_call else (target.container, target.key)
    if isinstance(target, Attribute):
        return target.owner.fetch(call.tensors), target.name
    if isinstance(target, Entry):
        return target.optimizer, None
    if isinstance(target, Refill):
        return call.containers[target.position], None
    return None, _UNKNOWN_EFFECT


def _held_by_optimizer(origin: OptimizerTensor) -> Any:
    """`fetch` would add an entry to the state of an optimizer that has not stepped yet."""
    entry = origin.entry
    is_per_parameter = entry.section == "state" and entry.where is not None
    if is_per_parameter and entry.where not in vars(entry.optimizer)["state"]:
        return None
    return origin.fetch(())


def _in_rebound_slots(program: Program, call: Call) -> Iterator[Any]:
    leaves = LeavesAndObjects(call.tensors)
    leaves.objects = [*getattr(call, "found", ())]
    for slot, tree in program.signature.rebound:
        value = slot.fetch(leaves)
        if isinstance(tree, TensorArgument):
            leaves.append(value)
            yield value
        elif isinstance(tree, ObjectAt) and tree.position == len(leaves.objects):
            leaves.objects.append(value)


def spans_of(tensors: Iterable[tuple[Any, bool]]) -> list[Span]:
    """The memory of tensors or arrays, each given with whether it is written."""
    spans = []
    for tensor, is_written in tensors:
        with contextlib.suppress(*_NOT_THERE):
            start, end = _bounds(tensor)
            # A back end may move a tensor meanwhile, so it also has a span that is its identity.
            spans.append(Span(-id(tensor) - 1, -id(tensor), is_written))
            if end > start:
                spans.append(Span(start, end, is_written))
    return spans


def _bounds(tensor: Any) -> tuple[int, int]:
    if isinstance(tensor, np.ndarray):
        return np.lib.array_utils.byte_bounds(tensor)
    start = tensor.data_ptr()
    extent = tensor.nbytes if tensor.is_contiguous() else Geometry.of(tensor).span * tensor.itemsize
    return start, start + extent
