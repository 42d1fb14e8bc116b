"""Optimizers: their numbers become inputs, and their state is found by name on every call."""

from __future__ import annotations

import builtins
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...ir.errors import PythonWriteError
from .. import numbers
from ..context import suspended
from ..frames import user_source
from ..internals import OPTIMIZER_HOOKS
from ..replay.optimizers import Entry, OptimizerGuard, Seeds, entries, number_type
from ..replay.origins import OptimizerNumber, OptimizerTensor
from .first_step import FirstStep, Snapshot, is_host_readable

if TYPE_CHECKING:
    from ..recorder import Recorder

# These select kernels that compute the same update, but take no symbolic numbers.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


class TrackedOptimizer:
    def __init__(self, optimizer: Optimizer, recorder: Recorder) -> None:
        self.optimizer, self.recorder = optimizer, recorder
        self._stock = type(optimizer).step.__module__.startswith("torch.optim.")
        self.seeds: Seeds = {}
        self.first_flag: numbers.Number | None = None
        self._cleanup = contextlib.ExitStack()
        self._steps: list[FirstStep | None] = []
        self.guard = OptimizerGuard(optimizer, self.seeds)
        self._real = Snapshot(optimizer)
        self.given: dict[Entry, Any] = {}
        """What each entry held when the step first saw it."""
        for entry, value in entries(optimizer):
            self.given[entry] = entry.container()[entry.key] = self._captured(entry, value)
        self._groups = self._group_values()
        self._cleanup.enter_context(optimizer.register_step_pre_hook(self._before_step))
        handle = self._cleanup.enter_context(optimizer.register_step_post_hook(self._after_step))
        # Ours go directly around the step, so that the user's hooks run once.
        vars(optimizer)[OPTIMIZER_HOOKS[1]].move_to_end(handle.id, last=False)
        for cls in type(optimizer).__mro__[:-2]:
            self._cleanup.enter_context(_symbolic_max_and_min(cls.__module__))

    def _captured(self, entry: Entry, value: Any, item: int | None = None) -> Any:
        if entry.section == "group" and entry.key in _KERNEL_CHOICES and self._stock:
            return False
        if type(value) in (tuple, list) and item is None and entry.section == "group":
            return type(value)(self._captured(entry, x, index) for index, x in enumerate(value))
        if (dtype := number_type(entry, value)) is not None:
            return self.recorder.number_input(OptimizerNumber(entry, item, dtype), value).symbolic()
        if isinstance(value, Tensor):
            self.recorder.origins[id(value)] = value, OptimizerTensor(entry, item)
            if is_host_readable(entry, value):
                self.recorder.host_readable.add(id(value))
        return value

    def _group_values(self) -> list[dict[str, Any]]:
        return [dict(group) for group in vars(self.optimizer)["param_groups"]]

    def require_groups_unchanged(self) -> None:
        """Only the optimizer's own step may write to them: other code uses Python state."""
        now = self._group_values()
        changed = len(now) != len(self._groups) or any(
            old.keys() != new.keys() or any(old[key] is not new[key] for key in old)
            for old, new in zip(self._groups, now, strict=True)
        )
        if changed:
            raise PythonWriteError(
                "the captured code changes an optimizer's param_groups, and later calls would "
                "repeat this one change. Set them before or after the compiled step, which reads "
                "them on every call.",
                user_source(),
            )

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self.require_groups_unchanged()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None and self._stock and type(optimizer).__name__ != "LBFGS":
            # A stock step calls it once, first. Doing that here leaves a step that can run twice.
            with torch.enable_grad():
                loss = closure()
            args, kwargs, closure = args[:1], {"closure": lambda: loss}, None
        repeatable = closure is None and not self._steps and self.recorder.journal is None
        self._steps.append(FirstStep.begin(self) if repeatable else None)
        return args, kwargs

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (first := self._steps[-1]) is not None:
            first.finish(args, kwargs)
        self._steps.pop()
        self._groups = self._group_values()

    def restore(self) -> None:
        self._cleanup.close()
        self._real.restore()


class Optimizers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.tracked: dict[int, TrackedOptimizer] = {}

    def track(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self.tracked and not self._recorder.completed:
            with suspended():
                self.tracked[id(optimizer)] = TrackedOptimizer(optimizer, self._recorder)

    def restore(self) -> None:
        for tracked in reversed(self.tracked.values()):
            tracked.restore()


def _extreme(builtin: Callable[..., Any], combine: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        number = next(filter(None, map(numbers.number_of, args)), None)
        operands = [numbers.as_number(x, number) for x in args] if number else [None]
        if kwargs or None in operands:
            return builtin(*args, **kwargs)
        return functools.reduce(combine, operands).symbolic()

    return extreme


_EXTREMES = {
    "max": _extreme(builtins.max, numbers.greater),
    "min": _extreme(builtins.min, numbers.lesser),
}


@contextlib.contextmanager
def _symbolic_max_and_min(module_name: str) -> Iterator[None]:
    """The builtins branch on a comparison. In an optimizer's module, record them instead."""
    namespace = vars(sys.modules[module_name]) if module_name in sys.modules else {}
    added = {name: function for name, function in _EXTREMES.items() if name not in namespace}
    namespace.update(added)
    try:
        yield
    finally:
        for name in added:
            namespace.pop(name, None)
