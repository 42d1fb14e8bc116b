"""What is known of the functions that are written in C, whose insides no tracer sees.

A function that is not known to be pure is taken to have an effect.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
import re
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...ir.program.origins import is_a
from .internals import (
    DISTRIBUTED_CONSTANTS,
    DISTRIBUTED_MODULE,
    PURE_C_FUNCTIONS,
    PURE_C_MODULES,
    TORCH_FILE_FUNCTIONS,
)


class _EveryKey:
    def __contains__(self, key: object) -> bool:
        return True


EVERY_KEY = _EveryKey()

KEYED_METHODS = {
    *("__getitem__", "__setitem__", "__delitem__", "__contains__", "get", "pop", "setdefault")
}
STORING_METHODS = {"append", "appendleft", "insert", "__setitem__", "setdefault", "get", "pop"}
"""They only keep or return the objects that they are given, and do not look into them."""
COMPARING_METHODS = {
    *("__contains__", "__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__repr__"),
    *("count", "index", "remove", "sort"),
}
"""They look into the items of their container."""

BLIND = {
    *map(id, (callable, issubclass, super, slice, object, property, staticmethod, classmethod)),
    *map(id, (functools.partial, types.MethodType, types.SimpleNamespace, object.__new__)),
    *map(id, (types.MappingProxyType, object.__init__, vars(types.FunctionType)["__get__"])),
    *map(id, (locals, globals, eval, exec, sys._getframe)),
}
"""By id, functions that read nothing of their arguments that can change."""
SHALLOW = {
    *map(id, (list, tuple, iter, next, enumerate, zip, reversed, set, frozenset, any, all, map)),
    *map(id, (filter, collections.deque, itertools.chain, itertools.islice, itertools.zip_longest)),
}
"""They take the items of a container, and do not look into those."""
CALLING = {
    *map(id, (map, filter, sorted, max, min, iter, functools.reduce, list.sort, itertools.starmap)),
    *map(id, (itertools.accumulate, itertools.groupby, itertools.takewhile, itertools.dropwhile)),
    id(itertools.filterfalse),
}
"""They call a function that they are given."""

_PURE_MODULES = {
    *("builtins", "binascii", "cmath", "collections", "decimal", "functools", "itertools", "math"),
    *("operator", "re", "types", "typing", "unicodedata", "weakref", "numpy", "ml_dtypes", "torch"),
    *PURE_C_MODULES,
}
_IMPURE_NAMES = {
    *("print", "input", "open", "breakpoint", "tofile", "fromfile", "dump", "initial_seed"),
    *("PyTorchFileWriter", "PyTorchFileReader", *TORCH_FILE_FUNCTIONS),
}
WAITING_MODULES = {"threading", "queue", "concurrent", "multiprocessing", "asyncio", "subprocess"}
"""Their objects are shared with other threads, so a write to one is an effect at once."""
NOT_WAITING = {"is_set", "current_thread", "main_thread", "current_process"}
ONLY_TELLING = re.compile(r"_?(get|is|has|num)_\w+|rank|size|name|contains|getattr|items|keys")
"""The names of the methods of torch's C++ objects that leave them as they were."""
_INERT = (
    *(type, tuple, frozenset, str, bytes, int, float, slice, BaseException, re.Pattern, property),
    *(np.dtype, np.generic, np.ufunc, weakref.ref, functools.partial, staticmethod, classmethod),
    *(types.FunctionType, types.MethodType, types.CodeType, types.ModuleType, types.GenericAlias),
    *(types.SimpleNamespace, types.MappingProxyType, types.UnionType, types.BuiltinFunctionType),
    *(types.WrapperDescriptorType, types.MethodDescriptorType, types.GetSetDescriptorType),
)


def owner_of_native(function: Any) -> tuple[str, str]:
    """The module and the name of a function, a method or a class."""
    cls = getattr(function, "__objclass__", None)
    if cls is None and is_a(getattr(function, "__self__", None), type):
        cls = next(x for x in function.__self__.__mro__ if function.__name__ in vars(x))
    if is_a(function, np.ufunc) or not hasattr(function, "__name__"):
        cls = type(function)
    module = getattr(cls or function, "__module__", None) or type(function).__module__
    return str(module), getattr(function, "__name__", type(function).__name__)


def is_pure(module: str, name: str) -> bool:
    if name in _IMPURE_NAMES:
        return False
    return module.partition(".")[0] in _PURE_MODULES or name in PURE_C_FUNCTIONS.get(module, ())


def reaches_other_ranks(module: str, name: str) -> bool:
    """Its object may come from other C++, as a group's back end does, and so be unknown."""
    return module.startswith(DISTRIBUTED_MODULE) and name not in DISTRIBUTED_CONSTANTS


def is_from_pybind(function: Any) -> bool:
    """Such a method looks like a plain function, which is bound to a record of pybind11's."""
    record = type(getattr(function, "__self__", None))
    return record.__module__ == "pybind11_builtins" or record.__name__ == "PyCapsule"


def native_base(cls: type) -> type:
    """The class, written in C, that makes its instances."""
    return next(x for x in cls.__mro__ if _is_native(x))


def _is_native(cls: type) -> bool:
    creator = vars(cls).get("__new__")
    is_heap_type = cls.__flags__ & 1 << 9
    is_bound = type(cls).__module__ == "pybind11_builtins" and "__init__" in vars(cls)
    is_bound = is_bound and not is_a(vars(cls)["__init__"], types.FunctionType)
    return (
        not is_heap_type or bool(cls.__flags__ & 1 << 8) or type(creator) is type(len) or is_bound
    )


def has_hidden_state(cls: type) -> bool:
    """Whether its instances hold more than their attributes, where only C code can reach it."""
    return native_base(cls) is not object


def is_inert(cls: type) -> bool:
    """Whether no method that it has in C changes it, or reads anything that changes unseen."""
    base = native_base(cls)
    return base is object or issubclass(base, _INERT) or base.__module__.startswith("torch")


def is_stream(cls: type) -> bool:
    """Whether C code takes from it what no guard can check: an iterator, a file or a buffer."""
    base = native_base(cls)
    return not is_inert(cls) and any(hasattr(base, x) for x in ("__iter__", "__getitem__"))


def slots_of(cls: type) -> Iterator[Any]:
    tables = (vars(x) for x in cls.__mro__ if "__slots__" in vars(x))
    return (x for table in tables for x in table.values() if type(x) is types.MemberDescriptorType)


def unbound(method: Any) -> Any | None:
    """For a method in C that is bound to an instance, the function that takes the instance."""
    owner = method.__self__
    if is_a(method, types.MethodWrapperType):
        return vars(method.__objclass__)[method.__name__]
    for cls in type(owner).__mro__:
        found = vars(cls).get(method.__name__)
        if type(found) is types.MethodDescriptorType and found.__get__(owner) == method:
            return found
    return None


OPERATORS = {
    id(getattr(operator, name)): method
    for name, method in {
        "getitem": "__getitem__",
        "setitem": "__setitem__",
        "delitem": "__delitem__",
        "contains": "__contains__",
        "iadd": "__iadd__",
        "iconcat": "__iadd__",
        "ior": "__ior__",
    }.items()
}
"""By id, the functions that stand for a method of their first argument."""
