"""Hands the calls of modules and optimizers to whichever call in pieces this thread is in.

Both hooks are put in place once, before the first capture, and pass everything through on other
threads and at other times. Guards watch torch's classes, so those must not change with each call.
The hook on optimizers also reports each step's writes, for frozen weights.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ..capture.context import active
from ..capture.tracing.code_kinds import relay
from ..ir.program import writes
from . import internals

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Router(Protocol):
    def forward(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """Has the effect of `forward(*args, **kwargs)`."""

    def step(self, step: Function, args: Args, kwargs: Kwargs) -> Any:
        """Has the effect of `step(*args, **kwargs)`, whose first argument is the optimizer."""


class _Thread(threading.local):
    router: Router | None = None


thread = _Thread()


def eagerly(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Calls it with none of its modules compiled."""
    router, thread.router = thread.router, None
    try:
        return function(*args, **kwargs)
    finally:
        thread.router = router


class _CallSlot:
    """Stands where `nn.Module` has None, until `module.compile()` gives a module its own."""

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Function | None:
        if thread.router is None or module is None or active.recorder is not None:
            return None
        return functools.partial(_call_module, thread.router, module)


def _call_module(router: Router, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if type(forward := module.forward) is RoutedForward:
        return internals.call_with_hooks(module, args, kwargs)
    if internals.only_calls_forward(module):
        return router.forward(module, forward, args, kwargs)
    routed = RoutedForward(module)
    try:
        routed.insert()
        return internals.call_with_hooks(module, args, kwargs)
    finally:
        routed.remove()


class RoutedForward:
    """Takes the place of one module's `forward` for a while, so that its hooks can run around it.

    It also catches `module.forward(x)`, which passes no hook of torch's.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._was_own = False
        self.__wrapped__: Function = module.forward

    def insert(self) -> None:
        attributes = vars(self.module)
        if type(forward := self.module.forward) is not RoutedForward:
            self.__wrapped__, self._was_own = forward, "forward" in attributes
            attributes["forward"] = self

    def remove(self) -> bool:
        """Whether it was in place."""
        attributes = vars(self.module)
        if attributes.get("forward") is not self:
            return False
        if self._was_own:
            attributes["forward"] = self.__wrapped__
        else:
            attributes.pop("forward", None)
        return True

    @relay
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        router, forward = thread.router, self.__wrapped__
        if router is None or active.recorder is not None:
            return forward(*args, **kwargs)
        was_in_place = self.remove()  # A capture has to see the module as the user made it.
        try:
            return router.forward(self.module, forward, args, kwargs)
        finally:
            if was_in_place:
                self.insert()

    def __getattr__(self, name: str) -> Any:
        if name in ("__wrapped__", "__deepcopy__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> Any:
        """A copy of the module gets its own plain `forward`."""
        return operator.getitem, ([self.__wrapped__], 0)


def _note_writes(optimizer: Optimizer) -> None:
    """A fused optimizer moves no version counter, and nor does one that writes through `.data`."""
    for group in getattr(optimizer, "param_groups", ()):
        for x in group["params"]:
            if x.requires_grad and not is_lazy(x) and internals.has_storage(x):
                writes.note_write(x.untyped_storage())


def _route_steps(hooked_step: Function) -> Function:
    """Goes inside torch's wrapper, since a scheduler keeps that one and calls it directly."""
    if (cell := internals.step_cell(hooked_step)) is None:
        return hooked_step
    step = cell.cell_contents

    @functools.wraps(step)
    @relay
    def routed_step(*args: Any, **kwargs: Any) -> Any:
        if active.recorder is not None:
            return step(*args, **kwargs)
        try:
            if thread.router is None:
                return step(*args, **kwargs)
            return thread.router.step(step, args, kwargs)
        finally:
            if not torch.compiler.is_compiling() and writes.counts:
                _note_writes(args[0])

    cell.cell_contents = routed_step
    return hooked_step


@functools.cache
def install() -> None:
    setattr(nn.Module, internals.CALL_SLOT, _CallSlot())
    internals.hide_from_dynamo(_CallSlot.__get__)
    # torch wraps a class's `step` when the first optimizer of that class is made.
    hook = Optimizer.profile_hook_step
    Optimizer.profile_hook_step = staticmethod(lambda step: _route_steps(hook(step)))  # type: ignore[method-assign, assignment]
    classes = [Optimizer]
    for cls in classes:
        classes += [x for x in cls.__subclasses__() if x not in classes]
    for step in {vars(cls).get("step") for cls in classes}:
        if step is not None:
            _route_steps(step)
