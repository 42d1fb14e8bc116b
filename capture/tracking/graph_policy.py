"""What a traced graph does about Python state.

A graph has no function to capture again, so a guard that fails ends its use. It therefore keeps the
numbers and strings that it was traced with, except those of modules and arguments. The writes that
carry tensors from call to call are replayed, and the others happen once, at capture.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Container, Iterable
from types import CellType
from typing import Any

from torch import Tensor, nn

from ...ir.errors import PythonWriteError
from ...ir.program.guards import is_plain
from ...ir.program.origins import MISSING
from ..binding import fields
from ..frames import user_source
from ..internals import MODULE_TABLES, PARAMETER_TABLE
from ..tensors.captured import CapturedTensor
from ..tensors.memory import TensorMemory
from ..tracing.held import captured_within, holds_tensor, reachable
from ..tracing.outer import Outer, stored_items
from ..tracing.state import OuterState
from .python_changes import Assignment, Change, Update

logger = logging.getLogger("wholestep")
_SIZES = (fields.LENGTH, fields.COUNT, fields.IS_FILLED, fields.KEYS)


def module_tables(state: OuterState) -> dict[int, str]:
    """By id, the name of each dict in which a module keeps its attributes."""
    tables = {}
    for module in state.modules.values():
        attributes = object.__getattribute__(module, "__dict__")
        tables[id(attributes)] = "__dict__"
        tables |= {id(attributes[name]): name for name in MODULE_TABLES if name in attributes}
    return tables


def require_no_new_parameter(change: Change, tables: dict[int, str], known: Container[int]) -> None:
    is_parameter = tables.get(id(change.outer.value)) == PARAMETER_TABLE
    held = (x for x in reachable(change.new, known) if isinstance(x, CapturedTensor))
    if any(is_parameter or isinstance(x, nn.Parameter) for x in held):
        raise PythonWriteError(
            f"the step creates the parameter {change.label}. Create it before capture; "
            "for a lazy module, run one eager forward pass first.",
            user_source(),
        )


class GraphPolicy:
    def __init__(
        self, state: OuterState, memory: TensorMemory, declared: Container[int] | None
    ) -> None:
        """For a block, `declared` has the ids of its inputs and outputs."""
        self._state, self._memory, self._declared = state, memory, declared
        self._tables = module_tables(state)
        self._changed_once: set[tuple[Outer, Any]] = set()
        self._resized: set[Outer] = set()
        self._relevant: set[Outer] = set()

    def sort(self, changes: Iterable[Change]) -> tuple[list[Change], list[Change]]:
        """Those that each call replays, and those that happen once. Raises if neither is right."""
        replayed, once = [], []
        for change in changes:
            captured = list(captured_within(change.new, self._state.known))
            self._resized.add(change.outer)
            if self._is_replayed(change, captured):
                if self._can_replay(change, captured):
                    replayed.append(change)
                continue
            once.append(change)
            self._changed_once.add((change.outer, getattr(change, "key", MISSING)))
            if isinstance(change, Assignment) and type(change.new) in (int, float):
                self._report_counter(change)
        return replayed, once

    def once_after_failure(self, changes: Iterable[Change]) -> list[Change]:
        known = self._state.known
        return [x for x in changes if not self._is_replayed(x, [*captured_within(x.new, known)])]

    def _is_replayed(self, change: Change, captured: list[Any]) -> bool:
        outer = change.outer
        if captured:
            return True
        if isinstance(change, Update):
            is_list = change.replaces and not isinstance(outer.value, collections.deque | set)
            return is_list and holds_tensor(stored_items(outer.value))
        if is_plain(change.new) and not isinstance(change.new, tuple):
            if id(outer.value) in self._tables:
                return not (type(change.new) in (int, float) and change.was_read)
            if outer.is_argument and outer.holder is not None:
                return True
            # A flag such as `is_first`, which sends the next call down another branch.
            is_flag = type(change.old) is type(change.new) is bool and self._declared is None
            if is_flag and change.key in outer.written_by_user:
                return True
        return holds_tensor(change.old)

    def _can_replay(self, change: Change, captured: list[Any]) -> bool:
        """False for a block's own inputs and outputs, which it may keep wherever it likes."""
        require_no_new_parameter(change, self._tables, self._state.known)
        if id(change.outer.value) in self._tables:
            return True
        is_cache = isinstance(change.outer.value, dict | CellType) and all(
            isinstance(x, Tensor) and self._memory.constant(x) is not None for x in captured
        )
        if isinstance(change, Assignment) and (
            holds_tensor(change.old) or is_cache or not captured
        ):
            return True
        if isinstance(change, Assignment) and self._holds_state(change):
            return True
        if captured and all(id(value) in (self._declared or ()) for value in captured):
            return False
        raise PythonWriteError(
            f"the step {'leaves a captured value in' if captured else 'takes a tensor from'} "
            f"{self._label(change)}, and later calls would not. "
            f"{'Return the value from the step' if captured else 'Pass the tensor in'} "
            "instead, and update that object outside it.",
            user_source(),
        )

    def _holds_state(self, change: Assignment) -> bool:
        return change.was_read and any(isinstance(x, Tensor) for x in reachable(change.old, ()))

    def _label(self, change: Change) -> str:
        if isinstance(change, Update) and not change.replaces:
            return change.outer.label_of(len(change.outer.value))
        return change.label

    def _report_counter(self, change: Assignment) -> None:
        is_named = change.outer.is_namespace or change.key is fields.CELL
        is_private = str(change.key).startswith("_")
        is_visible = change.key in change.outer.written_by_user or change.outer.in_module
        if is_named and is_visible and not is_private and change.old is not MISSING:
            logger.warning(
                "the step changes %s, a Python number. In a traced graph that happens once, at "
                "capture. Keep it in a tensor, or give ws.compile the function.",
                change.label,
            )

    def note_used(self, used: Iterable[Outer]) -> None:
        """Guards are kept on all the references that lead to these."""
        known, parents = self._state.known, collections.defaultdict(list)
        for outer, key in self._state.log:
            if (child := known.get(id(outer.reads[key]))) is not None:
                parents[child].append(outer)
        pending = [*used, *(known[key] for key in self._state.modules if key in known)]
        while pending:
            if (outer := pending.pop()) not in self._relevant:
                self._relevant.add(outer)
                pending += parents[outer]

    def guards(self, outer: Outer, key: Any) -> bool:
        """Whether the graph checks this read."""
        value = outer.reads[key]
        if {(outer, key), (outer, MISSING)} & self._changed_once:
            return False
        if key in _SIZES and outer in self._resized:
            return False
        if outer.in_module or outer.is_argument:
            return True
        if self._declared is not None:  # A block's variables are its own to rebind.
            return False
        if self._state.known.get(id(value)) in self._relevant or callable(value):
            return True
        if key in _SIZES:
            return outer in self._relevant or (value == 0 and key in outer.read_by_user)
        is_switch = value is None or value is MISSING or isinstance(value, bool | Tensor)
        return is_switch and key in outer.read_by_user
