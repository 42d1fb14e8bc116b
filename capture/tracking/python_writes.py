"""Judges what a step did to Python objects: which writes to replay, and which reads to guard."""

from __future__ import annotations

import functools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...ir.errors import PythonWriteError
from ...ir.program.guards import Guard, Reads, length_of
from ...ir.program.origins import MISSING, Slot
from ..binding.slots import keeps_length, keeps_value
from ..frames import user_source
from ..internals import MODULE_HOOKS, MODULE_TABLES, PARAMETER_TABLE
from ..tensors.captured import CapturedTensor
from ..tensors.memory import TensorMemory
from .generators import python_randomness_error, python_state
from .objects import ATOMS, Table, holds_tensor
from .trackers import Trackers

logger = logging.getLogger("wholestep")
_SWITCHES = (type(None), bool, Tensor)
_MAX_SETTINGS = 64
"""A larger container is data rather than settings, and too slow to compare on every call."""


@dataclass
class Rebinding:
    table: Table
    slot: Slot
    old: Any
    new: Any
    was_read: bool


class PythonWrites:
    """Build it before the objects are restored, and call `guards` after."""

    def __init__(
        self, memory: TensorMemory, trackers: Trackers, boundary: Container[int] | None
    ) -> None:
        """For a block, `boundary` has the ids of its declared inputs and outputs."""
        self._memory, watcher = memory, trackers.objects
        skipped = trackers.optimizers.own_tables()
        self._watcher, self._is_block = watcher, boundary is not None
        self.rebindings: list[Rebinding] = []
        self._changed: dict[Table, set[Any]] = {}
        if any(python_state(generator) != state for generator, state in watcher.generators):
            raise python_randomness_error()
        self._module_tables = {
            id(vars(use.module)[name]): (use, name)
            for use in watcher.modules.values()
            for name in (*MODULE_TABLES, *MODULE_HOOKS)
            if name in vars(use.module)
        }
        for table in watcher.tables:
            for key, old, new in () if id(table.container) in skipped else self._writes(table):
                self._changed.setdefault(table, set()).add(key)
                if watcher.is_replayed(table, key, old, new):
                    self._replay(table, key, old, new, boundary or ())
                elif type(new) in (int, float) and old is not MISSING:
                    self._report_counter(table, key)

    def _writes(self, table: Table) -> list[tuple[Any, Any, Any]]:
        writes = {change[0]: change for change in table.changes()}
        # `model.train()` counts as a write even if the model happened to be in that mode.
        if (use := self._watcher.modules.get(id(table.holder))) and isinstance(
            table.container, dict
        ):
            for key in use.written - writes.keys():
                if isinstance(value := table.before.get(key, MISSING), ATOMS):
                    writes[key] = key, value, value
        return list(writes.values())

    def _report_counter(self, table: Table, key: Any) -> None:
        watched = table.module is not None or table.holder is not None
        if watched and isinstance(key, str) and not key.startswith("_"):
            logger.warning(
                "the step changes %s, a Python number. That happens once, at capture, and not on "
                "later calls. Keep it in a tensor, or change it outside the step.",
                table.slot(key).label,
            )

    def _replay(self, table: Table, key: Any, old: Any, new: Any, boundary: Container[int]) -> None:
        use, name = self._module_tables.get(id(table.container), (None, None))
        use = use or self._watcher.modules.get(id(table.holder))
        captured = list(self._watcher.captured_within(new))
        slot = table.slot(key)
        if captured and (name == PARAMETER_TABLE or _has_parameters(new)):
            raise PythonWriteError(
                f"the step creates the parameter {slot.label}. Create it before capture; "
                "for a lazy module, run one eager forward pass first.",
                user_source(),
            )
        if not captured and self._watcher.hides_state(table, key, old, new):
            raise PythonWriteError(
                f"the step keeps a tensor for its next call inside {slot.label}, a "
                f"{type(new).__name__}, which later calls could not build again. Keep the tensor "
                "in an attribute, a list or a dict.",
                user_source(),
            )
        is_list = isinstance(table.container, list)
        resized = is_list and length_of(table.container) != len(table.before)
        carried = holds_tensor(old) and not isinstance(table.container, deque | set)
        is_cache = isinstance(table.container, dict | CellType) and all(
            isinstance(x, Tensor) and self._memory.constant(x) is not None for x in captured
        )
        if use is None and (resized or not (carried or is_cache or not captured)):
            if captured and all(id(value) in boundary for value in captured):
                return
            raise PythonWriteError(
                f"the step {'leaves a captured value in' if captured else 'takes a tensor from'} "
                f"{slot.label}, and later calls would not. "
                f"{'Return the value from the step' if captured else 'Pass the tensor in'} "
                "instead, and update that object outside it.",
                user_source(),
            )
        was_read = use is None or key in use.read or name in use.read
        self.rebindings.append(Rebinding(table, slot, old, new, was_read))

    def guards(self, used: Iterable[Any]) -> Iterator[Guard]:
        """Guards each reference on a path to a `used` object, and each module attribute read."""
        watcher = self._watcher
        for slot in watcher.also_read:
            yield from keeps_value(slot)
        # A replayed write goes to the object that capture saw, so that must stay in its place too.
        written = (change.table.owner for change in self.rebindings)
        targets = [*map(id, used), *map(id, written), *watcher.modules]
        relevant = _reachable(targets, lambda x: (id(y) for y, _, _ in watcher.parents.get(x, ())))
        for table in watcher.tables:
            in_used_module = table.module is not None and id(table.module) in watcher.modules
            if self._is_block and not in_used_module:
                continue
            keys = [key for key, child in table.before.items() if id(child) in relevant]
            changed = self._changed.get(table, set())
            _, name = self._module_tables.get(id(table.container), (None, None))
            if name or (keys and table.holder is None) or _is_arguments_own(table):
                if not changed:
                    what = table.label if name in (None, *MODULE_HOOKS) else f"{table.label}.{name}"
                    yield keeps_length(table.container, what)
                keys = list(table.before) if name else keys
            keys += self._read_keys(table)
            if not changed and not name and self._is_settings(table):
                yield keeps_length(table.container, table.label)
                keys += table.before
            for key in dict.fromkeys(keys):
                if key not in changed and not isinstance(table.container, set):
                    yield from keeps_value(table.slot(key))
            if isinstance(table.holder, FunctionType) and table.holder is watcher.function:
                yield from self._placeholder_guards(table, changed)
        for array in watcher.arrays:
            is_small = array.size <= _MAX_SETTINGS and id(array) not in relevant
            if is_small and id(array) in self._read_by_modules:
                yield _keeps_its_contents(array, watcher.labels[id(array)])

    def _placeholder_guards(self, table: Table, changed: set[Any]) -> Iterator[Guard]:
        """Guards the step's numbers and empty containers, which may hold tensors in later calls."""
        for key, value in table.before.items():
            if key in changed or any(x.container is value for x in self._changed):
                continue
            if type(value) in (int, float):
                yield _stays_a_number(table.slot(key))
            elif isinstance(value, dict | list | deque) and not length_of(value):
                yield keeps_length(value, table.slot(key).label)

    def _is_settings(self, table: Table) -> bool:
        """Whether it is a small container, such as a list of loss weights, that a module read."""
        is_small = table.holder is None and len(table.before) <= _MAX_SETTINGS
        in_module = table.module is not None
        return is_small and in_module and id(table.container) in self._read_by_modules

    @functools.cached_property
    def _read_by_modules(self) -> set[int]:
        """The ids of the settings, such as `self.config`, that modules have looked at.

        They are all that an attribute which was read leads to, through names that the code uses.
        """
        watcher, children = self._watcher, defaultdict(list)
        read = []
        for child, references in watcher.parents.items():
            for parent, table, key in references:
                if (use := watcher.modules.get(id(parent))) is not None:
                    is_own = key in MODULE_TABLES or key in MODULE_HOOKS
                    read += [child] if key in use.read and not is_own else []
                elif not isinstance(parent, nn.Module | FunctionType | type) and (
                    table is None or table.holder is None or key in watcher.names_in_code
                ):
                    children[id(parent)].append(child)
        return _reachable(read, children.__getitem__)

    def _read_keys(self, table: Table) -> list[Any]:
        """The keys whose values lead to no tensor that was used, but may have decided a branch."""
        before, holder, mentioned = table.before, table.holder, self._watcher.names_in_code
        if isinstance(holder, nn.Module):
            use = self._watcher.modules.get(id(holder))
            if use is None or not isinstance(table.container, dict):
                return []
            read = (
                key
                for key in use.read
                if (not isinstance(before[key], dict) if key in before else _is_unset(holder, key))
            )
            return [*sorted(read), "forward"]
        if table.partial or isinstance(table.container, CellType):
            return [key for key, x in before.items() if isinstance(x, _SWITCHES) or _is_function(x)]
        if holder is None and "params" in before and "lr" in before:
            return list(before)  # A parameter group that is held directly.
        if table.is_argument and table.module is None:
            every = holder is None or not self._watcher.is_users(type(holder).__module__)
            return [key for key in before if every or key in mentioned]
        if table.module is not None and id(table.owner) in self._read_by_modules:
            return [key for key, x in before.items() if key in mentioned and isinstance(x, ATOMS)]
        if self._watcher.is_users_own(table):
            return [
                key for key, x in before.items() if key in mentioned and isinstance(x, _SWITCHES)
            ]
        return []


def _reachable(ids: Iterable[int], neighbours: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(ids)
    pending = list(found)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def _stays_a_number(slot: Slot) -> Guard:
    """A guard that fails once a variable such as `previous = 0` comes to hold a tensor."""
    return Reads(f"whether {slot} is a tensor", lambda: isinstance(slot.fetch(), Tensor), False)


def _keeps_its_contents(array: np.ndarray, label: str) -> Guard:
    contents = array.tobytes()
    return Reads(f"whether {label} has its contents", lambda: array.tobytes() == contents, True)


def _has_parameters(value: Any) -> bool:
    return isinstance(value, nn.Module) and any(
        isinstance(x, CapturedTensor) for x in value.parameters()
    )


def _is_function(value: Any) -> bool:
    """Whether it is a function, other than one that capture has put in a module's globals."""
    if isinstance(value, FunctionType):
        return not value.__globals__.get("__name__", "").startswith("wholestep.")
    return isinstance(value, BuiltinFunctionType)


def _is_unset(module: nn.Module, name: str) -> bool:
    """Whether a read of this attribute found nothing, or only a default on the class."""
    if any(name in vars(module).get(table, ()) for table in MODULE_TABLES):
        return False
    return not name.startswith("__") and not hasattr(getattr(type(module), name, None), "__get__")


def _is_arguments_own(table: Table) -> bool:
    """Whether it is part of an object that is an argument, where a new entry may steer the step."""
    return table.is_argument and table.module is None and isinstance(table.container, dict | list)
