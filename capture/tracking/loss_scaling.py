"""`torch.amp.GradScaler`. It skips a step by a branch on data, which here becomes a selection."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.value import Value, ancestors
from .. import numbers
from ..binding.slots import Slot
from ..context import suspended
from ..externals import External
from ..frames import user_source
from ..memory import Cell
from ..rules.operands import require_at_run_time

if TYPE_CHECKING:
    from ..recorder import Recorder
    from .optimizers import TrackedOptimizer

_SKIPS_BY_ITSELF = "_step_supports_amp_scaling"
_READ = ("_scale", "_growth_tracker", "_growth_factor", "_backoff_factor", "_growth_interval")


def install(patch: Callable[..., Any]) -> None:
    scaler_class = torch.amp.GradScaler

    @patch(scaler_class, "_lazy_init_scale_growth_tracker")
    def start(recorder: Recorder, original: Any, scaler: Any, device: torch.device) -> None:
        # For real, so that one graph serves all calls. The scaler's state_dict is the same.
        if id(scaler) not in recorder.objects.seen:
            original(scaler, device)
            return
        with suspended(), torch.inference_mode(False):
            original(scaler, device)

    @patch(scaler_class, "step")
    def step(_: Recorder, original: Any, scaler: Any, optimizer: Any, *args: Any, **kw: Any) -> Any:
        # A fused kernel would skip the step by itself, but capture records the plain update.
        if not vars(optimizer).get(_SKIPS_BY_ITSELF):
            return original(scaler, optimizer, *args, **kw)
        optimizer.param_groups  # noqa: B018  # Tracked as the user has left it.
        vars(optimizer)[_SKIPS_BY_ITSELF] = False
        try:
            return original(scaler, optimizer, *args, **kw)
        finally:
            vars(optimizer)[_SKIPS_BY_ITSELF] = True

    @patch(scaler_class, "_maybe_opt_step")
    def step_if_finite(
        recorder: Recorder, _: Any, __: Any, optimizer: Any, notes: Any, *args: Any, **kw: Any
    ) -> None:
        overflowed: Any = sum(notes["found_inf_per_device"].values()) != 0
        _step_unless(recorder, recorder.read(overflowed), optimizer, args, kw)

    @patch(scaler_class, "update")
    def update(recorder: Recorder, original: Any, scaler: Any, *args: Any, **kw: Any) -> None:
        notes = getattr(scaler, "_per_optimizer_states", None)
        original(scaler, *args, **kw)
        if notes is not None and scaler.is_enabled():
            notes.clear()  # The original rebinds it, which is no change worth replaying.
            scaler._per_optimizer_states = notes
            recorder.objects.also_read += [Slot(vars(scaler), x, f"GradScaler.{x}") for x in _READ]


def _step_unless(
    recorder: Recorder, skipped: Value, optimizer: Optimizer, args: Any, kwargs: Any
) -> None:
    recorder.optimizers.track(optimizer)
    tracked = recorder.optimizers.tracked.get(id(optimizer))
    if tracked is None:
        raise _refusal(optimizer, "is made inside the step")
    entries = dict(tracked.entries())
    before = {x: x.place.read() for x in recorder.externals.all}
    if optimizer.step(*args, **kwargs) is not None:
        raise _refusal(optimizer, "returns a value from step()")
    after = {x: x.place.read() for x in recorder.externals.all if x.changed}
    for external, new in after.items():
        old = before[external] if external in before else _initial(external)
        if new is not old:
            recorder.write_place(external.place, ops.select(skipped, old, new))
    for entry, new_entry in tracked.entries():
        old_entry = entries[entry] if entry in entries else tracked.given.get(entry)
        if new_entry is not old_entry:
            entry.container()[entry.key] = _either(tracked, skipped, old_entry, new_entry)
    flag = tracked.first_flag
    # A skipped first step leaves the seeds, which the next call takes for the state of a later one.
    if flag and flag.value in ancestors(list(after.values())) and not _starts_from_zeros(optimizer):
        require_at_run_time(
            ops.eq(flag.value, 0) | ~skipped,
            f"GradScaler skips the very first step of {type(optimizer).__name__}, whose state "
            "cannot be created without a step. Run the step eagerly until one is taken",
        )


def _initial(external: External) -> Value:
    home = external.home
    return Cell(home.cell.initial, home.cell.whole).read(home.view, home.dtype)


def _either(tracked: TrackedOptimizer, skipped: Value, old: Any, new: Any) -> Any:
    """For an entry that the step has rebound."""
    recorder = tracked.recorder
    if isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape:
        place = recorder.place(new)
        value = ops.select(skipped, ops.cast(recorder.read(old), place.dtype), place.read())
        return recorder.new_tensor(value, place.view, place.device)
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
