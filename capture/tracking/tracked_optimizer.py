"""One optimizer during capture: its numbers become inputs, and its tensors are found by name."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...ir.errors import PythonWriteError
from ...ir.program.origins import Entry, OptimizerNumber, OptimizerTensor, tables_of
from ..binding.optimizers import (
    OptimizerGuard,
    Seeds,
    entries,
    has_inputs_as_items,
    number_type,
    own_tables,
)
from ..frames import user_source
from ..scalars import numbers
from ..scalars.numbers import NumberInputs
from ..tensors.memory import TensorMemory
from ..tracing.state import OuterState

_TABLE_NAMES = ("param_groups", "state")
_SCALAR_STATE = ("step", "eta", "mu", "mu_product")
# Capture turns these off: their kernels compute the same update, but take no symbolic numbers.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


def is_host_readable(entry: Entry, tensor: Tensor) -> bool:
    """Whether it is a hyperparameter or a counter, and not state that follows the gradients."""
    return tensor.numel() == 1 and (entry.section == "group" or entry.key in _SCALAR_STATE)


def form_of(value: Any) -> Any:
    """What a graph fixes of an entry: all but the contents of a tensor or a number."""
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, Real | torch.SymInt | torch.SymFloat) and not isinstance(value, bool):
        return Real
    if isinstance(value, tuple):
        return tuple(map(form_of, value))
    return value if isinstance(value, str) else id(value)


class Snapshot:
    """The contents of an optimizer's own containers."""

    def __init__(self, optimizer: Optimizer) -> None:
        attributes = tables_of(optimizer)
        state, self._groups = attributes["state"], attributes["param_groups"]
        self._group_list = list(self._groups)
        tables = [attributes, state, *self._groups, *state.values()]
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]

    def restore(self) -> None:
        self._groups[:] = self._group_list
        for table, contents in self._tables:
            table.clear()
            table.update(contents)


class TrackedOptimizer:
    def __init__(
        self, optimizer: Optimizer, memory: TensorMemory, inputs: NumberInputs, shared: set[int]
    ) -> None:
        """`shared` has the ids of the containers that another optimizer is tracked with already."""
        self.optimizer, self.memory, self.inputs = optimizer, memory, inputs
        self.is_builtin = type(optimizer).step.__module__.startswith("torch.optim.")
        self.seeds: Seeds = {}
        """How a call creates each entry of the state that is still missing."""
        self.first_flag: numbers.Number | None = None
        self._shared = shared
        self._copied_lists: list[tuple[object, list[Any], tuple[Any, ...]]] = []
        """Each list of hyperparameters, the step's copy of it, and what that copy began with."""
        self.given = dict(self.entries())
        """What each entry held when the step first saw it."""
        self.guard = OptimizerGuard(optimizer, self.seeds, self.given)
        for entry, value in self.given.items():
            self.given[entry] = entry.container()[entry.key] = self._captured(entry, value)
        self._groups = self._group_values()
        self._parameters = [[*map(id, group["params"])] for group in self._groups]

    def entries(self) -> list[tuple[Entry, Any]]:
        return [x for x in entries(self.optimizer) if id(x[0].container()) not in self._shared]

    def _captured(self, entry: Entry, value: Any, item: int | None = None) -> Any:
        if entry.section == "group" and entry.key in _KERNEL_CHOICES and value in (None, True):
            return False
        if type(value) in (tuple, list) and item is None and has_inputs_as_items(value, entry):
            items = [self._captured(entry, x, index) for index, x in enumerate(value)]
            if type(value) is tuple:
                return tuple(items)
            self._copied_lists.append((value, items, tuple(items)))
            return items
        if (dtype := number_type(entry, value)) is not None:
            return self.inputs.add(OptimizerNumber(entry, item, dtype), value).symbolic()
        if isinstance(value, Tensor):
            self.memory.locate(value, OptimizerTensor(entry, item), is_host_readable(entry, value))
        return value

    def _group_values(self) -> list[dict[str, Any]]:
        return [dict(group) for group in tables_of(self.optimizer)["param_groups"]]

    def writes(self) -> list[tuple[Entry, Any]]:
        """The entries that the step has bound anew, of which the guard is told."""
        given = self.given
        found = [(x, new) for x, new in self.entries() if x not in given or given[x] is not new]
        self.guard.written += (entry for entry, _ in found)
        self.guard.step_changes_kinds = any(
            entry in given and form_of(given[entry]) != form_of(new) for entry, new in found
        )
        return found

    def guard_reads(self, python: OuterState) -> None:
        """Tells the guard what the step has learnt of the tables, besides their entries."""
        guard = self.guard
        for position, group in enumerate(tables_of(self.optimizer)["param_groups"]):
            if (outer := python.known.get(id(group))) is not None:
                asked = (Entry(self.optimizer, "group", position, x) for x in outer.looked_for)
                guard.looked_for += (x for x in asked if x.key not in group)
                if outer.is_read_whole and not python.is_for_graph:
                    guard.listed_groups.add(position)
        if python.is_for_graph:
            return
        tables = own_tables(self.optimizer)
        by_name = {id(outer.reads[key]) for outer, key in python.log if key not in _TABLE_NAMES}
        by_name.update(id(outer.value) for outer in python.loose_arguments)
        if not by_name.isdisjoint(map(id, tables)):
            guard.aliased_tables = tables

    def require_same_form(self, python: OuterState) -> None:
        """Refuses what no replayed write can do: taking entries away, or changing the groups."""
        for original, items, at_first in self._copied_lists:
            outer = python.known.get(id(original))
            if [*map(id, items)] != [*map(id, at_first)] or (outer and outer.is_written):
                raise PythonWriteError(
                    f"the captured code changes a list in {type(self.optimizer).__name__}'s "
                    "param_groups in place. Assign a new tuple to that key.",
                    user_source(),
                )
        groups = tables_of(self.optimizer)["param_groups"]
        parameters = [[*map(id, group.get("params", ()))] for group in groups]
        kept = {entry for entry, _ in self.entries()}
        lost = (x for x in self.given if x not in kept and x.section != "attribute")
        if parameters != self._parameters or next(lost, None) is not None:
            raise PythonWriteError(
                f"the captured code changes the parameters of {type(self.optimizer).__name__}, or "
                "removes some of its state. Do that before or after the compiled step.",
                user_source(),
            )

    def require_groups_unchanged(self) -> None:
        """For a graph: refuses a write to `param_groups` by anything but the optimizer's step."""
        now = self._group_values()
        changed = len(now) != len(self._groups) or any(
            old.keys() != new.keys() or any(old[key] is not new[key] for key in old)
            for old, new in zip(self._groups, now, strict=True)
        )
        if changed:
            raise PythonWriteError(
                "the captured code changes an optimizer's param_groups, and later calls would "
                "repeat this one change. Set them before or after the compiled step, which reads "
                "them on every call.",
                user_source(),
            )

    def note_step_of(self, stepped: TrackedOptimizer) -> None:
        """Accepts what that optimizer's own step has written to any groups that the two share."""
        ours, theirs = (tables_of(x.optimizer)["param_groups"] for x in (self, stepped))
        if stepped is self or not set(map(id, ours)).isdisjoint(map(id, theirs)):
            self._groups = self._group_values()
