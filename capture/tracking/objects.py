"""Snapshots the Python objects around a step, to learn what it reads and what it rebinds."""

from __future__ import annotations

import argparse
import collections
import dis
import functools
import gc
import queue
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ...ir.program import turns
from ...ir.program.guards import length_of
from ...ir.program.origins import MISSING, Slot, builtin_base
from ...ir.temporary import temporarily
from ..binding.slots import attributes, contents
from ..context import active
from ..frames import Owner, owner_of
from ..internals import MODULE_TABLES
from ..scalars.numbers import number_of
from ..tensors.captured import CapturedTensor
from .generators import PYTHON_GENERATORS, python_state

ATOMS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (dict, list, collections.deque, set)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, queue.Queue)
_OPTIMIZER_TABLES = ("param_groups", "state", "defaults")
# A step may well reach a whole data set. Past these sizes, the search for state gives up on it.
_MAX_OBJECTS = 50_000
_MAX_ITEMS_ENTERED = 2_000
_MAX_ITEMS_WATCHED = 200_000


@dataclass(eq=False)
class Table:
    """A snapshot of something whose entries can be rebound: a dict, list, cell or `__slots__`."""

    container: Any
    label: str
    before: dict[Any, Any]
    holder: Any = None
    """The object whose attributes these are, or the function whose cell or globals this is."""
    module: nn.Module | None = None
    """The innermost module that it lies within."""
    is_argument: bool = False
    partial: bool = False
    """Only the names in `before` are watched."""

    @property
    def owner(self) -> Any:
        """The object that other objects refer to: the holder, or else the container itself."""
        return self.container if self.holder is None else self.holder

    def slot(self, key: Any) -> Slot:
        if isinstance(self.container, types.CellType):
            return Slot(self.container, key, self.label)
        if self.holder is None and not (self.module is not None and isinstance(key, str)):
            shown = repr(key) if isinstance(key, ATOMS) else "..."
            return Slot(self.container, key, f"{self.label}[{shown}]")
        return Slot(self.container, key, f"{self.label}.{key}".lstrip("."))

    def changes(self) -> Iterator[tuple[Any, Any, Any]]:
        """(key, old, new) for each entry that is no longer the same object."""
        now = contents(self.container)
        for key in self.before if self.partial else {**self.before, **now}:
            old, new = self.before.get(key, MISSING), now.get(key, MISSING)
            if old is not new:
                yield key, old, new

    def undo(self, changes: Sequence[tuple[Any, Any, Any]]) -> None:
        """Reverts these of its `changes`. A list, a deque or a set is refilled as a whole."""
        container = self.container
        if changes and isinstance(container, list | collections.deque | set):
            container.clear()
            refill = container.update if isinstance(container, set) else container.extend
            refill(self.before.values())
        else:
            for key, old, _ in changes:
                self.slot(key).store((), old)


@dataclass
class ModuleUse:
    module: nn.Module
    read: set[str] = field(default_factory=set)
    """The names that were read before any assignment to them."""
    written: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Context:
    label: str
    module: nn.Module | None = None
    is_argument: bool = False


class ObjectWatcher:
    def __init__(self, patch_globals: Callable[[dict[str, Any]], None]) -> None:
        self.patch_globals = patch_globals
        """Called with the globals of each of the user's functions, before they are watched."""
        self.tables: list[Table] = []
        self.seen: dict[int, Any] = {}
        self.labels: dict[int, str] = {}
        self.parents: dict[int, list[tuple[Any, Table | None, Any]]] = collections.defaultdict(list)
        """By id, the objects that refer to this one, with the table and key if there is one."""
        self.modules: dict[int, ModuleUse] = {}
        self.names_in_code: set[str] = set()
        self.generators: list[tuple[Any, str]] = []
        self.arrays: list[np.ndarray] = []
        self.also_read: list[Slot] = []
        """Slots that PyTorch's own code has read from its objects, which also need guards."""
        self._made: dict[int, ModuleUse] = {}
        """Modules that the step creates. They hold no earlier state, and need no guards."""
        self._own_packages: set[str] = set()
        self.function: Any = None
        """The step function, or None for a `capture_scope` block."""
        self._named_by_module: set[int] = set()
        self._queue: collections.deque[tuple[Any, _Context]] = collections.deque()

    def watch(self, root: Any, label: str, is_argument: bool = False) -> None:
        """Snapshots everything that `root` leads to."""
        with temporarily(active, "recorder", None):  # Our own reads are not the step's.
            self._reach(root, _Context(label, None, is_argument))
            while self._queue:
                self._enter(*self._queue.popleft())

    def watch_function(self, function: Any) -> None:
        """Watches the step function. Its package counts as user code, even if it is installed."""
        self.function = function
        package = (getattr(function, "__module__", None) or "").partition(".")[0]
        if package != "torch":
            self._own_packages.add(package)
        self.watch(function, type(function).__name__ if isinstance(function, nn.Module) else "")

    def _use(self, module: nn.Module) -> ModuleUse:
        use = self.modules.get(id(module)) or self._made.get(id(module))
        if use is None and not object.__getattribute__(module, "__dict__"):
            use = self._made[id(module)] = ModuleUse(module)
        elif use is None:
            use = self.modules[id(module)] = ModuleUse(module)
            self.watch(module, type(module).__name__)
        return use

    def note_read(self, module: nn.Module, name: str) -> None:
        use = self._use(module)
        if name not in use.written:
            use.read.add(name)

    def note_write(self, module: nn.Module, name: str) -> None:
        self._use(module).written.add(name)

    def _reach(self, value: Any, context: _Context) -> None:
        if id(value) not in self.seen:
            turns.watch(value)
            self.seen[id(value)], self.labels[id(value)] = value, context.label
            in_module = context.module is not None or isinstance(value, nn.Module)
            if in_module or len(self.seen) < _MAX_OBJECTS:
                self._queue.append((value, context))

    def _link(self, parent: Any, children: Iterable[Any], context: _Context) -> None:
        for child in children:
            if not isinstance(child, ATOMS):
                self.parents[id(child)].append((parent, None, None))
                self._reach(child, context)

    def _add_table(
        self, container: Any, context: _Context, holder: Any = None, names: Any = None
    ) -> None:
        turns.watch(container, names)
        before = contents(container)
        if names is not None:
            before = {name: before.get(name, MISSING) for name in names}
        table = Table(container, context.label, before, holder, context.module, context.is_argument)
        table.partial = names is not None
        self.tables.append(table)
        large = len(before) > _MAX_ITEMS_ENTERED
        for key, child in before.items():
            if isinstance(child, ATOMS) or child is MISSING:
                continue
            if not large or isinstance(child, Tensor | nn.Module):
                self.parents[id(child)].append((table.owner, table, key))
                inner = _Context(_label(table, key), context.module, context.is_argument)
                self._reach(child, inner)
                if context.module is not None and id(child) not in self._named_by_module:
                    self._named_by_module.add(id(child))
                    self.labels[id(child)] = inner.label

    def reference_count(self, value: Any) -> int:
        """In how many places the watched objects hold `value`."""
        references = self.parents[id(value)]
        return len({(id(table.container if table else x), key) for x, table, key in references})

    def is_users_own(self, table: Table) -> bool:
        """Whether it holds variables of the user's code, or attributes of one of its objects."""
        holder = table.holder
        owner = holder if isinstance(holder, types.FunctionType | type) else type(holder)
        return isinstance(holder, _NAMESPACES) or self.is_users(owner.__module__)

    def is_users(self, module_name: str | None) -> bool:
        file = getattr(sys.modules.get(module_name or ""), "__file__", None)
        if (module_name or "").partition(".")[0] in self._own_packages:
            return True
        if file is None:
            return module_name not in sys.builtin_module_names
        return owner_of(file) is Owner.USER

    def _enter(self, value: Any, context: _Context) -> None:
        if isinstance(value, Tensor):
            if not isinstance(value, CapturedTensor):
                self._add_table(vars(value), _Context(context.label), value)
        elif isinstance(value, Optimizer):
            self._enter_optimizer(value, context)
        elif isinstance(value, np.ndarray):
            self.arrays.append(value)
        elif isinstance(value, PYTHON_GENERATORS):
            self.generators.append((value, python_state(value)))
        elif isinstance(value, _CONTAINERS):
            if length_of(value) <= _MAX_ITEMS_WATCHED:
                self._add_table(value, context)
        elif isinstance(value, tuple | frozenset):
            if len(items := stored_items(value)) <= _MAX_ITEMS_ENTERED:
                self._link(value, items, context)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value, context)
        elif isinstance(value, types.MethodType):
            self._link(value, (value.__self__, value.__func__), _Context("self", context.module))
        elif isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _CONTAINERS):
            self._link(value, (value.__self__,), context)  # Such as `losses.append`.
        elif isinstance(value, functools.partial):
            self._link(value, (value.func, value.args, value.keywords), context)
        elif isinstance(value, types.ModuleType):
            if self.is_users(value.__name__) and value.__name__ not in self._own_packages:
                names = self.names_in_code & vars(value).keys()
                self._add_table(vars(value), _Context(context.label), value, sorted(names))
        elif isinstance(value, type):
            if self.is_users(value.__module__):
                members = (
                    getattr(x, "__func__", getattr(x, "fget", x)) for x in vars(value).values()
                )
                self._link(value, [*members, *value.__bases__], _Context(value.__name__))
                self._add_table(value, _Context(value.__name__), value)
        else:
            self._enter_instance(value, context)

    def _enter_optimizer(self, optimizer: Optimizer, context: _Context) -> None:
        """Watches what its groups and state refer to. `TrackedOptimizer` follows those tables."""
        fields = vars(optimizer)
        groups, states = fields.get("param_groups", ()), fields.get("state", {}).values()
        self._link(optimizer, (p for group in groups for p in group["params"]), context)
        held = [x for name, x in fields.items() if name not in _OPTIMIZER_TABLES]
        held += (x for state in states if isinstance(state, dict) for x in stored_items(state))
        self._link(optimizer, [x for x in held if not isinstance(x, Tensor)], context)
        self._link(optimizer, [type(optimizer)], context)

    def _enter_function(self, function: types.FunctionType, context: _Context) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._add_table(cell, _Context(name), function)
        if self.is_users(function.__globals__.get("__name__")):  # `wraps` changes `__module__`.
            global_names, all_names = names_used(code)
            self.names_in_code |= all_names
            self.patch_globals(function.__globals__)
            self._add_table(function.__globals__, _Context(""), function, global_names)
            self._add_table(vars(function), _Context(function.__name__), function)
            self._link(function, (function.__defaults__, function.__kwdefaults__), context)

    def _enter_instance(self, value: Any, context: _Context) -> None:
        cls = type(value)
        package = cls.__module__.partition(".")[0]
        if isinstance(value, nn.Module):
            context = _Context(context.label, value)
        elif hasattr(cls, "captured_function"):  # A compiled function is traced through.
            self._link(value, [value.captured_function()], context)
            return
        elif package in (*sys.stdlib_module_names, "wholestep") and not isinstance(
            value, _NAMESPACES
        ):
            return
        self._link(value, [cls], context)
        if hasattr(cls, "__slots__"):
            self._add_table(value, context, value)
        if isinstance(fields := getattr(value, "__dict__", None), dict):
            self._add_table(fields, context, value)

    def changes(self, skipped: Container[int] = ()) -> list[tuple[Table, Any, Any]]:
        """(table, key, new value) for each write so far, except to containers with these ids."""
        tables = (x for x in self.tables if id(x.container) not in skipped)
        return [(table, key, new) for table in tables for key, _, new in table.changes()]

    def restore(self) -> None:
        """Undoes the writes that each call will replay, which removes all captured values."""
        for table in self.tables:
            table.undo([change for change in table.changes() if self.is_replayed(table, *change)])

    def is_replayed(self, table: Table, key: Any, old: Any, new: Any) -> bool:
        """Whether a change is one that every call must make, and that capture itself must not."""
        if isinstance(table.holder, nn.Module):
            # A number that is read and then written is a counter, which is fixed at capture.
            use = self.modules.get(id(table.holder))
            is_counter = type(new) in (int, float) and (use is None or key in use.read)
            if isinstance(new, ATOMS) and not is_counter:
                return True
        elif table.is_argument and table.holder is not None and isinstance(new, ATOMS):
            return True
        elif (
            type(old) is type(new) is bool
            and self.function is not None
            and self.is_users_own(table)
        ):
            return True  # A flag such as `is_first`, which sends the next call down another branch.
        if holds_tensor(old) and not isinstance(table.container, collections.deque | set):
            return True
        holds_captured = any(True for _ in self.captured_within(new))
        return holds_captured or self.hides_state(table, key, old, new)

    def hides_state(self, table: Table, key: Any, old: Any, new: Any) -> bool:
        """Whether the next call may read a tensor that this one has left somewhere in `new`."""
        use = self.modules.get(id(table.holder))
        return (
            (use is None or key in use.read)
            and any(isinstance(x, CapturedTensor) for x in _reachable_tensors(new, self.seen))
            and any(True for _ in _reachable_tensors(old))
        )

    def captured_within(self, value: Any) -> Iterator[Any]:
        """The captured tensors and numbers in `value` and in the new objects that it holds."""
        pending, visited = [value], set()
        while pending:
            item = pending.pop()
            if isinstance(item, CapturedTensor) or number_of(item) is not None:
                yield item
            elif id(item) in visited or id(item) in self.seen or isinstance(item, _OPAQUE):
                continue
            elif isinstance(item, tuple):
                pending += stored_items(item)
            else:
                pending += stored_items(item) if isinstance(item, _CONTAINERS) else ()
                pending += attributes(item).values()
            visited.add(id(item))


_OPAQUE = (*ATOMS, Tensor, type, types.ModuleType, types.FunctionType)


def stored_items(container: Any) -> list[Any]:
    """The items of a built-in collection, or a dict's values. No method of a subclass is called."""
    base: Any = builtin_base(container) or (tuple if isinstance(container, tuple) else frozenset)
    return list(base.values(container) if issubclass(base, dict) else base.__iter__(container))


def holds_tensor(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(holds_tensor, stored_items(value)))
    return isinstance(value, Tensor)


def _reachable_tensors(value: Any, skipped: Container[int] = ()) -> Iterator[Tensor]:
    """Also finds those in closures, partials and other objects that no call could build again."""
    pending, visited = [value], set()
    while pending:
        item = pending.pop()
        if id(item) in visited or id(item) in skipped:
            continue
        visited.add(id(item))
        cls = type(item)  # `isinstance` would ask a proxy for its `__class__`.
        if issubclass(cls, Tensor):
            yield item
        elif cls is types.FunctionType:
            pending += (item.__closure__, item.__defaults__, item.__kwdefaults__)
        elif not issubclass(cls, _OPAQUE):
            pending += gc.get_referents(item)


def _label(table: Table, key: Any) -> str:
    """Names a module's tensors as its state_dict does."""
    if table.module is not None and table.holder is table.module and key in MODULE_TABLES:
        return table.label
    return table.slot(key).label


@functools.lru_cache(maxsize=4096)
def names_used(code: types.CodeType) -> tuple[tuple[str, ...], frozenset[str]]:
    """The global names, and all names, that `code` and the functions nested in it mention."""
    global_names = {
        instruction.argval: None
        for instruction in dis.get_instructions(code)
        if instruction.opname.endswith(("_GLOBAL", "_NAME")) and instruction.opname != "IMPORT_NAME"
    }
    names = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            inner_globals, inner_names = names_used(inner)
            global_names.update(dict.fromkeys(inner_globals))
            names |= inner_names
    return tuple(global_names), frozenset(names)
