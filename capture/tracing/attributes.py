"""Python's rules for attributes, followed far enough to know which slots a lookup reads.

Whatever is written in Python, such as a property or `__getattr__`, is left to run, and is followed
like any other code.
"""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Container
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from ...ir.program.guards import PLAIN_TYPES, is_same
from ...ir.program.origins import MISSING, Field, is_a
from ..binding import fields
from ..context import StandIn
from ..internals import is_wrapper
from ..scalars.numbers import SYMBOLIC
from . import lookalikes
from .code_kinds import invoke, relay
from .containers import Containers
from .internals import VERSION_COUNTER, VIEW_BASE
from .outer import Outer
from .state import OuterState, is_builtin_class, is_ours

Answer: TypeAlias = Callable[[], Any]
"""Gives what the step is to get, where that is not what the real object would give."""
_PROXIES = (weakref.ProxyType, weakref.CallableProxyType)
_WITHOUT_STATE = frozenset({*PLAIN_TYPES, tuple, list, dict, set, slice})
_SELDOM_EXTENDED = (collections.OrderedDict, types.FunctionType)
"""Nobody hides one of their methods behind an attribute, so that is not worth a guard."""
_MRO = Field("__mro__", vars(type)["__mro__"].__get__)


class Attributes:
    def __init__(
        self, state: OuterState, containers: Containers, patched: Container[tuple[type, str]]
    ) -> None:
        """`patched` has the attributes of classes that hold a patch of ours while we capture."""
        self._state, self._containers, self._patched = state, containers, patched
        self.call: Callable[..., Any] = invoke
        """Calls a hook that is written in C as the step would, as in `__getattr__ = dict.get`."""
        self._lookups: dict[tuple[int, str], tuple[Any, bool, type]] = {}

    def on_class(self, cls: type, name: str) -> Any:
        return self._lookup(cls, name)[0]

    def _lookup(self, cls: type, name: str) -> tuple[Any, bool, type]:
        """The class's attribute, and whether only the step sees that. Keeps the class alive."""
        found = self._lookups.get((id(cls), name))
        if found is None:
            found = *self._search(cls.__mro__, name), cls
            if id(cls) not in self._state.made:
                self._lookups[id(cls), name] = found
                if not is_builtin_class(cls) and not cls.__module__.startswith(
                    ("wholestep.", "torch")
                ):
                    self._state.read_shallow(self._state.root(cls, cls.__name__), _MRO)
        return found

    def _search(self, classes: tuple[type, ...], name: str) -> tuple[Any, bool]:
        state, is_private = self._state, False
        for cls in classes:
            is_fixed = is_builtin_class(cls) or is_ours(cls) or (cls, name) in self._patched
            if is_fixed or (outer := state.find(cls)) is None:
                value = vars(cls).get(name, MISSING)
            else:
                namespace = state.namespace_of(outer)
                assert namespace is not None
                value = state.read(namespace, name)
                is_private |= name in namespace.seen
            if value is not MISSING:
                break
        return value, is_private

    def load(self, owner: Any, name: str) -> Answer | None:
        """Notes what `owner.name` reads. Returns None if the real lookup gives the right result."""
        cls = type(owner)
        if cls in _WITHOUT_STATE:
            return None
        if cls in _PROXIES:
            referent = self.behind(owner)
            return self.load(referent, name) or (lambda: invoke(getattr, referent, name))
        hook, fallback = self.on_class(cls, "__getattribute__"), self.on_class(cls, "__getattr__")
        if is_a(hook, types.FunctionType):
            answer = None
        elif is_usual(hook, "__getattribute__"):
            answer = self.load_natively(owner, name)
        else:
            answer = functools.partial(self.call, hook, owner, name)
        if answer is None and (fallback is MISSING or is_a(fallback, types.FunctionType)):
            return None
        lookup = answer or functools.partial(hook, owner, name)
        return lambda: self._with_fallback(lookup, fallback, owner, name)

    def behind(self, proxy: Any) -> Any:
        return fields.behind_weak_proxy(proxy) if type(proxy) in _PROXIES else proxy

    @relay
    def _with_fallback(self, lookup: Answer, fallback: Any, owner: Any, name: str) -> Any:
        try:
            return lookup()
        except AttributeError:
            if fallback is MISSING:
                raise
        return self.call(_bound(fallback, owner, type(owner)), name)

    def load_natively(self, owner: Any, name: str) -> Answer | None:
        """The same for `object.__getattribute__`, which knows nothing of `__getattr__`."""
        cls = type(owner)
        if cls is super:
            return self.load_from_super(owner.__thisclass__, owner.__self__, name)
        if name == "__class__" and issubclass(cls, (StandIn, *SYMBOLIC)):
            return None if self._state.reader_is_framework else lambda: lookalikes.type_of(owner)
        inherited, is_private, _ = self._lookup(cls, name)
        if issubclass(cls, Tensor):
            outer = self._tensor(owner, name, inherited)
        elif (outer := self.outer_of(owner)) is not None:
            owner = outer.value  # Not its shadow.
        if hasattr(type(inherited), "__set__") or hasattr(type(inherited), "__delete__"):
            return self._load_descriptor(outer, owner, inherited, is_private)
        if issubclass(cls, type):
            own, own_is_private, _ = self._lookup(owner, name)
            is_private |= own_is_private
            if own is not MISSING:
                return (lambda: _bound(own, None, owner)) if is_private else None
        elif inherited is not MISSING and cls in _SELDOM_EXTENDED and name not in vars(owner):
            return None
        elif outer is not None and (namespace := self._namespace(outer)) is not None:
            own = self._state.read(namespace, name)
            is_private |= namespace.shadow is not None
            if own is not MISSING:
                return (lambda: own) if is_private else None
            if issubclass(cls, types.ModuleType):
                self._state.read(namespace, "__getattr__")
                is_private &= name in namespace.writes
        elif is_private and cls.__dictoffset__ and name in fields.HIDDEN_NAMESPACE.get(owner):
            return None
        return (lambda: _bound(inherited, owner, cls, name)) if is_private else None

    def load_from_super(self, start: type, owner: Any, name: str) -> Answer | None:
        is_class = is_a(owner, type) and start in owner.__mro__
        classes = (cls := owner if is_class else type(owner)).__mro__
        if start not in classes:
            return None
        found, is_private = self._search(classes[classes.index(start) + 1 :], name)
        return (lambda: _bound(found, None if is_class else owner, cls)) if is_private else None

    def outer_of(self, owner: Any) -> Outer | None:
        """Its record, once its class is guarded."""
        outer = self._state.find(owner)
        if outer is not None and fields.CLASS not in outer.reads:
            if not is_builtin_class(type(owner)) and not is_a(owner, type | Tensor):
                self._state.read(outer, fields.CLASS)
            if is_a(owner, Optimizer):
                self._state.on_optimizer(owner)
        return outer

    def _tensor(self, tensor: Tensor, name: str, inherited: Any) -> Outer | None:
        """A tensor's record, if the lookup concerns Python's attributes and not the tensor's."""
        state = self._state
        if name == VERSION_COUNTER and not (state.reader_is_framework or state.is_for_graph):
            state.refuse("the step reads a tensor's version counter. Read it outside the step.")
        if name == VIEW_BASE and state.reader_is_user and not state.is_for_graph:
            state.refuse("the step asks what a tensor is a view of. Ask that outside the step.")
        if is_a(tensor, StandIn) or id(tensor) in state.made:
            return None
        if (outer := self._state.known.get(id(tensor))) is not None:
            self._containers.touched_tensors[id(tensor)] = outer
        if inherited is MISSING or name == "__dict__" or name in vars(tensor):
            return outer or self._state.root(tensor, "a tensor")
        return outer if outer is not None and fields.NAMESPACE in outer.reads else None

    def _namespace(self, outer: Outer) -> Outer | None:
        cls = type(outer.value)
        if not cls.__dictoffset__ and not lookalikes.is_thread_local(outer.value):
            return None
        is_hidden = is_a(self.on_class(cls, "__getattribute__"), types.FunctionType)
        return self._state.namespace_of(outer, is_hidden)

    def _load_descriptor(
        self, outer: Outer | None, owner: Any, descriptor: Any, is_private: bool
    ) -> Answer | None:
        kind, state = type(descriptor), self._state
        if outer is None or kind not in (types.MemberDescriptorType, types.GetSetDescriptorType):
            self.on_class(kind, "__get__")
            if kind is property and not is_a(descriptor.fget, types.FunctionType | None):
                return functools.partial(self.call, descriptor.fget, owner)
            return (lambda: _bound(descriptor, owner, type(owner))) if is_private else None
        name = descriptor.__name__
        if name == "__dict__":
            state.namespace_of(outer) if is_a(owner, type) else self._namespace(outer)
        elif is_a(owner, np.ndarray) and name in ("T", "real", "imag", "mT"):
            view = Field(name, descriptor.__get__, is_constant=True)
            return self._answer(outer, view, descriptor)
        elif is_a(owner, np.ndarray) and name in ("flat", "data", "base", "ctypes"):
            self._containers.expose(owner)
        elif not is_a(owner, type | Tensor) and name != "__class__":
            field = fields.CELL if type(owner) is types.CellType else fields.member(descriptor)
            if kind is types.MemberDescriptorType or is_same(*map(outer.stored, (field, field))):
                return self._answer(outer, field, descriptor)
            outer.is_pinned = True
        return None

    def _answer(self, outer: Outer, field: Field, descriptor: Any) -> Answer | None:
        value = self._state.read(outer, field)
        if field not in outer.seen and not field.is_constant:
            return None
        return lambda: (
            _bound(MISSING, outer.value, type(outer.value), field.name)
            if value is MISSING
            else value
        )

    def store(self, owner: Any, name: str, value: Any) -> bool:
        """Returns whether the write has been held back. A value of MISSING deletes."""
        owner = self.behind(owner)
        kind = "__delattr__" if value is MISSING else "__setattr__"
        if is_a(hook := self.on_class(type(owner), kind), types.FunctionType):
            return False
        if is_usual(hook, kind):
            return self.store_natively(owner, name, value)
        self.call(_bound(hook, owner, type(owner)), name, *[value] * (value is not MISSING))
        return True

    def store_natively(self, owner: Any, name: str, value: Any) -> bool:
        state, cls = self._state, type(owner)
        descriptor = self.on_class(cls, name)
        is_data = hasattr(type(descriptor), "__set__")
        if is_data and not is_a(
            descriptor, types.MemberDescriptorType | types.GetSetDescriptorType
        ):
            self.on_class(type(descriptor), "__set__")
            return False
        is_new = id(owner) not in state.known and id(owner) not in state.made
        if is_new and issubclass(cls, Tensor) and not issubclass(cls, StandIn):
            if is_wrapper(cls) and not vars(owner):  # It is being given the tensors that it wraps.
                state.made[id(owner)] = owner
            else:
                state.root(owner, "a tensor")
        if (outer := self.outer_of(owner)) is None:
            return False
        key: Any
        is_special = issubclass(cls, type) and name.startswith("__") and name.endswith("__")
        if type(descriptor) is types.MemberDescriptorType and not is_builtin_class(cls):
            table, key = outer, fields.member(descriptor)
        elif cls is types.CellType:
            table, key = outer, fields.CELL
        elif is_data or is_special:
            if not state.is_for_graph:
                state.refuse(
                    f"the step assigns to {outer.label}.{name}, which cannot be held back until "
                    "the step has run. Make that change outside the step."
                )
            return False
        elif (issubclass(cls, type) and is_builtin_class(owner)) or (
            namespace := state.namespace_of(outer)
            if issubclass(cls, type)
            else self._namespace(outer)
        ) is None:
            return False
        else:
            table, key = namespace, name
        if value is MISSING and state.read(table, key) is MISSING:
            raise AttributeError(name)
        state.write(table, key, value)
        if issubclass(cls, type):
            self._lookups.clear()
        return True


def is_usual(method: Any, name: str) -> bool:
    """Whether a special method in C is one of that name, and not another put in its place."""
    return getattr(method, "__name__", None) == name


@relay
def _bound(found: Any, instance: Any, cls: type, name: str = "") -> Any:
    if found is MISSING:
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
    bind = getattr(type(found), "__get__", None)
    return found if bind is None else bind(found, instance, cls)
