"""Finds the optimizers that a step uses, and hooks into their `step` method."""

from __future__ import annotations

import collections
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ...ir.errors import CaptureError, PythonWriteError
from ...ir.program import turns
from ...ir.program.origins import private_tables
from ..context import suspended
from ..frames import user_source
from ..internals import OPTIMIZER_HOOKS
from ..scalars.numbers import NumberInputs
from ..tensors.memory import TensorMemory
from ..tracing.code_kinds import relay
from ..tracing.natives import EVERY_KEY
from ..tracing.state import has_state
from ..tracing.tracer import Tracer
from .first_step import FirstStep
from .python_changes import Assignment, Change
from .tracked_optimizer import TrackedOptimizer

_OUR_HOOK = -1


class Optimizers:
    def __init__(self, memory: TensorMemory, inputs: NumberInputs, tracer: Tracer) -> None:
        self._memory, self._inputs, self._python = memory, inputs, tracer.state
        self._containers = tracer.containers
        tracer.state.on_optimizer = self.track
        self.has_eager_gradients = False
        """Whether eager autograd makes the gradients, so that each call finds new tensors."""
        self.tracked: dict[int, TrackedOptimizer] = {}
        self.temporary: dict[int, Optimizer] = {}
        """Those that the step makes itself, which start afresh on every call."""
        self._running: dict[int, list[FirstStep | None]] = collections.defaultdict(list)
        """By an optimizer's id, its calls of `step` that have not returned yet."""
        self._copies: set[int] = set()
        """The ids of the private tables. An optimizer may share some with one that it wraps."""

    def track(self, optimizer: Optimizer) -> None:
        """From here on the step works on copies of its tables, which hold symbolic numbers."""
        is_complete = {"param_groups", "state"} <= vars(optimizer).keys()
        if id(optimizer) in self.tracked or not is_complete or self._memory.recorder.completed:
            return
        python = self._python
        with suspended():
            turns.watch(optimizer)
            namespace = python.namespace_of(python.root(optimizer, type(optimizer).__name__))
            assert namespace is not None
            python.shadow_for(namespace)
            tables, shared = namespace.shadow, set(self._copies)
            private_tables.by_optimizer[id(optimizer)] = tables
            held_back: list[tuple[Any, Any, Any]] = []
            for name in ("param_groups", "state"):
                tables[name] = self._private(vars(optimizer)[name], name, held_back, depth=2)
            tracked = TrackedOptimizer(optimizer, self._memory, self._inputs, shared)
            self.tracked[id(optimizer)] = tracked
            for table, key, value in held_back:
                table[key] = value
            attributes = (x.key for x in tracked.given if x.section == "attribute")
            namespace.unwatched = {"param_groups", "state", *attributes}
            if OPTIMIZER_HOOKS[0] in tables:  # Not so in a subclass that skips __init__.
                self._hook_step(tracked, namespace)

    def _private(self, table: Any, name: str, held_back: list[Any], depth: int) -> Any:
        """The shadow of a table, and of those in it. `held_back` gets the step's earlier writes."""
        outer = self._python.root(table, f"the optimizer's {name}")
        if outer.unwatched is EVERY_KEY:
            return outer.shadow
        self._python.shadow_for(outer)
        shadow, outer.unwatched = outer.shadow, EVERY_KEY
        self._copies.add(id(shadow))
        held_back += ((shadow, key, outer.final(key)) for key in outer.writes)
        outer.writes.clear()
        for key, value in list(table.items() if isinstance(table, dict) else enumerate(table)):
            if (depth == 2 and isinstance(value, dict)) or (depth == 1 and key == "params"):
                value = self._private(value, name, held_back, depth - 1)
            elif has_state(value) and not (depth and isinstance(value, torch.Tensor)):
                self._python.root(value, outer.label_of(key))
            shadow[key] = value
        return shadow

    def _hook_step(self, tracked: TrackedOptimizer, namespace: Any) -> None:
        """Ours go directly around the step, so that the user's hooks run once."""
        python = self._python
        before, after = (
            self._containers.read_whole(python.known[id(python.read(namespace, name))])
            for name in OPTIMIZER_HOOKS
        )
        for table, hook in ((before, self._before_step), (after, self._after_step)):
            table[_OUR_HOOK] = partial(hook, tracked)
            python.known[id(table)].unwatched = {_OUR_HOOK}
        after.move_to_end(_OUR_HOOK, last=False)

    @relay
    def step_without_hooks(self, optimizer: Optimizer, step: Any) -> Any:
        """Records `step(optimizer)`, for a caller that runs the user's hooks itself."""
        self.has_eager_gradients = True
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
        if self._python.is_for_graph:
            tracked.require_groups_unchanged()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is not None and tracked.is_builtin:
            # PyTorch's steps call it once, first. Calling it here lets the step be recorded twice.
            with torch.enable_grad():
                loss = closure()
            args, kwargs, closure = args[:1], {"closure": lambda: loss}, None
        running = self._running[id(tracked.optimizer)]
        repeatable = closure is None and not running
        running.append(FirstStep.begin(tracked, self._python) if repeatable else None)
        return args, kwargs

    def _after_step(self, tracked: TrackedOptimizer, _: Optimizer, args: Any, kwargs: Any) -> None:
        running = self._running[id(tracked.optimizer)]
        if (first := running[-1]) is not None:
            first.finish(args, kwargs)
        running.pop()
        for other in self.tracked.values():
            other.note_step_of(tracked)

    def replays(self, change: Change) -> bool:
        """Whether it is a write to an optimizer's attribute that is among that one's entries."""
        holder = change.outer.holder
        tracked = holder and self.tracked.get(id(holder.value))
        entries = tracked.entries() if tracked and isinstance(change, Assignment) else ()
        return any(x.section == "attribute" and x.key == change[1] for x, _ in entries)

    def require_none_made_for_state(self) -> None:
        """Refuses an optimizer that a scope makes for outer tensors: it could keep no state."""
        for optimizer in self.temporary.values():
            if any(self._memory.externals.find(p) for p in optimizer.state):
                raise PythonWriteError(
                    f"{type(optimizer).__name__} is created inside the scope, so every call "
                    "would reset its state. Create it before the with block.",
                    user_source(),
                )

    def restore(self) -> None:
        for key in self.tracked:
            private_tables.by_optimizer.pop(key, None)
