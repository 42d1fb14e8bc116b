"""PyTorch's global settings that live in C++, such as the number of threads."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from .. import internals
from ..binding import fields
from .state import OuterState

_ACCESSOR = re.compile(r"_?(get|set|is)_(\w+?)(_enabled)?")
_MODES = re.compile("grad|default_dtype|autocast|multithreading|view_replay")
"""These have a guard of their own, or are switched by autograd's engine itself."""


@functools.cache
def accessors() -> dict[int, tuple[str, Callable[[], Any], Callable[[Any], None]]]:
    """A setting is whatever has a getter and a setter. By the id of either: its name, and both."""
    getters: dict[str, Any] = {}
    setters: dict[str, Any] = {}
    for name, function in internals.native_functions().items():
        if match := _ACCESSOR.fullmatch(name):
            (setters if match[1] == "set" else getters)[match[2]] = function
    found = {}
    for name in getters.keys() & setters.keys():
        if not _MODES.search(name):
            found[id(getters[name])] = found[id(setters[name])] = name, getters[name], setters[name]
    return found


class TorchSettings:
    """A setting that the step looks at is guarded. One that it changes must be changed back."""

    def __init__(self, state: OuterState) -> None:
        self._state = state
        self._before: dict[str, tuple[Any, Callable[[], Any], Callable[[Any], None]]] = {}

    def before_call(self, accessor: Any) -> None:
        name, get, set = accessors()[id(accessor)]
        if name not in self._before:
            try:
                self._before[name] = get(), get, set
            except (TypeError, RuntimeError):  # It takes arguments, or this build lacks it.
                return
            value = fields.computed("{}", lambda get: get())
            self._state.read_shallow(self._state.root(get, f"torch's {name}"), value)

    def restore(self) -> str | None:
        """Undoes the step's changes, and names one of them."""
        changed = None
        for name, (old, get, set) in self._before.items():
            if get() != old:
                set(old)
                changed = name
        return changed
