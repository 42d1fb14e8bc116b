"""Finds the optimizers that a step uses, and hooks into their `step` method."""

from __future__ import annotations

import collections
import contextlib
import inspect
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ...ir.errors import CaptureError, PythonWriteError
from ..context import suspended
from ..frames import user_source
from ..internals import OPTIMIZER_HOOKS
from ..scalars.numbers import NumberInputs
from ..tensors.memory import TensorMemory
from .first_step import FirstStep
from .objects import ObjectWatcher, Table
from .tracked_optimizer import TrackedOptimizer


class Optimizers:
    def __init__(self, memory: TensorMemory, inputs: NumberInputs, objects: ObjectWatcher) -> None:
        self._memory, self._inputs, self._objects = memory, inputs, objects
        self.tracked: dict[int, TrackedOptimizer] = {}
        self.temporary: dict[int, Optimizer] = {}
        """Those that the step makes itself, which start afresh on every call."""
        self._running: dict[int, list[FirstStep | None]] = collections.defaultdict(list)
        """By an optimizer's id, its calls of `step` that have not returned yet."""
        self._undo = contextlib.ExitStack()

    def track(self, optimizer: Optimizer) -> None:
        is_known = id(optimizer) in self.tracked or id(optimizer) in self.temporary
        is_complete = {"param_groups", "state"} <= vars(optimizer).keys()
        if is_known or not is_complete or self._memory.recorder.completed:
            return
        with suspended():
            self._objects.watch(optimizer, type(optimizer).__name__)
            tracked = TrackedOptimizer(optimizer, self._memory, self._inputs, self.own_tables())
            self.tracked[id(optimizer)] = tracked
            self._undo.callback(tracked.real.restore)
            if OPTIMIZER_HOOKS[0] in vars(optimizer):  # Not so in a subclass that skips __init__.
                self._hook_step(tracked)
            for cls in (x for x in type(optimizer).__mro__[:-2] if hasattr(x, "step")):
                self._objects.patch_globals(getattr(inspect.unwrap(cls.step), "__globals__", {}))

    def _hook_step(self, tracked: TrackedOptimizer) -> None:
        optimizer, enter = tracked.optimizer, self._undo.enter_context
        enter(optimizer.register_step_pre_hook(partial(self._before_step, tracked)))
        handle = enter(optimizer.register_step_post_hook(partial(self._after_step, tracked)))
        # Ours go directly around the step, so that the user's hooks run once.
        vars(optimizer)[OPTIMIZER_HOOKS[1]].move_to_end(handle.id, last=False)

    def step_without_hooks(self, optimizer: Optimizer, step: Any) -> Any:
        """Records `step(optimizer)`, for a caller that runs the user's hooks itself."""
        self.track(optimizer)
        tracked = self.tracked[id(optimizer)]
        self._before_step(tracked, optimizer, (optimizer,), {})
        result = step(optimizer)
        self._after_step(tracked, optimizer, (optimizer,), {})
        return result

    def _before_step(
        self, tracked: TrackedOptimizer, optimizer: Optimizer, args: Any, kwargs: Any
    ) -> Any:
        if isinstance(optimizer, torch.optim.LBFGS):
            raise CaptureError(
                "LBFGS cannot be captured: it decides from the loss how often to evaluate it. "
                "Run optimizer.step eagerly, and give it a compiled closure.",
                user_source(),
            )
        tracked.require_groups_unchanged()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None and tracked.is_builtin:
            # PyTorch's steps call it once, first. Calling it here lets the step be recorded twice.
            with torch.enable_grad():
                loss = closure()
            args, kwargs, closure = args[:1], {"closure": lambda: loss}, None
        running = self._running[id(tracked.optimizer)]
        repeatable = closure is None and not running
        running.append(FirstStep.begin(tracked, self._python_changes) if repeatable else None)
        return args, kwargs

    def _after_step(self, tracked: TrackedOptimizer, _: Optimizer, args: Any, kwargs: Any) -> None:
        running = self._running[id(tracked.optimizer)]
        if (first := running[-1]) is not None:
            first.finish(args, kwargs)
        running.pop()
        for other in self.tracked.values():
            other.note_step_of(tracked)

    def _python_changes(self) -> list[tuple[Table, Any, Any]]:
        return self._objects.changes(skipped=self.own_tables())

    def require_none_made_for_state(self) -> None:
        """Refuses an optimizer that a scope makes for outer tensors: it could keep no state."""
        for optimizer in self.temporary.values():
            if any(self._memory.externals.find(p) for p in optimizer.state):
                raise PythonWriteError(
                    f"{type(optimizer).__name__} is created inside the scope, so every call "
                    "would reset its state. Create it before the with block.",
                    user_source(),
                )

    def own_tables(self) -> set[int]:
        """The ids of the containers in which capture has put its own numbers and hooks."""
        tracked = self.tracked.values()
        hooks = (vars(x.optimizer).get(name) for x in tracked for name in OPTIMIZER_HOOKS)
        return {*map(id, hooks), *(id(table) for x in tracked for table in x.real.tables())}

    def restore(self) -> None:
        self._undo.close()
