"""`ws.explain`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .explanation import page, text, timing
from .explanation.program import Program
from .ir.errors import WholestepError
from .runtime.checked import CheckedExecutable


@dataclass(frozen=True, repr=False)
class Report:
    """Costs and listings are those of the graph that was used last, with its backward pass.

    Times are measured, and passes run again, only when they are first asked for.
    """

    name: str
    captures: int
    causes: tuple[str, ...]
    """Why each of the latest captures was made."""
    compilations: int
    """Fewer than `captures` when a graph was already compiled, here or in the cache on disk."""
    fallbacks: list[str]
    """The ops that run on PyTorch's kernels."""
    device: str | None
    """None until the first call, if the tensors are to decide it."""
    ir: str
    _programs: Sequence[Program]

    @property
    def launches(self) -> int:
        """The kernels and library calls in one call. 0 if the back end does not tell."""
        return sum(len(program.executable.launches) for program in self._programs)

    @property
    def devices(self) -> int:
        """How many devices one call runs on."""
        return max((program.executable.device_count for program in self._programs), default=1)

    @property
    def flops(self) -> int:
        return sum(program.flops for program in self._programs)

    @property
    def bytes_moved(self) -> int:
        return sum(program.bytes_moved for program in self._programs)

    @property
    def peak_bytes(self) -> int:
        """State, arguments, results and temporaries together."""
        return max((program.peak_bytes for program in self._programs), default=0)

    @property
    def time_by_line(self) -> dict[str, float]:
        """Seconds by "file:line", the slowest first. A line's time includes its gradient's."""
        return timing.totals([x.timing for x in self._programs], timing.line_of)

    @property
    def time_by_module(self) -> dict[str, float]:
        """Seconds by the innermost module, the slowest first."""
        return timing.totals([x.timing for x in self._programs], timing.module_of)

    @property
    def passes(self) -> list[tuple[str, str]]:
        """Each pass's name and the IR after it."""
        return [
            (f"backward: {name}" if index else name, str(graph))
            for index, program in enumerate(self._programs)
            for name, graph in program.stages
        ]

    @property
    def code(self) -> str:
        """What the back end generated: its kernels, HLO or Triton source."""
        return "\n\n".join(filter(None, (x.executable.listing() for x in self._programs)))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes all of this, and a picture of the graph, as one page that needs no network."""
        Path(path).write_text(page.page(self), "utf-8")

    def __repr__(self) -> str:
        return text.as_text(self)

    def _repr_html_(self) -> str:
        return text.as_html(self)


def compiled_behind(given: object) -> Any:
    """The compiled function or graph that `given` is, or is a module or a method for."""
    found = getattr(given, "_wholestep_call", None) or getattr(given, "__func__", given)
    return found if hasattr(type(found), "_add") and hasattr(found, "_replays") else None


def explain(compiled: object) -> Report:
    """What has been captured and compiled for a result of `ws.compile`, why, and at what cost."""
    found = compiled_behind(compiled)
    if found is None:
        raise WholestepError(
            f"ws.explain takes what ws.compile returned, and got {type(compiled).__name__}."
        )
    function = getattr(found, "_function", None)
    replay = next(iter(found._replays), None)
    return Report(
        "graph" if function is None else getattr(function, "__qualname__", type(function).__name__),
        found._captures,
        tuple(found._causes),
        found._compiler.compilations,
        list(found._fallbacks),
        None if found._device is None else found._device.name,
        "" if replay is None else str(replay.captured),
        [Program(x.graph, x, found._device) for x in _executables(replay)],
    )


def _executables(replay: Any) -> list[CheckedExecutable]:
    if replay is None:
        return []
    backward = getattr(replay.captured, "programs", None)
    latest = list(backward.compiled.values())[-1:] if backward else []
    return [replay._executable, *(program.executable for program in latest)]
