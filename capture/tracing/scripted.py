"""TorchScript's modules, which keep their attributes in C++, where no instruction shows a read."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ir.program.guards import is_plain, is_same
from ...ir.program.origins import Field
from ..binding import fields
from . import internals

CALLABLES = (torch.ScriptMethod, torch.jit.ScriptFunction)
HOLDERS = (torch.ScriptMethod, torch.ScriptModule)
"""The objects through which Python reaches such a module."""


def prints(function: Any) -> bool:
    return bool(function.inlined_graph.findAllNodes("prim::Print"))


class ScriptedModules:
    """All attributes of such a module are guarded as one. The step must leave them as they were."""

    def __init__(self) -> None:
        self._before: list[tuple[Any, str, Any, Any]] = []

    def field_for(self, holder: Any) -> Field:
        module = holder.owner if isinstance(holder, torch.ScriptMethod) else holder
        places = internals.scripted_attributes(module)
        for owner, name in places:
            value = _copied(owner.getattr(name))
            self._before.append((owner, name, value, _comparable(value)))
        readers: list[Callable[[], Any]] = [functools.partial(x.getattr, y) for x, y in places]
        return fields.computed(
            "the attributes of {}", lambda _: tuple(_comparable(read()) for read in readers)
        )

    def restore(self) -> str | None:
        """Undoes the step's changes, and names one of them."""
        changed = None
        for owner, name, value, comparable in reversed(self._before):
            if not is_same(_comparable(owner.getattr(name)), comparable):
                owner.setattr(name, value)
                changed = name
        return changed


def _copied(value: Any) -> Any:
    if isinstance(value, list | torch.ScriptList):
        return [*map(_copied, value)]
    if isinstance(value, dict | torch.ScriptDict):
        return {key: _copied(item) for key, item in value.items()}
    return value


def _comparable(value: Any) -> Any:
    """A plain value. Each reading gives new Python objects, even for the same things in C++."""
    if is_plain(value):
        return value
    if isinstance(value, Tensor):
        return internals.address_of(value)
    if isinstance(value, dict | torch.ScriptDict):
        return _comparable([*value.items()])
    if isinstance(value, tuple | list | torch.ScriptList):
        return tuple(map(_comparable, value))
    if isinstance(value, torch.ScriptObject):
        return hash(value)
    return _comparable(vars(value)) if hasattr(value, "__dict__") else id(value)
