"""An optimizer's entries by name, and the check that it still has the form that was captured."""

from __future__ import annotations

import numbers
from collections.abc import Container, Hashable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...ir.types import FLOAT64, INT64, DType
from ..geometry import Geometry
from ..internals import STEP_WAS_CALLED
from .slots import MismatchError, Slot, Unchanged

# Stock optimizers give these the default 0, which a scheduler may turn into a float.
_REAL_VALUED = {"lr", "weight_decay", "momentum", "dampening", "lr_decay", "eps", "lambd", "t0"}
_VARYING = (Tensor, torch.SymInt, torch.SymFloat)
_STRUCTURE = {"params", "param_names"}


class Entry:
    """One key of a parameter group, of a parameter's state, or among the optimizer's attributes."""

    def __init__(
        self,
        optimizer: Optimizer,
        section: Literal["group", "state", "attribute"],
        where: Any,
        key: str,
    ) -> None:
        self.optimizer, self.section, self.where, self.key = optimizer, section, where, key
        self._identity = (section, where if isinstance(where, int | str) else id(where), key)

    def container(self) -> dict[str, Any]:
        attributes = vars(self.optimizer)
        if self.section == "attribute":
            return attributes
        if self.section == "group":
            return attributes["param_groups"][self.where]
        return attributes["state"] if self.where is None else attributes["state"][self.where]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entry) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __str__(self) -> str:
        return f"{type(self.optimizer).__name__}'s {self.section} entry {self.key!r}"


def entries(optimizer: Optimizer) -> Iterator[tuple[Entry, Any]]:
    attributes = vars(optimizer)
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


def _kind(entry: Entry, value: object) -> Hashable:
    """What the graph assumes of a value: all but the contents of numbers and tensors."""
    if isinstance(value, Tensor | TensorSeed):
        return "a tensor"
    if (dtype := number_type(entry, value)) is not None:
        return "a float" if dtype == FLOAT64 else "an int"
    if isinstance(value, tuple | list) and entry.section == "group":
        return tuple(_kind(entry, item) for item in value)
    return (
        repr(value) if value is None or isinstance(value, bool | str) else f"object {id(value):#x}"
    )


def _is_numeric(kind: Hashable) -> bool:
    return all(map(_is_numeric, kind)) if isinstance(kind, tuple) else kind in ("a float", "an int")


class OptimizerGuard:
    def __init__(self, optimizer: Optimizer, seeds: Seeds, held: dict[Entry, Any]) -> None:
        self.optimizer, self.seeds = optimizer, seeds
        self.is_first_step = 0
        self.written: list[Entry] = []
        self._kinds = {entry: _kind(entry, value) for entry, value in held.items()}
        # Keeps the ids in `_kinds` taken.
        self._held = [value for value in held.values() if not isinstance(value, Tensor)]
        self._followed_elsewhere = {entry for entry, _ in entries(optimizer)} - held.keys()
        self._parameters = [list(group["params"]) for group in optimizer.param_groups]

    def match(self) -> None:
        """Raises MismatchError, or leaves the optimizer with all the state that the graph reads."""
        name = type(self.optimizer).__name__
        groups = [list(map(id, group["params"])) for group in self.optimizer.param_groups]
        if groups != [list(map(id, parameters)) for parameters in self._parameters]:
            raise MismatchError(f"the parameters in {name}'s groups changed")
        found = {entry: _kind(entry, value) for entry, value in entries(self.optimizer)}
        unseeded = bool(self.seeds) and not any(entry in found for entry in self.seeds)
        seeded = {} if unseeded else {entry: _kind(entry, x) for entry, x in self.seeds.items()}
        expected = self._kinds | seeded
        for entry in (
            *expected,
            *self.written,
            *(entry for entry in found if entry.section == "state"),
        ):
            old, new = expected.get(entry, "nothing"), found.get(entry, "nothing")
            if old != new and entry not in self._followed_elsewhere:
                raise MismatchError(f"{entry} changed from {old} to {new}")
        if unseeded:
            self.is_first_step = 1
            for entry, seed in self.seeds.items():
                entry.container()[entry.key] = (
                    seed.create() if isinstance(seed, TensorSeed) else seed
                )

    def end_first_step(self, completed: bool) -> None:
        if self.is_first_step and not completed:
            for entry in self.seeds:
                entry.container().pop(entry.key, None)
                if isinstance(entry.where, Tensor):
                    self.optimizer.state.pop(entry.where, None)
        self.is_first_step = 0

    def watch(self, unchanged: Unchanged, rebound: Container[Entry]) -> None:
        """Adds what has to stay the same for `match` to be skipped."""
        attributes = vars(self.optimizer)
        for key in ("param_groups", "state"):
            unchanged.add(Slot(attributes, key, key))
            unchanged.add_size(attributes[key], key)
        for entry in self.written:
            if entry.section != "state":
                unchanged.add_size(entry.container(), entry.section)
        for owner, state in attributes["state"].items():
            if isinstance(state, dict):
                unchanged.add(Slot(attributes["state"], owner, "state"))
        unchanged.add_all(attributes["param_groups"], "param_groups")
        for group in attributes["param_groups"]:
            unchanged.add(Slot(group, "params", "params"))
            unchanged.add_all(group["params"], "params")
        for entry, value in entries(self.optimizer):
            if entry.section == "state":
                unchanged.add_size(entry.container(), "state")
            if entry not in rebound and not _is_numeric(_kind(entry, value)):
                unchanged.add(Slot(entry.container(), entry.key, entry.key))
