"""Optimizers: their numbers become inputs, and their state is found by name on every call."""

from __future__ import annotations

import contextlib
import inspect
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...ir.errors import CaptureError, PythonWriteError
from .. import numbers
from ..binding.optimizers import Entry, OptimizerGuard, Seeds, entries, number_type
from ..binding.origins import OptimizerNumber, OptimizerTensor
from ..context import suspended
from ..frames import user_source
from ..interception import record_functions_in
from ..internals import OPTIMIZER_HOOKS
from .first_step import FirstStep, Snapshot, is_host_readable

if TYPE_CHECKING:
    from ..recorder import Recorder

# These select kernels that compute the same update, but take no symbolic numbers.
_KERNEL_CHOICES = ("foreach", "fused", "capturable")


class TrackedOptimizer:
    def __init__(self, optimizer: Optimizer, recorder: Recorder) -> None:
        self.optimizer, self.recorder = optimizer, recorder
        self.is_stock = type(optimizer).step.__module__.startswith("torch.optim.")
        self.seeds: Seeds = {}
        self.first_flag: numbers.Number | None = None
        self._cleanup = contextlib.ExitStack()
        self._steps: list[FirstStep | None] = []
        # An optimizer that wraps another may share its groups, which are then followed only once.
        self._shared = recorder.optimizers.own_tables()
        self.given = dict(self.entries())
        """What each entry held when the step first saw it."""
        self.guard = OptimizerGuard(optimizer, self.seeds, self.given)
        self.real = Snapshot(optimizer)
        for entry, value in self.given.items():
            self.given[entry] = entry.container()[entry.key] = self._captured(entry, value)
        self._groups = self._group_values()
        if OPTIMIZER_HOOKS[0] in vars(optimizer):  # Not so in a subclass that skips __init__.
            self._hook_step()
        for cls in (x for x in type(optimizer).__mro__[:-2] if hasattr(x, "step")):
            record_functions_in(getattr(inspect.unwrap(cls.step), "__globals__", {}))

    def _hook_step(self) -> None:
        optimizer = self.optimizer
        self._cleanup.enter_context(optimizer.register_step_pre_hook(self._before_step))
        handle = self._cleanup.enter_context(optimizer.register_step_post_hook(self._after_step))
        # Ours go directly around the step, so that the user's hooks run once.
        vars(optimizer)[OPTIMIZER_HOOKS[1]].move_to_end(handle.id, last=False)

    def entries(self) -> list[tuple[Entry, Any]]:
        return [x for x in entries(self.optimizer) if id(x[0].container()) not in self._shared]

    def _captured(self, entry: Entry, value: Any, item: int | None = None) -> Any:
        if entry.section == "group" and entry.key in _KERNEL_CHOICES and value in (None, True):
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
        if isinstance(optimizer, torch.optim.LBFGS):
            raise CaptureError(
                "LBFGS cannot be captured: it decides from the loss how often to evaluate it. "
                "Run optimizer.step eagerly, and give it a compiled closure.",
                user_source(),
            )
        self.require_groups_unchanged()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None and self.is_stock:
            # A stock step calls it once, first. Doing that here leaves a step that can run twice.
            with torch.enable_grad():
                loss = closure()
            args, kwargs, closure = args[:1], {"closure": lambda: loss}, None
        repeatable = closure is None and not self._steps
        self._steps.append(FirstStep.begin(self) if repeatable else None)
        return args, kwargs

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if (first := self._steps[-1]) is not None:
            first.finish(args, kwargs)
        self._steps.pop()
        for tracked in self.recorder.optimizers.tracked.values():
            if tracked is self or tracked.shares_groups_with(self):
                tracked._groups = tracked._group_values()

    def shares_groups_with(self, other: TrackedOptimizer) -> bool:
        ours, theirs = (vars(x.optimizer)["param_groups"] for x in (self, other))
        return not set(map(id, ours)).isdisjoint(map(id, theirs))

    def restore(self) -> None:
        self._cleanup.close()
        self.real.restore()


class Optimizers:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.tracked: dict[int, TrackedOptimizer] = {}
        self.temporary: dict[int, Optimizer] = {}
        """Those that the step makes itself, which start afresh on every call."""

    def track(self, optimizer: Optimizer) -> None:
        is_known = id(optimizer) in self.tracked or id(optimizer) in self.temporary
        is_complete = {"param_groups", "state"} <= vars(optimizer).keys()
        if is_complete and not is_known and not self._recorder.completed:
            with suspended():
                self._recorder.objects.watch(optimizer, type(optimizer).__name__)
                self.tracked[id(optimizer)] = TrackedOptimizer(optimizer, self._recorder)

    def require_none_made_for_state(self) -> None:
        """In a block, the variable would be left holding an optimizer of captured tensors."""
        for optimizer in self.temporary.values():
            if any(self._recorder.externals.find(p) for p in optimizer.state):
                raise PythonWriteError(
                    f"{type(optimizer).__name__} is created inside the scope, so every call "
                    "would reset its state. Create it before the with block.",
                    user_source(),
                )

    def own_tables(self) -> set[int]:
        """The ids of the containers in which capture has put its own numbers and hooks."""
        found = {id(x) for tracked in self.tracked.values() for x in tracked.real.tables()}
        return found | {
            id(vars(x.optimizer).get(name))
            for x in self.tracked.values()
            for name in OPTIMIZER_HOOKS
        }

    def restore(self) -> None:
        for tracked in reversed(self.tracked.values()):
            tracked.restore()
