"""Finds the Python objects that a function can reach, and copies what each of them holds."""

from __future__ import annotations

import argparse
import collections
import contextvars
import dis
import enum
import functools
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..capture.binding.fields import CELL
from ..capture.binding.slots import contents, slot_values
from ..capture.frames import Owner, owner_of
from ..capture.internals import MODULE_TABLES
from ..capture.tracing.outer import stored_items
from ..ir.program.origins import MISSING, builtin_base, fetch

ATOMS = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, np.number)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_CONTAINERS = (dict, list, collections.deque, set)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, queue.Queue)
_OPTIMIZER_TABLES = ("param_groups", "state", "defaults")
# A step may well reach a whole data set. Past these sizes, the search gives up on it.
_MAX_OBJECTS = 50_000
_MAX_ITEMS_ENTERED = 2_000
_MAX_ITEMS_COPIED = 200_000


class Table(NamedTuple):
    """A shallow copy of a collection, a cell, a class, an object's attributes or some globals."""

    container: Any
    before: dict[Any, Any]
    label_of: Callable[[Any], str] = str
    is_partial: bool = False
    """Whether only the keys in `before` count."""

    def restore(self) -> None:
        container, before, now = self.container, self.before, _contents(self.container)
        keys = before if self.is_partial else {**before, **now}
        changed = [key for key in keys if before.get(key, MISSING) is not now.get(key, MISSING)]
        base = builtin_base(container)
        if changed and base is not None and not self.is_partial:
            base.clear(container)  # Or else a key that was taken out would come back last.
            changed = list(before)
        for key in changed:
            _store(container, key, before.get(key, MISSING))


def _contents(container: Any) -> dict[Any, Any]:
    if isinstance(container, contextvars.ContextVar):
        return {"get()": container.get(MISSING)}
    if isinstance(container, types.CellType):
        held = fetch(container, CELL)
        return {} if held is MISSING else {"cell_contents": held}
    if isinstance(container, type):
        return dict(vars(container))
    return slot_values(container) if builtin_base(container) is None else contents(container)


def _store(container: Any, key: Any, value: Any) -> None:
    """Runs no method of a subclass. A sequence or a set is being refilled, in order."""
    base: Any = builtin_base(container)
    if isinstance(container, contextvars.ContextVar):
        if value is not MISSING:  # There is no way to unset one.
            container.set(value)
    elif isinstance(container, list | collections.deque | set):
        getattr(base, "add" if base is set else "append")(container, value)
    else:
        owner: Any = base or (type if isinstance(container, type) else object)
        kind = "item" if base else "attr"
        if value is MISSING:
            getattr(owner, f"__del{kind}__")(container, key)
        else:
            getattr(owner, f"__set{kind}__")(container, key, value)


class _Place(NamedTuple):
    label: str
    is_in_module: bool = False


class Reachable:
    def __init__(self, function: Any, roots: Iterable[tuple[str, Any]]) -> None:
        self.tables: list[Table] = []
        self.objects: dict[int, Any] = {}
        self.labels: dict[int, str] = {}
        self._named_by_module: set[int] = set()
        self._names_in_code: set[str] = set()
        self._queue: collections.deque[tuple[Any, _Place]] = collections.deque()
        # The function's own package counts as the user's code, even if it is installed.
        self._own_package = (getattr(function, "__module__", None) or "").partition(".")[0]
        name = type(function).__name__ if isinstance(function, nn.Module) else ""
        for label, root in ((name, function), *roots):
            self._reach([root], _Place(label))
            while self._queue:
                self._enter(*self._queue.popleft())

    def _reach(self, values: Iterable[Any], place: _Place) -> None:
        for value in values:
            if not (isinstance(value, ATOMS) or value is MISSING or id(value) in self.objects):
                self.objects[id(value)], self.labels[id(value)] = value, place.label
                is_model = place.is_in_module or isinstance(value, nn.Module)
                if is_model or len(self.objects) < _MAX_OBJECTS:
                    self._queue.append((value, place))

    def _copy(
        self, container: Any, place: _Place, label_of: Callable[[Any], str], names: Any = None
    ) -> None:
        before = _contents(container)
        if names is not None:
            before = {name: before.get(name, MISSING) for name in names}
        self.tables.append(Table(container, before, label_of, is_partial=names is not None))
        for key, child in before.items():
            if len(before) <= _MAX_ITEMS_ENTERED or isinstance(child, Tensor | nn.Module):
                self._reach([child], place._replace(label=label_of(key)))
                # A tensor is best known by its name in the model, however it was reached first.
                is_unnamed = id(child) in self.labels and id(child) not in self._named_by_module
                if place.is_in_module and is_unnamed:
                    self._named_by_module.add(id(child))
                    self.labels[id(child)] = label_of(key)

    def _is_users(self, module_name: str | None) -> bool:
        package = (module_name or "").partition(".")[0]
        if package == self._own_package and package not in ("torch", "wholestep"):
            return True
        file = getattr(sys.modules.get(module_name or ""), "__file__", None)
        if file is None:
            return module_name not in sys.builtin_module_names
        return owner_of(file) is Owner.USER

    def _enter(self, value: Any, place: _Place) -> None:
        attribute = functools.partial(_attribute, place.label)
        if isinstance(value, (np.ndarray, *GENERATORS)):
            return
        if isinstance(value, Tensor | threading.local):
            self._copy(vars(value), _Place(place.label), attribute)
        elif isinstance(value, contextvars.ContextVar):
            self._copy(value, place, attribute)
        elif isinstance(value, Optimizer):
            self._enter_optimizer(value, place)
        elif isinstance(value, _CONTAINERS):
            if builtin_base(value).__len__(value) <= _MAX_ITEMS_COPIED:
                self._copy(value, place, functools.partial(_item, place))
        elif isinstance(value, tuple | frozenset):
            self._reach(stored_items(value)[:_MAX_ITEMS_ENTERED], place)
        elif isinstance(value, types.FunctionType):
            self._enter_function(value, place)
        elif isinstance(value, types.MethodType):
            self._reach((value.__self__, value.__func__), place._replace(label="self"))
        elif isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, _CONTAINERS):
            self._reach([value.__self__], place)  # Such as `losses.append`.
        elif isinstance(value, functools.partial):
            self._reach((value.func, value.args, value.keywords), place)
        elif isinstance(value, types.ModuleType):
            if self._is_users(value.__name__) and value.__name__ != self._own_package:
                names = sorted(self._names_in_code & vars(value).keys())
                self._copy(vars(value), _Place(place.label), attribute, names)
        elif isinstance(value, type):
            if self._is_users(value.__module__):
                inner = _Place(value.__name__)
                members = (
                    getattr(x, "__func__", getattr(x, "fget", x)) for x in vars(value).values()
                )
                self._copy(value, inner, functools.partial(_attribute, value.__name__))
                self._reach([*members, *value.__bases__], inner)
        else:
            self._enter_instance(value, place)

    def _enter_optimizer(self, optimizer: Optimizer, place: _Place) -> None:
        """Reaches what its groups and its state refer to. `Snapshot` names those tables itself."""
        fields = vars(optimizer)
        groups, states = fields.get("param_groups", ()), fields.get("state", {}).values()
        self._reach((p for group in groups for p in group["params"]), place)
        held = [x for name, x in fields.items() if name not in _OPTIMIZER_TABLES]
        held += (x for state in states if isinstance(state, dict) for x in state.values())
        self._reach([*(x for x in held if not isinstance(x, Tensor)), type(optimizer)], place)

    def _enter_function(self, function: types.FunctionType, place: _Place) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._copy(cell, _Place(name), lambda _, name=name: name)  # type: ignore[misc]
        if self._is_users(function.__globals__.get("__name__")):  # `wraps` changes `__module__`.
            codes = list(_with_nested(code))
            self._names_in_code.update(name for x in codes for name in x.co_names)
            instructions = (x for inner in codes for x in dis.get_instructions(inner))
            names = [x.argval for x in instructions if x.opname.endswith("_GLOBAL")]
            self._copy(function.__globals__, _Place(""), str, names)
            own = function.__name__
            self._copy(vars(function), _Place(own), functools.partial(_attribute, own))
            self._reach((function.__defaults__, function.__kwdefaults__), place)

    def _enter_instance(self, value: Any, place: _Place) -> None:
        cls = type(value)
        is_standard = cls.__module__.partition(".")[0] in (*sys.stdlib_module_names, "wholestep")
        if isinstance(value, nn.Module):
            place = place._replace(is_in_module=True)
        elif hasattr(cls, "captured_function"):
            self._reach([value.captured_function()], place)
            return
        elif is_standard and not isinstance(value, _NAMESPACES):
            return
        elif hasattr(cls, "__next__") and not self._is_users(cls.__module__):
            return  # A data loader's counts have to stay in step with its workers.
        self._reach([cls], place)
        attribute = functools.partial(_attribute, place.label)
        if hasattr(cls, "__slots__"):
            self._copy(value, place, attribute)
        if isinstance(fields := getattr(value, "__dict__", None), dict):
            self._copy(fields, place, attribute)


def _attribute(owner: str, name: Any) -> str:
    """Names a module's tensors as its `state_dict` does."""
    return owner if name in MODULE_TABLES else f"{owner}.{name}".lstrip(".")


def _item(place: _Place, key: Any) -> str:
    if place.is_in_module and isinstance(key, str):
        return f"{place.label}.{key}".lstrip(".")
    return f"{place.label}[{repr(key) if isinstance(key, ATOMS) else '...'}]"


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
