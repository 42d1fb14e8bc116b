"""One graph for an optimizer's first step and for all later ones.

A step that creates state is recorded twice: as it is, and again with that state as an input. A call
that finds no state creates it from initial values, called seeds. If the second recording computes
the same as the first when given the seeds, it serves both cases. If not, as for SGD's momentum, an
input flag selects between the two. Adam is known to need no flag, and is recorded only once.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Adam, AdamW

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.fingerprint import attr_key
from ...ir.program.origins import Entry, IsFirstStep, OptimizerNumber, OptimizerTensor, tables_of
from ...ir.types import TensorType
from ...ir.value import Value
from .. import internals
from ..binding.optimizers import TensorSeed, entries, number_type
from ..distributed.groups import current_collectives
from ..dtypes import torch_dtype
from ..frames import user_source
from ..scalars import numbers
from ..tensors.cells import Cell, External
from ..tracing.state import OuterState
from .gradients import get_grad, set_grad
from .tracked_optimizer import Snapshot, TrackedOptimizer, form_of, is_host_readable


class FirstStep:
    def __init__(self, tracked: TrackedOptimizer, python: OuterState) -> None:
        self._tracked, self._memory, self._python = tracked, tracked.memory, python
        tables = tables_of(tracked.optimizer)
        parameters = [p for group in tables["param_groups"] for p in group["params"]]
        self._stateless = {id(p) for p in parameters if not tables["state"].get(p)}
        self._before = dict(entries(tracked.optimizer))
        self._snapshot = Snapshot(tracked.optimizer)
        self._grads = [(p, get_grad(p)) for p in parameters]
        self._places = {external: external.place for external in self._memory.externals.all}
        self._python_writes = len(python.written)
        self._stream = self._memory.recorder.randomness.stream
        self._collectives = current_collectives().count
        self._journal: dict[Cell, Value] = {}
        self._memory.journal = self._journal

    @staticmethod
    def begin(tracked: TrackedOptimizer, python: OuterState) -> FirstStep | None:
        """Call it before `step`, and `finish` after. Returns None if there is nothing to finish."""
        if python.history is not None:
            state = python.known[id(tables_of(tracked.optimizer)["state"])]
            has_seen_state = state.is_read_whole or state.looked_for
            if has_seen_state or id(tracked.optimizer) in python.history.unseeded:
                tracked.memory.journal = None
                return None  # The first call gets a capture of its own.
        if type(tracked.optimizer) in (Adam, AdamW):
            tracked.memory.journal = None  # So an optimizer that wraps it is not recorded twice.
            _seed_adam(tracked)
            return None
        return FirstStep(tracked, python)

    def _is_repeatable(self) -> bool:
        """False after what `_rewind` cannot undo: another optimizer, a collective, a write."""
        has_sent = current_collectives().count != self._collectives
        if has_sent or self._memory.journal is not self._journal:
            return False
        own = self._python.known[id(tables_of(self._tracked.optimizer))]
        return all(outer is own for outer, _ in self._python.written[self._python_writes :])

    def finish(self, args: Any, kwargs: Any) -> None:
        try:
            after = dict(entries(self._tracked.optimizer))
            created = {
                entry: value
                for entry, value in after.items()
                if entry not in self._before
                and (not isinstance(entry.where, Tensor) or id(entry.where) in self._stateless)
            }
            # State of any other form is left to a second capture.
            can_seed = created and all(map(_can_be_seeded, created.values()))
            kept = {entry: value for entry, value in after.items() if entry in self._before}
            if can_seed and _forms(kept) == _forms(self._before) and self._is_repeatable():
                self._record_again(after, created, args, kwargs)
        finally:
            self._memory.journal = None

    def _record_again(
        self, after: dict[Entry, Any], created: dict[Entry, Any], args: Any, kwargs: Any
    ) -> None:
        memory, optimizer = self._memory, self._tracked.optimizer
        first_entries = {entry: self._value(value) for entry, value in after.items()}
        first_cells = {cell: cell.contents for cell in self._journal}
        first_externals = {x: x.place.read() for x in memory.externals.all}
        self._rewind()
        seeds: dict[Value, Value] = {}
        for entry, value in created.items():
            seeded = _seeded(self._tracked, entry, value, seeds)
            self._tracked.given[entry] = entry.container()[entry.key] = seeded
        internals.unhooked_step(optimizer)(*args, **kwargs)
        later_forms = _forms(dict(entries(optimizer)))
        if any(later_forms.get(entry) != form for entry, form in _forms(after).items()):
            self._refuse_merging()

        # Read all values before writing any, because several tensors may share one cell.
        merge = _Merger(self._tracked, seeds)
        later_entries = {entry: (value, self._value(value)) for entry, value in entries(optimizer)}
        later_externals = {x: x.place.read() for x in first_externals if x.place is not x.home}
        for cell, before in list(self._journal.items()):
            later = cell.contents
            if cell.external is None or cell.external.placeholder not in seeds:
                cell.contents = merge(
                    ops.reshape(first_cells.get(cell, before), later.shape), later
                )
        for external, later in later_externals.items():
            memory.write_place(external.place, merge(first_externals[external], later))
        for entry, (value, later_value) in later_entries.items():
            first = first_entries.get(entry)
            if first is None or later_value is None:
                continue
            merged = merge(ops.cast(first, later_value.dtype), later_value)
            if merged is not later_value and isinstance(value, Tensor):
                memory.write(value, merged)
            elif merged is not later_value:
                number = numbers.Number(merged, memory.recorder, next(memory.recorder.ids))
                entry.container()[entry.key] = number.symbolic()

    def _refuse_merging(self) -> NoReturn:
        optimizer = self._tracked.optimizer
        if (history := self._python.history) is not None:
            history.stop_seeding(optimizer)
        raise CaptureError(
            f"the state of {type(optimizer).__name__} has another form after its second step than "
            "after its first, so no one graph serves both. Use ws.compile, which captures each.",
            user_source(),
        )

    def _rewind(self) -> None:
        for cell, contents in self._journal.items():
            cell.contents = contents
        for external in self._memory.externals.all:
            external.place = self._places.get(external, external.home)
        for parameter, grad in self._grads:
            set_grad(parameter, grad)
        self._snapshot.restore()
        self._memory.recorder.randomness.stream = self._stream

    def _value(self, held: Any) -> Value | None:
        if isinstance(held, Tensor):
            return self._memory.read(held)
        if (number := numbers.number_of(held)) is not None:
            return number.value
        return ops.constant(held) if type(held) in (int, float) else None


def _seed_adam(tracked: TrackedOptimizer) -> None:
    """Runs only the part of Adam's step that creates state, and makes that state an input."""
    optimizer = tracked.optimizer
    before = dict(entries(optimizer))
    with torch.no_grad():
        for group in tables_of(optimizer)["param_groups"]:
            internals.create_adam_state(optimizer, group)
    for entry, value in list(entries(optimizer)):
        if entry not in before:
            tracked.given[entry] = entry.container()[entry.key] = _seeded(tracked, entry, value, {})


def _seeded(tracked: TrackedOptimizer, entry: Entry, value: Any, seeds: dict[Value, Value]) -> Any:
    """Makes a newly created entry an input, and records the seed that a call creates it from."""
    memory, all_seeds = tracked.memory, tracked.seeds
    if isinstance(value, Tensor):
        place = memory.place(value)
        fill = ops.uniform_constant(_unmoved(place.cell.initial))
        start = 0 if fill is None else fill.item()
        view = place.view._replace(offset=0)
        external = External(OptimizerTensor(entry, None), view, place.dtype, place.device)
        external.fill = start
        all_seeds[entry] = TensorSeed(view, torch_dtype(place.dtype), place.device, start)
        seeds[external.placeholder] = ops.constant(start, place.dtype)
        if is_host_readable(entry, value):
            current = seeds[external.placeholder].attrs["data"]
            memory.recorder.host_values.offer(external.placeholder, current.reshape(view.shape))
        return memory.stand_in(external)
    number = numbers.number_of(value)
    dtype = number_type(entry, value) if number is None else number.value.dtype
    if dtype is None:
        all_seeds[entry] = value
        return value
    all_seeds[entry] = dtype.type(0).item()
    number = tracked.inputs.add(OptimizerNumber(entry, None, dtype), 0)
    seeds[number.value] = ops.constant(0, dtype)
    return number.symbolic()


def _forms(held: dict[Entry, Any]) -> dict[Entry, Any]:
    return {entry: form_of(value) for entry, value in held.items()}


def _can_be_seeded(value: Any) -> bool:
    return value is None or isinstance(value, (Tensor, int, float, str, *numbers.SYMBOLIC))


def _unmoved(value: Value) -> Value:
    while value.op in ("reshape", "transpose", "broadcast"):
        value = value.operands[0]
    return value


class _Merger:
    """Gives the value that is `first` on the first call and `later` on all others."""

    def __init__(self, tracked: TrackedOptimizer, seeds: Mapping[Value, Value]) -> None:
        self._tracked, self._seeds = tracked, seeds
        self._equal: set[tuple[Value, Value]] = set()

    def __call__(self, first: Value, later: Value) -> Value:
        if self._same(first, later):
            return later
        tracked = self._tracked
        if tracked.first_flag is None:
            tracked.first_flag = tracked.inputs.add(IsFirstStep(tracked.optimizer), 1)
        return ops.select(ops.ne(tracked.first_flag.value, 0), first, later)

    def _fill(self, value: Value) -> tuple[TensorType, bytes] | None:
        inner = _unmoved(value)
        fill = ops.uniform_constant(self._seeds.get(inner, inner))
        return None if fill is None else (value.type, fill.tobytes())

    def _same(self, first: Value, later: Value) -> bool:
        pending, assumed = [(first, later)], set()
        while pending:
            pair = a, b = pending.pop()
            if a is b or pair in self._equal or pair in assumed:
                continue
            assumed.add(pair)
            if (fill := self._fill(a)) is not None and fill == self._fill(b):
                continue
            if a.op == "input" or (a.op, a.type, attr_key(a)) != (b.op, b.type, attr_key(b)):
                return False
            if len(a.operands) != len(b.operands):
                return False
            pending += zip(a.operands, b.operands, strict=True)
        self._equal |= assumed
        return True
