"""A compiled `nn.Module`: the original in all but how it is called."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

from torch import nn

from .compiled import CompiledFunction
from .settings import Settings


class CompiledModule:
    """Mixed into a subclass of the module's own class, whose one instance shares its `__dict__`.

    So parameters, hooks, the training flag and state_dict keys are the original's, with no copying.
    """

    _wholestep_call: ClassVar[CompiledFunction]
    _wholestep_settings: ClassVar[tuple[nn.Module, Settings]]

    def captured_function(self) -> nn.Module:
        return self._wholestep_settings[0]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compiled_module, self._wholestep_settings


def compiled_module(module: nn.Module, settings: Settings) -> nn.Module:
    if isinstance(module, CompiledModule):
        module = module.captured_function()
    call, forward = (CompiledFunction(x, settings) for x in (module, module.forward))
    original = type(module)
    members = {
        "__module__": original.__module__,
        "__call__": staticmethod(call),
        "forward": functools.wraps(original.forward)(lambda _, *a, **k: forward(*a, **k)),
        "_wholestep_call": staticmethod(call),
        "_wholestep_settings": (module, settings),
    }
    compiled: nn.Module = object.__new__(
        type(original.__name__, (CompiledModule, original), members)
    )
    object.__setattr__(compiled, "__dict__", vars(module))
    return compiled
