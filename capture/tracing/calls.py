"""Decides what happens in place of each call that the tracer cannot follow into."""

from __future__ import annotations

import builtins
import contextvars
import functools
import importlib
import logging
import operator
import random
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...ir.errors import UncapturedRandomnessError
from ...ir.program.guards import is_plain
from ...ir.program.origins import MISSING, is_a
from ..binding import caches, fields
from ..binding.trees import map_leaves
from ..context import StandIn, active, suspended
from ..frames import Owner, owner_of, user_source
from ..tensors.memory import current_memory
from . import natives, scripted, torch_settings
from .builtin_models import BuiltinModels
from .code_kinds import Kind, followed, invoke, kind_of
from .containers import COLLECTIONS, plain
from .events import Unobserved
from .held import captured_within
from .internals import EMIT_LOG_RECORD, GROUP_LOOKUPS, behind_dynamo

EXPOSE: Any = object()
"""In place of a replacement: the function is pure, but may read all that it is given."""
RANDOM_GENERATORS = (
    *(random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator),
)
_CACHE = type(functools.cache(len))
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LOOKUPS = (operator.attrgetter, operator.itemgetter, operator.methodcaller)
_GIVING_A_FUNCTION = (property, staticmethod, classmethod, functools.partialmethod)
_QUERIES = {
    *map(id, (logging.Logger.isEnabledFor, logging.getLogger, threading.get_ident)),
    *map(id, (torch.initial_seed, *GROUP_LOOKUPS)),
}
_LOGGING = {*map(id, (EMIT_LOG_RECORD, logging.Logger.handle, logging.basicConfig))}
_IMPORTS = {*map(id, (importlib.import_module, __import__))}
_SEE_ATTRIBUTES = {"__reduce_ex__", "__reduce__", "__getstate__", "__dir__", "dir", "format"}
_aten = torch.ops.aten
_STRIDE_OPS = _aten.stride, _aten.stride.int, _aten.sym_stride, _aten.sym_stride.int
_ASKING_OF_MEMORY = {
    id(function): what
    for what, functions in {
        "strides": (Tensor.stride, *_STRIDE_OPS),
        "offset": (Tensor.storage_offset, _aten.storage_offset, _aten.storage_offset.default),
        "storage": (Tensor.untyped_storage, Tensor.storage, Tensor.is_shared),
    }.items()
    for function in functions
}


def python_randomness_error() -> UncapturedRandomnessError:
    return UncapturedRandomnessError(
        "the step draws from Python's or NumPy's random generator, and every call would repeat "
        "that one draw. Use torch.rand and torch.where, or draw outside and pass the result in.",
        user_source(),
    )


def _refuse_draw(*_: Any, **__: Any) -> None:
    raise python_randomness_error()


class Calls:
    def __init__(self, models: BuiltinModels, patches: Mapping[int, Callable[..., Any]]) -> None:
        """`patches` has what capture calls in place of a function, by that function's id."""
        self._models, self._patches = models, patches
        self._state, self._containers = models.state, models.containers
        self._attributes, self._exposed = models.attributes, models.call_exposed
        self._attributes.call = self.call
        self.settings = torch_settings.TorchSettings(self._state)
        self._decided: dict[int, tuple[Any, Any]] = {}
        self._queries: dict[Any, Any] = {}
        self.warnings: list[tuple[Any, ...]] = []
        """The arguments of `warn_explicit`, for each warning that every call is to give."""
        self._filters = warnings.filters

    def replacement(self, callee: Any) -> Any:
        """What to call instead: a function, EXPOSE, or None if the call needs nothing."""
        if (decided := self._decided.get(id(callee))) is not None:
            return decided[1]
        cls = type(callee)
        if cls is types.MethodType:
            inner = self.replacement(callee.__func__)
            return inner if inner in (None, EXPOSE) else types.MethodType(inner, callee.__self__)
        is_bound = cls in (types.BuiltinMethodType, types.MethodWrapperType)
        if is_bound and callee.__self__ is not None and (function := natives.unbound(callee)):
            return functools.partial(self.call, function, callee.__self__)
        found = self._decide(callee, cls)
        self._decided[id(callee)] = callee, found
        return found

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Makes a call for the step, as if one of its instructions did."""
        replacement = self.replacement(function)
        if replacement is EXPOSE:
            return self._exposed(function, *args, **kwargs)
        return invoke(replacement or function, *args, **kwargs)

    def before_entering(self, manager: Any, method: Any) -> None:
        """A `with` statement calls `__enter__` by itself, so that cannot be replaced."""
        if self._state.is_for_graph or (outer := self._state.known.get(id(manager))) is None:
            return
        if is_a(manager, _LOCKS):
            has_effect = self._state.reader_is_user
        elif is_a(method, types.FunctionType):
            has_effect = self.replacement(method) not in (None, EXPOSE)
        else:
            has_effect = not natives.is_inert(type(manager))
        if has_effect:
            self._effect(f"enters {outer.label}", method)

    def _decide(self, callee: Any, cls: type) -> Any:
        key, bind = id(callee), functools.partial
        if key in natives.BLIND:
            return None
        if (model := self._models.table.get(key)) is not None:
            return bind(model, self._patches.get(key, callee))
        if key in _ASKING_OF_MEMORY:
            return bind(self._ask_of_memory, callee)
        if key in _QUERIES or cls is _CACHE:
            return bind(self._query, callee)
        if key in _IMPORTS:
            return bind(self._for_real, callee)
        if callee is warnings.warn:
            return self._warn
        if cls is types.FunctionType:
            return self._patches.get(key) or self._for_function(callee)
        if issubclass(cls, type):
            return self._for_class(callee)
        if cls is functools.partial:
            return bind(self._call_partial, callee)
        if hasattr(cls, "captured_function"):
            return self._for_compiled(callee)
        if cls in _LOOKUPS:
            return bind(look_up, *callee.__reduce__())
        if is_a(self._attributes.on_class(cls, "__call__"), types.FunctionType):
            self._attributes.outer_of(callee)
            inner = self.replacement(cls.__call__)
            return inner if inner in (None, EXPOSE) else types.MethodType(inner, callee)
        if is_a(found := self._attributes.on_class(cls, "__call__"), _GIVING_A_FUNCTION):
            self._attributes.outer_of(callee)
            return lambda *args, **kwargs: self.call(
                invoke(found.__get__, callee, cls), *args, **kwargs
            )
        if issubclass(cls, scripted.CALLABLES):
            effect = bind(self._effect, "calls scripted code that prints", callee)
            return effect if scripted.prints(callee) else EXPOSE
        if issubclass(cls, weakref.ref):
            return bind(self._models.referent, callee)
        return self._for_native(callee) if callable(callee) else None

    def _for_function(self, function: types.FunctionType) -> Any:
        module = str(function.__globals__.get("__name__"))
        package = module.partition(".")[0]
        if module.startswith("torch.distributed.fsdp."):
            return self._refuse_sharded_module
        if id(function) in _LOGGING:
            return functools.partial(self._effect, "logs a message", function)
        if package in natives.WAITING_MODULES and function.__name__ not in natives.NOT_WAITING:
            return functools.partial(self._between_threads, function)
        if (original := behind_dynamo(function)) is not None:
            self._state.root(original, getattr(original, "__name__", type(original).__name__))
            return functools.partial(self.call, original)
        is_skipped = kind_of(function.__code__, function.__globals__) is Kind.SKIPPED
        return EXPOSE if is_skipped else None

    def _ask_of_memory(self, function: Any, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A later call's tensor may lie otherwise, and a stand-in has not its storage."""
        state, memory, what = self._state, current_memory(), _ASKING_OF_MEMORY[id(function)]
        is_asked = is_a(tensor, StandIn) and not state.reader_is_framework
        if is_asked and memory.place(tensor).cell.external is not None:
            if what == "offset":
                memory.note_absolute_view(tensor)
            elif what == "strides":
                memory.externals.strides_matter = True
            elif not state.is_for_graph:
                state.refuse("the step asks for an input's storage. Ask that outside the step.")
        return self._exposed(function, tensor, *args, **kwargs)

    def _refuse_sharded_module(self, *_: Any, **__: Any) -> None:
        self._state.refuse(
            "fully_shard gathers and frees each layer's parameters in Python. The layers are "
            "compiled one by one, so nothing needs to change."
        )

    def _for_compiled(self, compiled: Any) -> Any:
        """A compiled function or module becomes part of the enclosing graph."""
        with Unobserved():
            original = compiled.captured_function()
        self._state.root(original, type(original).__name__)
        return functools.partial(self.call, original)

    def _for_class(self, cls: type) -> Any:
        on_class = self._attributes.on_class
        self._state.find(cls)
        if issubclass(cls, type):
            return functools.partial(self._models.make_class, cls)
        if is_a(on_class(type(cls), "__call__"), types.FunctionType):
            return None
        new, init = on_class(cls, "__new__"), on_class(cls, "__init__")
        new_is_native = type(new) is types.BuiltinFunctionType and new is not object.__new__
        init_is_native = type(init) is types.WrapperDescriptorType and init is not object.__init__
        if is_a(init, types.FunctionType) and self._for_function(init) not in (None, EXPOSE):
            return functools.partial(self._between_threads, cls)
        if is_a(init, types.FunctionType) and issubclass(cls, (*COLLECTIONS, BaseException)):
            return self._patches.get(id(cls))
        if is_a(init, types.FunctionType) and (patch := self._patches.get(id(init))):
            return functools.partial(_construct, cls, patch)
        return self._for_native(cls) if new_is_native or init_is_native else None

    def _for_native(self, function: Any) -> Any:
        key, bind = id(function), functools.partial
        is_class = is_a(function, type)
        module, name = natives.owner_of_native(
            natives.native_base(function) if is_class else function
        )
        owner = getattr(function, "__objclass__", None) if not is_class else None
        target = self._patches.get(key, function)
        if key in torch_settings.accessors():
            return bind(self._setting, function, target)
        if key in natives.OPERATORS:
            return bind(self._operator, natives.OPERATORS[key], function)
        is_unpatched = target is function and natives.is_from_pybind(function)
        if is_unpatched and natives.reaches_other_ranks(module, name):
            return bind(self._of_distributed, name, function)
        if "hook" in name and module.startswith("torch"):
            return bind(self._with_hooks, function)
        if owner is not None and owner is not Tensor.__base__:
            return bind(self._method, function, target, owner, name)
        if module.startswith("numpy.random") and not is_class:
            if "." in function.__qualname__:
                return bind(self._method, function, target, np.random.Generator, name)
            return _refuse_draw if target is function else target
        if not natives.is_pure(module, name):
            what = name if name in vars(builtins) else f"{module.lstrip('_')}.{name}"
            what = function.__name__ if is_class and module == "pybind11_builtins" else what
            return bind(self._effect, f"calls {what}", function)
        if natives.is_from_pybind(function) and not natives.ONLY_TELLING.fullmatch(name):
            return bind(self._bound_by_pybind, function, target)
        if key in natives.CALLING or key in natives.SHALLOW:
            return bind(self._over_items, function, target)
        if is_class and issubclass(function, dict):
            return bind(self._new_dict, function)
        if module.startswith("numpy") and not is_a(function, np.ufunc):
            return bind(self._numpy, target)
        if name in _SEE_ATTRIBUTES:
            return bind(self._seeing_attributes, function)
        return EXPOSE if target is function else bind(self._exposed, target)

    def _method(
        self, function: Any, target: Any, owner: type, name: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls a method that is written in C."""
        if not args:
            return function(**kwargs)
        receiver, models = args[0], self._models
        if (model := models.methods.get(name)) is not None:
            return model(function, *args)
        if (outer := self._containers.find(receiver)) is not None and owner is not object:
            if kwargs and name == "update":
                args, kwargs = (receiver, self._new_dict(dict, *args[1:], **kwargs)), {}
            if owner is types.MappingProxyType:
                function = getattr(type(outer.value), name)
            if name == "__len__":
                return int(self._containers.length(outer))
            kwargs = {key: self._callback(x) for key, x in kwargs.items()}
            return invoke(
                function, *self._containers.before_method(outer, name, args[1:]), **kwargs
            )
        if (outer := self._state.known.get(id(receiver))) is not None:
            if owner is contextvars.ContextVar and name in ("get", "set", "reset"):
                return getattr(models, f"context_{name}")(outer, *args[1:])
            if is_a(receiver, RANDOM_GENERATORS) and name not in ("getstate", "get_state"):
                raise python_randomness_error()
            is_harmless = is_a(receiver, np.ndarray) or natives.is_inert(type(receiver))
            is_harmless |= is_a(receiver, _LOCKS) and not self._state.reader_is_user
            if not (is_harmless or owner is object):
                return self._effect(f"calls {outer.label}.{name}", function, *args, **kwargs)
        elif is_a(receiver, random.Random) and name == "seed" and args[1:] in ((), (None,)):
            raise python_randomness_error()
        if not (natives.is_pure(owner.__module__, name) or is_a(receiver, _LOCKS)) and (
            not natives.is_pure(owner.__module__, owner.__name__)
            or not natives.is_pure("math", name)
        ):
            return self._effect(f"calls {owner.__name__}.{name}", function, *args, **kwargs)
        if name in _SEE_ATTRIBUTES:
            return self._seeing_attributes(function, *args, **kwargs)
        if is_a(receiver, COLLECTIONS) and name not in natives.COMPARING_METHODS:
            if name not in natives.STORING_METHODS:
                args = tuple(self._containers.expose(x, deep=False) for x in args)
            return invoke(function, *args, **kwargs)
        if name == "sort":
            kwargs = {key: self._callback(x) for key, x in kwargs.items()}
        return self._exposed(target, *args, **kwargs)

    def _bound_by_pybind(self, function: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A method of one of torch's C++ objects may change it, as those of DDP's reducer do."""
        outer, name = self._state.known.get(id(args[0])) if args else None, function.__name__
        method = outer and getattr(getattr(type(outer.value), name, None), "__func__", None)
        is_unknown = target is function and method is function
        if outer is not None and is_unknown and not is_a(args[0], scripted.HOLDERS):
            return self._effect(f"calls {outer.label}.{name}", function, *args, **kwargs)
        return self._exposed(target, *args, **kwargs)

    def _of_distributed(self, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        what = f"torch.distributed's {name}"
        if args and hasattr(type(args[0]), name):
            outer = self._state.known.get(id(args[0]))
            what = f"{outer.label if outer else type(args[0]).__name__}.{name}"
        return self._effect(f"calls {what}", function, *args, **kwargs)

    def _operator(self, name: str, function: Any, receiver: Any, *args: Any) -> Any:
        outer = self._containers.find(receiver)
        method = self._attributes.on_class(type(receiver), name)
        if outer is None or method is MISSING:
            return self._exposed(function, receiver, *args)
        return self.call(method, receiver, *args)

    def _over_items(self, function: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_calling = id(function) in natives.CALLING and (function is not iter or len(args) == 2)
        deep = id(function) not in natives.SHALLOW

        def given(value: Any) -> Any:
            is_callback = is_calling and callable(value) and not hasattr(type(value), "__iter__")
            is_callback &= not is_a(value, type) or type(value) is type
            return self._callback(value) if is_callback else self._containers.expose(value, deep)

        return invoke(target, *map(given, args), **{key: given(x) for key, x in kwargs.items()})

    def _callback(self, function: Any) -> Any:
        """For a function that C code calls, where no instruction would show the call."""
        if not callable(function):
            return function
        return lambda *args: self._containers.expose(self.call(function, *args), deep=False)

    def as_hook(self, hook: Any) -> Any:
        """PyTorch calls a hook from C++, so one that is not Python's has to come through here."""
        if not callable(hook) or is_a(hook, type) or self.replacement(hook) is None:
            return hook
        return lambda *args: hook(*args) if active.recorder is None else self.call(hook, *args)

    def _with_hooks(self, function: Any, /, *args: Any) -> Any:
        first = 1 if hasattr(function, "__objclass__") else 0
        return function(*args[:first], *map(self.as_hook, args[first:]))

    def _new_dict(self, cls: type, /, *args: Any, **kwargs: Any) -> Any:
        given = [self._containers.expose(x, deep=not is_a(x, dict)) for x in args]
        if given and callable(given[0]) and not is_a(given[0], type | types.FunctionType):
            given[0] = self._callback(given[0])
        return invoke(cls, *given, **kwargs)

    def _numpy(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """NumPy would keep a symbolic number as an object."""
        if any(type(x) is str and x in ("now", "today") for x in args):
            return self._effect("asks NumPy for the time", function, *args, **kwargs)
        exposed = tuple(map(self._containers.expose, args))
        if any(True for _ in captured_within(exposed, ())):
            exposed = map_leaves(exposed, plain)
        return self._exposed(function, *exposed, **kwargs)

    def _seeing_attributes(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        may_name_one = function is not str.format or "." in args[0]
        for value in (*args, *kwargs.values()) if may_name_one and function is not format else ():
            self._containers.expose_attributes(value)
        return self._exposed(function, *args, **kwargs)

    def _setting(self, function: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.settings.before_call(function)
        return target(*plain(args), **kwargs)

    def _call_partial(self, partial: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = self._state.as_seen(partial.args)
        keywords = self._containers.expose(partial.keywords, deep=False)
        return self.call(partial.func, *given, *args, **{**keywords, **kwargs})

    def _effect(self, what: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A graph has it once, at capture. A function's Python has to run in each call."""
        if not self._state.is_for_graph:
            self._state.refuse(
                f"the step {what}, which has an effect or a result that a graph cannot repeat. "
                "To compile the step whole, move that out of it."
            )
        expose = self._containers.expose
        args, kwargs = tuple(map(expose, args)), {key: expose(x) for key, x in kwargs.items()}
        with Unobserved():
            return function(*args, **kwargs)

    def _between_threads(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function.__module__ == "queue" and self._state.is_for_graph:
            self._models.require_nothing_captured(args, "a queue")
        what = f"calls {function.__module__}.{function.__qualname__}"
        return self._effect(what, function, *args, **kwargs)

    def _for_real(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs code whose effects happen only the first time, in eager too."""
        with Unobserved(), suspended():
            return function(*args, **kwargs)

    def _query(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that remembers its answers. A guard asks it again before each call."""
        args, kwargs = plain(args), {name: plain(x) for name, x in kwargs.items()}
        objects = [x for x in (*args, *kwargs.values()) if not is_plain(x)]
        records = [*map(self._state.find, objects)]
        if None in records:  # The step's own objects are new in each call, and never remembered.
            return self._call_unremembered(function, *args, **kwargs)
        ask = function
        if type(function) is _CACHE and self._could_miss_differently(function):
            ask = functools.partial(caches.remembered, function)
        self._for_real(ask, *args, **kwargs)
        for record in filter(None, records):
            record.is_pinned = True
        parts = (id(x) if not is_plain(x) else (type(x), x) for x in (*args, *kwargs.values()))
        field = self._queries.setdefault(
            (id(function), *kwargs, *parts),
            fields.computed("{}(...)", lambda _: ask(*args, **kwargs)),
        )
        outer = self._state.root(function, getattr(function, "__qualname__", "a cache"))
        if (answer := self._for_real(self._state.read, outer, field)) is MISSING:
            self._state.refuse(
                f"the step has {outer.label} add to its cache, which cannot be done ahead of the "
                "step. To compile the step whole, call that function before it."
            )
        return answer

    def _could_miss_differently(self, cached: Any) -> bool:
        """Whether a miss would evict an answer, or overlook what the step has written so far."""
        state, code = self._state, caches.code_behind(cached)
        if state.is_for_graph or code is None or owner_of(code.co_filename) is not Owner.USER:
            return False
        usage = cached.cache_info()
        return (
            usage.currsize == usage.maxsize
            or any(outer.written_by_user or key is MISSING for outer, key in state.written)
            or any(external.changed for external in current_memory().externals.all)
        )

    def _call_unremembered(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is not _CACHE:
            return self._for_real(function, *args, **kwargs)
        self._state.root(function.__wrapped__, function.__wrapped__.__name__)
        return self.call(function.__wrapped__, *args, **kwargs)

    def _warn(
        self, message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
    ) -> None:
        frame = sys._getframe(1)
        is_torchs = str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"
        if is_torchs or self._state.is_for_graph or warnings.filters is not self._filters:
            self._for_real(warnings.warn, message, category, stacklevel + 2, *args, **kwargs)
            return
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        names = frame.f_globals
        self.warnings.append(
            (
                message,
                type(message) if is_a(message, Warning) else category or UserWarning,
                frame.f_code.co_filename,
                frame.f_lineno,
                names.get("__name__"),
                names.setdefault("__warningregistry__", {}),
            )
        )


def _construct(cls: Any, init: Callable[..., None], /, *args: Any, **kwargs: Any) -> Any:
    made = cls.__new__(cls)
    init(made, *args, **kwargs)
    return made


@followed
def look_up(kind: Any, keys: tuple[Any, ...], target: Any) -> Any:
    """What `attrgetter`, `itemgetter` and `methodcaller` do, in instructions that can be seen."""
    if kind is operator.itemgetter:
        found = [target[key] for key in keys]
    elif kind is operator.attrgetter:
        found = [functools.reduce(builtins.getattr, key.split("."), target) for key in keys]
    elif kind is operator.methodcaller:
        return getattr(target, keys[0])(*keys[1:])
    else:  # A methodcaller with keywords.
        return getattr(target, kind.args[0])(*keys, **kind.keywords)
    return found[0] if len(found) == 1 else tuple(found)
