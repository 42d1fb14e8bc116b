"""An optimizer's entries by name, and the guard that it still has the form that was captured."""

from __future__ import annotations

import numbers
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...ir.ops.strided import Geometry
from ...ir.program.guards import Guard, require
from ...ir.program.origins import Entry, Leaves, Slot, tables_of
from ...ir.program.program import Program
from ...ir.types import FLOAT64, INT64, DType
from ..internals import STEP_WAS_CALLED
from .slots import keeps_contents, keeps_length, keeps_value

# Stock optimizers give these the default 0, which a scheduler may turn into a float.
_REAL_VALUED = {"lr", "weight_decay", "momentum", "dampening", "lr_decay", "eps", "lambd", "t0"}
_VARYING = (Tensor, torch.SymInt, torch.SymFloat)
_STRUCTURE = {"params", "param_names"}


def entries(optimizer: Optimizer) -> Iterator[tuple[Entry, Any]]:
    attributes = tables_of(optimizer)
    for index, group in enumerate(attributes["param_groups"]):
        for key, value in list(group.items()):
            if key not in _STRUCTURE:
                yield Entry(optimizer, "group", index, key), value
    for owner, state in list(attributes["state"].items()):
        if not isinstance(state, dict):
            yield Entry(optimizer, "state", None, owner), state
            continue
        for key, value in list(state.items()):
            yield Entry(optimizer, "state", owner, key), value
    for key, value in list(attributes.items()):
        is_flag = (value is None or type(value) is bool) and key != STEP_WAS_CALLED
        if is_flag or type(value) in (int, float) or isinstance(value, _VARYING):
            yield Entry(optimizer, "attribute", None, key), value


def own_tables(optimizer: Optimizer) -> list[Any]:
    """The containers that `load_state_dict` replaces."""
    attributes = vars(optimizer)
    groups, state = attributes["param_groups"], attributes["state"]
    return [groups, *groups, state, *(x for x in state.values() if isinstance(x, dict))]


def number_type(entry: Entry, value: object) -> DType | None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return None
    return (
        INT64 if isinstance(value, numbers.Integral) and entry.key not in _REAL_VALUED else FLOAT64
    )


class TensorSeed(NamedTuple):
    view: Geometry
    dtype: torch.dtype
    device: torch.device
    fill: float

    def create(self) -> Tensor:
        shape, strides, _ = self.view
        tensor = torch.empty_strided(shape, strides, dtype=self.dtype, device=self.device)
        return tensor.fill_(self.fill)


Seeds: TypeAlias = dict[Entry, Any]
"""The state that the first call creates: a TensorSeed, or the value itself."""


def has_inputs_as_items(value: object, entry: Entry) -> TypeGuard[Sequence[Any]]:
    """True of a hyperparameter such as `betas`. Any other list is the tracer's to follow."""
    if entry.section != "group" or not isinstance(value, tuple | list):
        return False
    is_flat = all(isinstance(x, (numbers.Real, *_VARYING)) for x in value)
    return isinstance(value, tuple) or (bool(value) and is_flat)


def _kind(entry: Entry, value: object) -> Hashable:
    """What the graph assumes of a value: all but the contents of numbers and tensors."""
    if isinstance(value, Tensor | TensorSeed):
        return "a tensor"
    if (dtype := number_type(entry, value)) is not None:
        return "a float" if dtype == FLOAT64 else "an int"
    if has_inputs_as_items(value, entry):
        return tuple(_kind(entry, item) for item in value)
    return (
        repr(value) if value is None or isinstance(value, bool | str) else f"object {id(value):#x}"
    )


def _is_numeric(kind: Hashable) -> bool:
    return all(map(_is_numeric, kind)) if isinstance(kind, tuple) else kind in ("a float", "an int")


class OptimizerGuard(Guard):
    """Its parameters, and the kind of each entry. It also creates the state of a first step."""

    def __init__(self, optimizer: Optimizer, seeds: Seeds, held: dict[Entry, Any]) -> None:
        self.optimizer, self.seeds = optimizer, seeds
        self.is_first_step = 0
        self.written: list[Entry] = []
        self.looked_for: list[Entry] = []
        """The entries that the step has asked for in vain."""
        self.listed_groups: set[int] = set()
        """The positions of the groups of which the step has seen all keys."""
        self.aliased_tables: list[Any] | None = None
        """Its `own_tables`, if the step also holds one of them by a name of its own."""
        self.step_changes_kinds = False
        self._kinds = {entry: _kind(entry, value) for entry, value in held.items()}
        # Holding the values stops Python from reusing the ids that `_kinds` names.
        self._held = [value for value in held.values() if not isinstance(value, Tensor)]
        self._guarded_elsewhere = {entry for entry, _ in entries(optimizer)} - held.keys()
        self._parameters = [list(group["params"]) for group in tables_of(optimizer)["param_groups"]]

    def violation(self, leaves: Leaves) -> str | None:
        groups = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        if groups != [list(map(id, parameters)) for parameters in self._parameters]:
            return f"the parameters in {type(self.optimizer).__name__}'s groups changed"
        found = {entry: _kind(entry, value) for entry, value in entries(self.optimizer)}
        expected = self._kinds
        if not self._lacks_state():
            expected = expected | {entry: _kind(entry, x) for entry, x in self.seeds.items()}
        tables = self.aliased_tables
        if tables and [*map(id, tables)] != [*map(id, own_tables(self.optimizer))]:
            return f"{type(self.optimizer).__name__} has new tables, and the step holds an old one"
        listed = (x for x in found if x.section == "state" or x.where in self.listed_groups)
        for entry in (*expected, *self.written, *self.looked_for, *listed):
            old, new = expected.get(entry, "nothing"), found.get(entry, "nothing")
            if old != new and entry not in self._guarded_elsewhere:
                return f"{entry} changed from {old} to {new}"
        return None

    def _lacks_state(self) -> bool:
        return bool(self.seeds) and not any(x in self.seeds for x, _ in entries(self.optimizer))

    def begin_step(self) -> None:
        """Raises MismatchError, or leaves the optimizer with all the state that the graph reads."""
        require([self])
        if self._lacks_state():
            self.is_first_step = 1
            with torch.inference_mode(False):
                for entry, seed in self.seeds.items():
                    entry.store((), seed.create() if isinstance(seed, TensorSeed) else seed)

    def end_first_step(self, completed: bool) -> None:
        """Keeps the state that `begin_step` has created, or takes it away again."""
        if self.is_first_step and not completed:
            for entry in self.seeds:
                entry.container().pop(entry.key, None)
                if isinstance(entry.where, Tensor):
                    self.optimizer.state.pop(entry.where, None)
        self.is_first_step = 0

    def while_unchanged(self, rebound: Container[Entry]) -> Iterator[Guard]:
        """Cheaper guards on the optimizer as it is now. While they hold, so does this one."""
        if self.step_changes_kinds:
            yield self
        attributes = vars(self.optimizer)
        groups, state = attributes["param_groups"], attributes["state"]
        for key in ("param_groups", "state"):
            yield from keeps_value(Slot(attributes, key, key))
        yield keeps_length(state, "state")
        for position in self.listed_groups:
            yield keeps_length(groups[position], "group")
        for entry in (*self.written, *self.looked_for):
            if entry.section != "state":
                yield keeps_length(entry.container(), entry.section)
        for owner, table in state.items():
            if isinstance(table, dict):
                yield from keeps_value(Slot(state, owner, "state"))
        yield from keeps_contents(groups, "param_groups")
        for group in groups:
            yield from keeps_value(Slot(group, "params", "params"))
            yield from keeps_contents(group["params"], "params")
        for entry, value in entries(self.optimizer):
            if entry.section == "state":
                yield keeps_length(entry.container(), "state")
            if entry not in rebound and not _is_numeric(_kind(entry, value)):
                yield from keeps_value(Slot(entry.container(), entry.key, entry.key))

    def __str__(self) -> str:
        options = (
            f"{entry.key} is {kind}"
            for entry, kind in self._kinds.items()
            if entry.section == "group" and not _is_numeric(kind)
        )
        name = type(self.optimizer).__name__
        return ", ".join([f"{name} has the same parameters and entries", *dict.fromkeys(options)])


def optimizer_guards(program: Program) -> list[OptimizerGuard]:
    return [guard for guard in program.guards if isinstance(guard, OptimizerGuard)]
