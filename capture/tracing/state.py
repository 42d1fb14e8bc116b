"""The Python objects from outside a step, as far as the step has read or written them.

An object is outer if the step has found it in an outer object, starting from its own function, its
arguments and the globals of the code that it runs. All other objects are the step's own.
"""

from __future__ import annotations

import collections
import functools
import threading
import types
import weakref
from collections.abc import Callable, Container, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn, Protocol

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ...ir.errors import CaptureError, SideEffectError
from ...ir.program import turns
from ...ir.program.guards import PLAIN_TYPES, is_plain, is_same
from ...ir.program.origins import MISSING, Field, Found, Leaf, is_a
from ...ir.program.signature import Rebound
from ...ir.types import FLOAT64, INT64
from ..binding import fields
from ..binding.trees import can_be_loose, is_number
from ..context import StandIn
from ..frames import Owner, owner_of, user_source
from ..internals import MODULE_TABLES
from ..scalars.numbers import SYMBOLIC, NumberInputs
from . import scripted
from .events import Unobserved
from .history import History, child
from .natives import has_hidden_state
from .outer import Outer, stored_items

_PARTS: dict[type, tuple[Field, ...]] = {
    cls: tuple(fields.attribute(name, is_constant=True) for name in names.split())
    for cls, names in {
        types.MethodType: "__self__ __func__",
        types.BuiltinMethodType: "__self__",
        types.MethodWrapperType: "__self__",
        functools.partial: "func args keywords",
        staticmethod: "__func__",
        classmethod: "__func__",
        property: "fget fset",
    }.items()
}
"""What C code takes out of these objects where no instruction shows it."""
_PARTS[types.MappingProxyType] = (Field("mapping", fields.behind_proxy, None, True, form="{}"),)
_PROXIED = Field("referent", fields.behind_weak_proxy, form="{}")
_PARTS[weakref.ProxyType] = _PARTS[weakref.CallableProxyType] = (_PROXIED,)
_CLOSURE, _GLOBALS = (fields.attribute(x, is_constant=True) for x in ("__closure__", "__globals__"))
_TRANSPARENT = (
    *(dict, list, tuple, set, collections.deque, types.SimpleNamespace, np.ndarray, Tensor),
    *(types.CellType, types.FunctionType, weakref.ref, threading.local, ContextVar, *_PARTS),
)
"""The built-in classes all of whose uses the tracer sees."""
_ENDS_CONTEXT = (type, types.ModuleType, types.FunctionType)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_builtin_class(cls: type) -> bool:
    """Whether nobody can assign to its attributes."""
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def is_ours(cls: type) -> bool:
    return str(cls.__module__).startswith("wholestep.")


class Sized(Protocol):
    """The values in slots whose sizes are named dimensions."""

    numbers: dict[tuple[Outer, Any], int]
    """The named size that each such int is."""
    arguments: list[Rebound]
    """The ints among the arguments that are named sizes, each as a slot."""
    leaves: dict[int, Leaf]
    """By the id of each such tensor, the origin of its stand-in, whose position is still unset."""

    def seen(self, outer: Outer, key: Any, value: Any) -> Any:
        """What the step gets for `value`. None if that is no such value."""

    def int_argument(self, value: Any, place: Found) -> Any:
        """The same, for an argument."""


class OuterState:
    def __init__(
        self, numbers: NumberInputs, history: History | None, labels: dict[int, str]
    ) -> None:
        """With no history, this is the capture of a graph, for which no number varies."""
        self.history, self._numbers = history, numbers
        self.known: dict[int, Outer] = {}
        """By the id of each outer object, and of its shadow."""
        self.log: list[tuple[Outer, Any]] = []
        """Each key that was read, in order."""
        self.written: list[tuple[Outer, Any]] = []
        """Each write, in order. The key is MISSING for a change to a container as a whole."""
        self.varying: set[tuple[Outer, Any]] = set()
        self.number_inputs: dict[tuple[Outer, Any], Found] = {}
        self.loose_arguments: dict[Outer, Found | Leaf] = {}
        self.labels = labels
        """By id, names for modules and their tensors that end as their state_dict keys do."""
        self.modules: dict[int, nn.Module] = {}
        self.arrays: list[np.ndarray] = []
        self.made: dict[int, Any] = {}
        """The step's own cells, classes and modules. Any other of those kinds is outer."""
        self.scripted = scripted.ScriptedModules()
        self.identified: dict[int, Any] = {}
        """The objects for whose `id` the step has asked."""
        self.class_being_made: str | None = None
        self.unnamed: set[int] = set()
        """The ids of the tensors whose labels stand until the step reads them by a name."""
        self.reader_is_user = self.reader_is_framework = False
        self.sized: Sized | None = None
        """Set if the capture has named dimensions."""
        self.on_optimizer: Callable[[Optimizer], None] = lambda _: None

    @property
    def is_for_graph(self) -> bool:
        return self.history is None

    def refuse(self, problem: str, kind: type[CaptureError] = SideEffectError) -> NoReturn:
        raise kind(problem, user_source())

    def find(self, value: Any) -> Outer | None:
        """The record of `value`, unless it is the step's own."""
        outer = self.known.get(id(value))
        if outer is not None or id(value) in self.made:
            return outer
        cls = type(value)
        if issubclass(cls, nn.Module | Optimizer):
            if object.__getattribute__(value, "__dict__"):
                return self.root(value, cls.__name__)
            self.made[id(value)] = value
        elif issubclass(cls, type) and value.__name__ == self.class_being_made:
            self.made[id(value)] = value
        elif issubclass(cls, type | types.ModuleType):
            return self.root(value, getattr(value, "__name__", "module"))
        return None

    def root(self, value: Any, label: str, argument_path: int | None = None) -> Outer:
        """Notes an outer object that is the same in every call, with no guard to say so."""
        if id(value) not in self.known and is_a(value, Tensor):
            self.unnamed.add(id(value))
        outer = self.known.get(id(value)) or self._add(
            value, label, argument_path or id(value), None, argument_path is not None
        )
        outer.is_pinned = True
        return outer

    def loose_argument(self, value: Any, label: str, path: int, place: Found | Leaf) -> Any:
        """Notes an argument that each call may bring anew. Returns what the step is to get."""
        outer = self.known.get(id(value)) or self._add(value, label, path, None, is_argument=True)
        self.loose_arguments[outer] = place
        return self.as_seen(value)

    def symbolic(self, value: float, origin: Found, path: int) -> Any:
        assert self.history is not None
        self.history.symbolic.add(path)
        origin.dtype = INT64 if type(value) is int else FLOAT64
        number = self._numbers.add(origin, value)
        number.is_numpy = isinstance(value, np.generic)
        return number.symbolic()

    def read(self, outer: Outer, key: Any) -> Any:
        """What the step finds at `key`, which is MISSING if nothing is there."""
        if key in outer.seen or key in outer.unwatched:
            return outer.final(key)
        if self.reader_is_user:
            outer.read_by_user.add(key)
        if key in outer.reads:
            if outer.shadow is not None or type(key) is Field:
                return outer.reads[key]
            if (now := outer.stored(key)) is not outer.reads[key] and has_state(now):
                self.root(now, outer.label_of(key))  # Another thread's doing. The guard will fail.
            return now
        turns.watch(outer.value, key)
        value = outer.reads[key] = outer.stored(key)
        self.log.append((outer, key))
        if (seen := self._arrived(outer, key, value)) is not value:
            outer.given[key] = seen
            if not is_a(outer.value, tuple):
                self.shadow_for(outer, key)
                outer.show(key, seen)
            else:
                outer.seen[key] = seen
        return seen

    def forget_reads(self, outer: Outer | None, keys: Container[Any]) -> None:
        """For keys that capture itself has just set, in the real object."""
        assert outer is not None
        self.log[:] = [x for x in self.log if x[0] is not outer or x[1] not in keys]
        for key in [key for key in outer.reads if key in keys]:
            del outer.reads[key]

    def read_shallow(self, outer: Outer, key: Any) -> None:
        """Guards the identity of what `key` holds, where the step gets no hold of that."""
        if key not in outer.reads:
            outer.reads[key] = outer.stored(key)
            self.log.append((outer, key))

    def _arrived(self, parent: Outer, key: Any, value: Any) -> Any:
        path = child(parent.path, key)
        varies = self.history is not None and self.history.varies(path, value)
        if key is fields.LENGTH or key is fields.KEYS or key is fields.METADATA:
            return value
        if self.sized is not None and (sized := self.sized.seen(parent, key, value)) is not None:
            if is_a(value, Tensor) and id(value) not in self.known:
                self._add(value, parent.label_of(key), path, parent, key=key)
            if varies:
                self.varying.add((parent, key))
            return sized
        if varies and is_number(value):
            origin = self.number_inputs[parent, key] = Found(-1, label=parent.label_of(key))
            return self.symbolic(value, origin, path)
        if not has_state(value) or (is_plain(value) and not varies):
            return value
        if varies:
            self.varying.add((parent, key))
        if id(value) not in self.known:
            label = parent.label_of(key)
            self._add(value, "self" if label == "__self__" else label, path, parent, key=key)
        elif id(value) in self.unnamed:
            self.unnamed.remove(id(value))
            self.known[id(value)].label = parent.label_of(key)
        return self.as_seen(value)

    def as_seen(self, value: Any) -> Any:
        """A tuple cannot show a symbolic number in place, so the step gets another tuple."""
        outer = self.known.get(id(value))
        if outer is None or not outer.seen or not is_a(value, tuple):
            return value
        items = (outer.seen.get(i, item) for i, item in enumerate(stored_items(value)))
        return tuple.__new__(type(value), items)

    def _add(
        self,
        value: Any,
        label: str,
        path: int,
        parent: Outer | None,
        is_argument: bool = False,
        key: Any = None,
    ) -> Outer:
        cls = type(value)
        if issubclass(cls, nn.Module) and id(value) not in self.modules:
            self._name_parts(value, label)
        elif issubclass(cls, type | types.ModuleType):
            label = getattr(value, "__name__", label)
        # C code may use a native object anywhere. An argument gets this far without being touched.
        is_opaque = parent is not None and has_hidden_state(cls) and not is_a(value, _TRANSPARENT)
        is_pinned = is_opaque or not can_be_loose(value)
        outer = Outer(value, self.labels.get(id(value), label), id(value) if is_pinned else path)
        self.known[id(value)], outer.is_pinned = outer, is_pinned
        if parent is not None and not issubclass(cls, _ENDS_CONTEXT):
            outer.in_module, is_argument = parent.in_module, parent.is_argument
        outer.in_module |= issubclass(cls, nn.Module)
        outer.is_argument = is_argument
        if parent is not None and type(key) is Field and key.name == "__dict__":
            outer.holder, outer.is_namespace = parent, True
        elif parent is not None and parent.holder is not None and key in MODULE_TABLES:
            outer.label, outer.is_namespace = parent.label, True
        self._read_parts(outer)
        return outer

    def _read_parts(self, outer: Outer) -> None:
        value, cls = outer.value, type(outer.value)
        for part in _PARTS.get(cls, ()):
            self.read(outer, part)
        if issubclass(cls, tuple):
            self.read(outer, fields.LENGTH)
            for index in range(tuple.__len__(value)):
                self.read(outer, index)
        elif cls is frozenset:
            for item in filter(has_state, value):
                self.root(item, outer.label)
        elif cls is types.FunctionType:
            self._read_function(outer)
        elif issubclass(cls, np.ndarray):
            self.arrays.append(value)
        elif issubclass(cls, scripted.HOLDERS) and not self.is_for_graph:
            with Unobserved():
                self.read_shallow(outer, self.scripted.field_for(value))

    def _read_function(self, outer: Outer) -> None:
        function = outer.value
        is_frameworks = owner_of(function.__code__.co_filename) is Owner.FRAMEWORK
        if is_frameworks and outer.is_pinned and not function.__closure__:
            return
        if function.__globals__.get("__name__", "").startswith("wholestep."):
            outer.is_pinned = True
            return
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            self.read(outer, fields.attribute(name, is_constant=is_frameworks))
        if (keywords := self.known.get(id(function.__kwdefaults__))) is not None:
            for name in function.__kwdefaults__:
                self.read_plain(keywords, name)
        if (defaults := self.known.get(id(function.__defaults__))) is not None:
            for index in defaults.seen:
                self.read_plain(defaults, index)
        self.globals_of(function.__globals__)
        self.read(outer, _GLOBALS)
        if self.read(outer, _CLOSURE) is not None:
            for name, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
                self.known[id(cell)].label = name

    def read_plain(self, outer: Outer, key: Any) -> Any:
        """For a key that C code is about to read by itself, and where it finds no symbolic."""
        if is_a(seen := self.read(outer, key), SYMBOLIC):
            number = seen.node
            return number.recorder.concrete(number.value, number.capture_id)
        if type(seen) is not type(stored := outer.reads.get(key, seen)) or seen is stored:
            return seen
        for index in list(getattr(self.known.get(id(stored)), "seen", ())):
            self.read_plain(self.known[id(stored)], index)
        return stored

    def _name_parts(self, module: nn.Module, label: str) -> None:
        """Names all that lies under a module, so that no name depends on the order of reading."""
        self.modules[id(module)], self.labels[id(module)] = module, label
        attributes = object.__getattribute__(module, "__dict__")
        for table in (attributes.get(name, {}) for name in MODULE_TABLES):
            for name, part in table.items() if is_a(table, dict) else ():
                if id(part) in self.labels:
                    continue
                if is_a(part, nn.Module):
                    self._name_parts(part, f"{label}.{name}".lstrip("."))
                elif part is not None:
                    self.labels[id(part)] = f"{label}.{name}".lstrip(".")

    def pin_arrays_under(self, view: np.ndarray) -> bool:
        """For a view of which the graph will read the memory. Returns whether there are any."""
        under = [array for array in self.arrays if np.may_share_memory(view, array)]
        for array in under:
            self.root(array, "an array")
        return bool(under)

    def label_of(self, value: Any) -> str | None:
        outer = self.known.get(id(value))
        return self.labels.get(id(value)) or (outer and outer.label) or None

    def globals_of(self, namespace: dict[str, Any]) -> Outer:
        outer = self.known.get(id(namespace))
        if outer is None:
            is_users = owner_of(str(namespace.get("__file__"))) is Owner.USER
            is_users &= namespace.get("__name__") != "builtins"
            outer = self.root(namespace, "" if is_users else str(namespace.get("__name__")))
            outer.is_only_globals = True
        outer.is_namespace = outer.is_pinned = True
        return outer

    def namespace_of(self, outer: Outer, is_hidden: bool = False) -> Outer | None:
        """The dict of its attributes, if it has one."""
        if is_a(outer.value, type):
            key = fields.CLASS_NAMESPACE
        elif is_a(outer.value, types.ModuleType):
            key = fields.MODULE_NAMESPACE
        else:
            key = fields.HIDDEN_NAMESPACE if is_hidden else fields.NAMESPACE
        namespace = self.known.get(id(self.read(outer, key)))
        if namespace is not None and is_a(outer.value, threading.local):
            self.varying.add((outer, key))  # Each thread has its own.
        return namespace

    def shadow_for(self, outer: Outer, key: Any = None) -> None:
        if outer.shadow is None and type(key) is not Field:
            self.known[id(outer.make_shadow())] = outer

    def write(self, outer: Outer, key: Any, value: Any) -> None:
        """Holds the write back: only the step sees it. Writing MISSING deletes."""
        self.shadow_for(outer, key)
        if key not in outer.unwatched:
            if key not in outer.writes:
                outer.writes[key] = outer.reads[key] if key in outer.reads else outer.stored(key)
            self.written.append((outer, key))
            if self.reader_is_user:
                outer.written_by_user.add(key)
        outer.show(key, value)

    def changes_since(self, count: int) -> Iterator[tuple[str, Any]]:
        """The name and the present value of each place that later writes have left changed."""
        for outer, key in dict.fromkeys(self.written[count:]):
            if key is MISSING:
                yield outer.label, stored_items(outer.shadow)
            elif key in outer.writes and not is_same(new := outer.final(key), outer.writes[key]):
                yield outer.label_of(key), new

    def is_changed(self, outer: Outer) -> bool:
        """Whether the step has written to its items or its attributes."""
        return any(x is outer or x.holder is outer for x, _ in self.written)

    def records(self) -> Iterator[Outer]:
        return (outer for key, outer in self.known.items() if key == id(outer.value))


def has_state(value: Any) -> bool:
    """Whether there is more to know of it than its value or its identity."""
    cls = type(value)
    if cls in PLAIN_TYPES or value is MISSING or issubclass(cls, StandIn):
        return False
    return not is_ours(cls)
