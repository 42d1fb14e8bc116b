"""`ws.verify`."""

from __future__ import annotations

import collections
import contextlib
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Never

import torch
from torch import Tensor

from ..capture.binding.trees import map_leaves
from ..capture.context import active
from ..capture.frames import user_source
from ..compiled import CompiledFunction
from ..entry_points import compile
from ..explanation.text import printable
from ..ir.errors import WholestepError
from ..ir.source import Source
from ..ir.temporary import temporarily
from ..pieces.routing import Args, Kwargs
from ..pieces.running import enclosing
from ..report import compiled_behind
from ..runtime.artifact.program import LoadedProgram
from ..runtime.call.lock import alone
from ..runtime.devices import Device, host_device, requested_device
from ..splits import NotWhole, Split
from ..whole import Whole
from .diagnose import Failure, diagnose
from .trial import Trial

_MISMATCHES_SHOWN = 6
_RUNS_COMPARED = 3
"""Of each piece in each step. A solver may run one thousands of times."""


@dataclass(frozen=True)
class Verification:
    """What `ws.verify` found. It is true if `ok`."""

    ok: bool
    device: str
    steps: int
    """How many ran. If not `ok`, the last of them is the first that differed."""
    compared: int
    """The results, gradients and pieces of state that each step was judged by."""
    mismatches: tuple[str, ...] = ()
    cause: str | None = None
    source: Source | None = None
    reproducer: Path | None = None
    """A script that shows a fault of wholestep's with no code of the user's."""
    pieces: int | None = None
    """How many pieces were compared, if the function is not one graph."""

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            steps = f"{self.steps} step{'s' * (self.steps > 1)}"
            if self.pieces == 0:
                return f"ok, but nothing ran compiled in {steps}. ws.explain says why."
            values = f"{self.compared} values"
            if self.pieces is not None:
                values += f" of {self.pieces} piece{'s' * (self.pieces > 1)}"
            return f"ok: '{self.device}' agrees with eager over {steps}, in {values}"
        lines = [f"MISMATCH: '{self.device}' differs from eager in step {self.steps}"]
        lines += [f"  {mismatch}" for mismatch in self.mismatches[:_MISMATCHES_SHOWN]]
        if (more := len(self.mismatches) - _MISMATCHES_SHOWN) > 0:
            lines.append(f"  and {more} more")
        lines.append(f"cause: {self.cause}")
        lines += self.source.quote().splitlines() if self.source else []
        if self.reproducer is not None:
            lines.append(f"This is a bug in wholestep. To see it alone: python {self.reproducer}")
        return "\n".join(map(printable, lines))


def verify(
    function: Callable[..., Any],
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    device: str | Device | None = None,
    steps: int = 3,
    **unknown: Never,
) -> Verification:
    """Calls `function` eagerly and compiled, `steps` times each, and then puts all state back.

    It compares results, gradients, optimizer state and every other tensor and plain Python value
    that the function reaches. A compiled function is tried with the captures that it already has.
    One that runs in pieces is called `steps` times in all, and each piece is compared as it is met.
    """
    for name in unknown:
        raise WholestepError(
            f"ws.verify takes no {name}=. Give the function's own keyword arguments as "
            f"kwargs={{{name!r}: ...}}."
        )
    if type(steps) is not int or steps < 1:
        raise WholestepError(f"steps is {steps!r}. Give a positive integer.")
    if active.recorder is not None:
        raise WholestepError(
            "ws.verify runs the step, so call it outside the capture.", user_source()
        )
    if isinstance(function, types.MethodType) and compiled_behind(function) is not None:
        args = (function.__self__, *args)
    with alone():
        compiled = _own_compiled(function, device)
        trial = Trial(compiled.whole, args, kwargs or {})
        try:
            try:
                return _in_lockstep(trial, compiled.whole, steps)
            except NotWhole as refusal:
                split = refusal.split
            trial.start.restore()
            return _in_pieces(compiled, split, args, kwargs or {}, steps)
        finally:
            trial.start.restore()


def _own_compiled(function: Callable[..., Any], device: str | Device | None) -> CompiledFunction:
    """A copy of the compiled function, so that verifying adds no capture to the user's own."""
    given = compiled_behind(function)
    if given is None and callable(function) and not isinstance(function, LoadedProgram):
        given = compiled_behind(compile(function, device))
    if not isinstance(given, CompiledFunction):
        raise WholestepError(
            f"ws.verify needs a function or an nn.Module to run eagerly, and got "
            f"{type(function).__name__}. For a graph or a file, give the code that was captured."
        )
    return given.copy_for(given.settings.device if device is None else requested_device(device))


def _in_lockstep(trial: Trial, whole: Whole, steps: int) -> Verification:
    """Each side keeps its own Python objects, so a write that a call misses stays missed.

    Their tensors start each step equal, so that rounding does not add up.
    """
    eager_state = compiled_state = trial.start
    for step in range(1, steps + 1):
        compiled_state.restore()
        compiled_state.load_tensors(eager_state)
        actual = trial.as_one_graph(whole, eager_state, step)
        expected = trial.eager(eager_state, step)
        device = whole.device
        assert device is not None
        report = Verification(True, device.name, step, len(expected.values))
        if found := trial.mismatches(eager_state, step, expected, actual):
            graph = whole.variants.callers[0].program.graph
            diagnosis = diagnose(Failure(trial, eager_state, step, expected, device, graph))
            return replace(report, ok=False, mismatches=(*map(str, found),), **diagnosis._asdict())
        eager_state, compiled_state = expected.after, actual.after
    return report


def _in_pieces(
    compiled: CompiledFunction, split: Split, args: Args, kwargs: Kwargs, steps: int
) -> Verification:
    """The Python around the pieces is eager's own, so it runs once and is not compared."""
    runs: collections.Counter[Whole] = collections.Counter()
    reports: dict[Whole, Verification] = {}

    def inspect(whole: Whole, args: Args, kwargs: Kwargs) -> None:
        runs[whole] += 1
        if runs[whole] > _RUNS_COMPARED or not all(reports.values()):
            return
        trial = Trial(whole, *map_leaves((args, kwargs), _cut_from_history()))
        if whole not in reports:  # The function may reach it in a way that no snapshot follows.
            undo.callback(trial.start.restore)
        try:
            with contextlib.suppress(NotWhole):
                reports[whole] = _in_lockstep(trial, whole, 1)
        finally:
            trial.start.restore()

    with contextlib.ExitStack() as undo, temporarily(enclosing, "inspect", inspect):
        for step in range(1, steps + 1):
            runs.clear()
            compiled.pieces.call(split, args, kwargs, needs_eager=False)
            for whole, report in reports.items():
                if not report.ok:
                    named = tuple(f"in {whole.name}, {x}" for x in report.mismatches)
                    return replace(report, steps=step, mismatches=named, pieces=len(reports))
    devices = [
        *(x.device for x in reports.values()),
        str(compiled.settings.device or host_device()),
    ]
    compared = sum(report.compared for report in reports.values())
    return Verification(True, devices[0], steps, compared, pieces=len(reports))


def _cut_from_history() -> Callable[[Any], Any]:
    """Gives copies of results that need a gradient, which then stays out of the caller's graph."""
    copies: dict[int, Tensor] = {}

    def cut(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.grad_fn is None:
            return value
        with torch.enable_grad():
            return copies.setdefault(id(value), value.detach().requires_grad_().clone())

    return cut
