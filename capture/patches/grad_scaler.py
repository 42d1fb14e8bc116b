"""`torch.amp.GradScaler` skips a step by a branch on data, which here becomes a selection."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.value import Value, ancestors
from ..context import suspended
from ..frames import user_source
from ..internals import (
    SCALER_OPTIMIZER_STATES,
    SCALER_TENSORS,
    STEP_SKIPS_OVERFLOW,
    STEP_WAS_CALLED,
)
from ..rules.operands import require_at_run_time
from ..scalars import numbers
from ..tensors.cells import Cell, External
from ..tensors.memory import current_memory
from ..tracing.code_kinds import followed, invoke
from ..tracking.tracked_optimizer import TrackedOptimizer
from ..tracking.trackers import current_trackers


def start(original: Any, scaler: Any, device: torch.device) -> None:
    python = current_trackers().python
    if (outer := python.known.get(id(scaler))) is None:
        original(scaler, device)
        return
    with suspended(), torch.inference_mode(False):  # This does not change its state_dict.
        original(scaler, device)
    python.forget_reads(python.namespace_of(outer), SCALER_TENSORS)


@followed
def step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not vars(optimizer).get(STEP_SKIPS_OVERFLOW):
        return invoke(original, scaler, optimizer, *args, **kwargs)
    setattr(optimizer, STEP_SKIPS_OVERFLOW, False)
    try:
        return invoke(original, scaler, optimizer, *args, **kwargs)
    finally:
        setattr(optimizer, STEP_SKIPS_OVERFLOW, True)


def update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    python = current_trackers().python
    if (outer := python.known.get(id(scaler))) and (namespace := python.namespace_of(outer)):
        namespace.in_module = True  # A graph guards its numbers, as it does a module's.
    _update(original, scaler, *args, **kwargs)


@followed
def _update(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    states = getattr(scaler, SCALER_OPTIMIZER_STATES, None)
    invoke(original, scaler, *args, **kwargs)
    if states is not None and scaler.is_enabled():
        states.clear()  # The original binds a new, empty dict, which is not worth replaying.
        setattr(scaler, SCALER_OPTIMIZER_STATES, states)


@followed
def _step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    return optimizer.step(*args, **kwargs)


def step_if_finite(_: Any, __: Any, optimizer: Any, state: Any, *args: Any, **kwargs: Any) -> None:
    """Records the step, and then selects the old or the new value of all that it wrote."""
    memory, optimizers = current_memory(), current_trackers().optimizers
    overflowed: Any = sum(state["found_inf_per_device"].values()) != 0
    skipped = memory.read(overflowed)
    optimizers.track(optimizer)
    tracked = optimizers.tracked.get(id(optimizer))
    if tracked is None:
        raise _refusal(optimizer, "is made inside the step")
    entries = dict(tracked.entries())
    before = {x: x.place.read() for x in memory.externals.all}
    python = current_trackers().python
    writes_before = len(python.written)
    collectives = current_trackers().collectives
    sent_before = collectives.count
    if _step(optimizer, *args, **kwargs) is not None:
        raise _refusal(optimizer, "returns a value from step()")
    if collectives.count != sent_before:
        raise _refusal(optimizer, "makes collectives in step()")
    if any(key != STEP_WAS_CALLED for _, key in python.written[writes_before:]):
        require_at_run_time(
            ~skipped,
            f"GradScaler skips a step of {type(optimizer).__name__}, whose hooks or whose "
            "step() change Python objects. Call scaler.step eagerly",
            is_limit=True,
        )
    after = {x: x.place.read() for x in memory.externals.all if x.changed}
    for external, new in after.items():
        old = before[external] if external in before else _initial(external)
        if new is not old:
            memory.write_place(external.place, ops.select(skipped, old, new))
    for entry, new_entry in tracked.entries():
        old_entry = entries[entry] if entry in entries else tracked.given.get(entry)
        if new_entry is not old_entry:
            entry.container()[entry.key] = _either(tracked, skipped, old_entry, new_entry)
    flag = tracked.first_flag
    # A skipped first step still creates the state, so the next step would not count as the first.
    if flag and flag.value in ancestors(list(after.values())) and not _starts_from_zeros(optimizer):
        require_at_run_time(
            ops.eq(flag.value, 0) | ~skipped,
            f"GradScaler skips the very first step of {type(optimizer).__name__}, whose state "
            "cannot be created without a step. Run the step eagerly until one is taken",
            is_limit=True,
        )


def _initial(external: External) -> Value:
    home = external.home
    return Cell(home.cell.initial, home.cell.whole).read(home.view, home.dtype)


def _either(tracked: TrackedOptimizer, skipped: Value, old: Any, new: Any) -> Any:
    """Selects between the old and the new value of a state entry that the step has rebound."""
    memory = tracked.memory
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
        place = memory.place(new)
        value = ops.select(skipped, ops.cast(memory.read(old), place.dtype), place.read())
        return memory.new_tensor(value, place.view, place.device)
    was, now = numbers.number_of(old), numbers.number_of(new)
    if was is None or now is None or was.value.dtype != now.value.dtype:
        raise _refusal(tracked.optimizer, "changes the form of its state")
    return now.like(ops.select(skipped, was.value, now.value)).symbolic()


def _starts_from_zeros(optimizer: Optimizer) -> bool:
    """Whether a step on state of zeros is the same as a first step."""
    return type(optimizer) is SGD and all(x["dampening"] == 0 for x in optimizer.param_groups)


def _refusal(optimizer: Optimizer, problem: str) -> CaptureError:
    return CaptureError(
        f"GradScaler may have to skip a step of {type(optimizer).__name__}, which {problem}. "
        "Compile the forward and backward pass, and call scaler.step eagerly.",
        user_source(),
    )
