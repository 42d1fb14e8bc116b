"""`ws.explain`."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .explanation import page, text, timing
from .explanation.program import Program
from .ir.errors import WholestepError
from .runtime.artifact.program import Program as LoadedProgram

if TYPE_CHECKING:
    from .compiled import Compiled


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


def compiled_behind(given: object) -> Compiled | None:
    """The compiled function or graph that `given` is, or is a module or a method for."""
    from .compiled import Compiled  # It loads torch, which a saved program's report does without.

    found = getattr(given, "_wholestep_call", None) or getattr(given, "__func__", given)
    return found if isinstance(found, Compiled) else None


def explain(compiled: object) -> Report:
    """What has been captured and compiled for a result of `ws.compile` or `ws.load`, and why."""
    if isinstance(compiled, LoadedProgram):
        return _of_loaded(compiled)
    found = compiled_behind(compiled) if "torch" in sys.modules else None
    if found is None:
        raise WholestepError(
            "ws.explain takes what ws.compile returned, or ws.load, and got "
            f"{type(compiled).__name__}. Compile it, call the result once, and explain that."
        )
    function, device = getattr(found, "_function", None), found._device
    ir, executables = "", list[Any]()
    for replay in found._replays[:1]:
        backward = getattr(replay.captured, "programs", None)
        latest = list(backward.compiled.values())[-1:] if backward else []
        ir, executables = (
            str(replay.captured),
            [replay._executable, *(x.executable for x in latest)],
        )
    return Report(
        "graph" if function is None else getattr(function, "__qualname__", type(function).__name__),
        found._captures,
        tuple(found._causes),
        found._compiler.compilations,
        list(found._fallbacks),
        None if device is None else device.name,
        ir,
        [Program(x.graph, x, device) for x in executables if device is not None],
    )


def _of_loaded(loaded: LoadedProgram) -> Report:
    latest = list(loaded._specialized.values())[-1:]
    return Report(
        os.path.basename(loaded._path),
        0,
        (),
        loaded._compiler.compilations,
        [name for found in latest for name in found.executable.fallbacks],
        loaded._device.name,
        str(latest[0].graph if latest else loaded._traced),
        [Program(x.executable.graph, x.executable, loaded._device) for x in latest],
    )
