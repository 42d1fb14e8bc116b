"""What an object can be asked besides its items. A guard and an effect both name one of these."""

from __future__ import annotations

import functools
import gc
import types
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from ...ir.program.guards import PLAIN_TYPES, length_of
from ...ir.program.origins import MISSING, Field, builtin_base

PLAIN_TYPES.update((torch.Size, torch.device, torch.dtype, torch.layout, torch.memory_format))
PLAIN_TYPES.update(np.dtype(code).type for code in "?" + np.typecodes["AllInteger"] + "efdFD")


def _setter(assign: Callable[..., None], delete: Callable[..., None], *name: str) -> Any:
    return lambda owner, x: delete(owner, *name) if x is MISSING else assign(owner, *name, x)


def behind_proxy(proxy: Any) -> Any:
    """The dict of which this is a read-only view."""
    return gc.get_referents(proxy)[0]


def behind_weak_proxy(proxy: Any) -> Any:
    return proxy.__getattribute__.__self__


@functools.cache
def attribute(name: str, is_constant: bool = False) -> Field:
    """An attribute that C code keeps, such as a function's `__defaults__`."""
    return Field(name, attrgetter(name), _setter(setattr, delattr, name), is_constant)


@functools.lru_cache(maxsize=1024)
def member(descriptor: Any) -> Field:
    """One of an object's `__slots__`, past any `__getattribute__` or `__setattr__`."""
    write = _setter(descriptor.__set__, descriptor.__delete__)
    return Field(descriptor.__name__, descriptor.__get__, write)


def class_attribute(name: str) -> Field:
    write = _setter(type.__setattr__, type.__delattr__, name)
    return Field(name, lambda cls: vars(cls)[name], write)


def computed(form: str, get: Callable[[Any], Any]) -> Field:
    return Field(form, get, is_computed=True, form=form)


def _contents(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype.str, array.tobytes()


SUBCLASSES = computed("the subclasses of {}", lambda cls: tuple(map(id, type.__subclasses__(cls))))
CLASS = Field("class", type, form="the class of {}")
NAMESPACE = Field("__dict__", vars, form="{}")
HIDDEN_NAMESPACE = Field("__dict__", lambda x: object.__getattribute__(x, "__dict__"), form="{}")
"""For an object whose class defines `__getattribute__`."""
MODULE_NAMESPACE = Field(
    "__dict__", vars(types.ModuleType)["__dict__"].__get__, None, True, form="{}"
)
CLASS_NAMESPACE = Field("__dict__", lambda x: behind_proxy(vars(x)), is_constant=True, form="{}")
CELL = Field("cell", attrgetter("cell_contents"), attribute("cell_contents").set, form="{}")
CONTEXT_VALUE = Field(
    "value", lambda x: x.get(MISSING), lambda x, value: x.set(value), form="{}.get()"
)
ITSELF = Field("itself", lambda x: x, form="{}")
REFERENT = Field("referent", lambda reference: reference(), form="{}()")
AS_TENSOR = Field("tensor", torch.from_numpy, is_constant=True, form="{}")
LENGTH = computed("len({})", length_of)
"""A length on which the form of the graph depends."""
COUNT = computed("len({})", length_of)
"""A length that the step has asked for, which may become an input like any number."""
IS_FILLED = computed("whether {} has entries", lambda x: length_of(x) > 0)
KEYS = computed("the order of the keys of {}", lambda x: tuple(builtin_base(x).__iter__(x)))
ARRAY_CONTENTS = computed("the contents of {}", _contents)
METADATA = computed("the metadata of {}", attrgetter("shape", "dtype", "device", "requires_grad"))
