"""`ws.verify`."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Never

from ..capture.context import active
from ..capture.frames import user_source
from ..compiled import CompiledFunction
from ..entry_points import compile
from ..explanation.text import printable
from ..ir.errors import WholestepError
from ..ir.source import Source
from ..report import compiled_behind
from ..runtime.artifact.program import LoadedProgram
from ..runtime.call.lock import alone
from ..runtime.devices import Device, requested_device
from .diagnose import Failure, diagnose
from .trial import Trial

_MISMATCHES_SHOWN = 6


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

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        if self.ok:
            steps = f"{self.steps} step{'s' * (self.steps > 1)}"
            return f"ok: '{self.device}' agrees with eager over {steps}, in {self.compared} values"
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
        trial = Trial(compiled, args, kwargs or {})
        try:
            return _in_lockstep(trial, compiled, steps)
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


def _in_lockstep(trial: Trial, compiled: CompiledFunction, steps: int) -> Verification:
    """Each side keeps its own Python objects, so what capture has fixed stays fixed.

    Their tensors start each step equal, so that rounding does not add up.
    """
    eager_state = compiled_state = trial.start
    for step in range(1, steps + 1):
        compiled_state.restore()
        compiled_state.load_tensors(eager_state)
        actual = trial.call(compiled, eager_state, step)
        expected = trial.eager(eager_state, step)
        device = compiled.whole.device
        assert device is not None
        report = Verification(True, device.name, step, len(expected.values))
        if found := trial.mismatches(eager_state, step, expected, actual):
            graph = compiled.variants.callers[0].program.graph
            diagnosis = diagnose(Failure(trial, eager_state, step, expected, device, graph))
            return replace(report, ok=False, mismatches=(*map(str, found),), **diagnosis._asdict())
        eager_state, compiled_state = expected.after, actual.after
    return report
