"""`ws.explain`."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .explanation import page, text
from .explanation.profile import Profile
from .explanation.summary import Summary
from .ir.errors import WholestepError
from .runtime.artifact.program import LoadedProgram

if TYPE_CHECKING:
    from .compilation import Compilation
    from .compiled import Compiled


class Report(Summary):
    """A summary that shows itself, in a terminal, a notebook or a page."""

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
        return _report(compiled, os.path.basename(compiled.path), ir=str(compiled.traced.graph))
    found = compiled_behind(compiled) if "torch" in sys.modules else None
    if found is None:
        raise WholestepError(
            "ws.explain takes what ws.compile returned, or ws.load, and got "
            f"{type(compiled).__name__}. Compile it, call the result once, and explain that."
        )
    whole = found.whole
    return _report(whole, whole.name, whole.captures, tuple(whole.causes))


def _report(
    owner: Compilation | LoadedProgram,
    name: str,
    captures: int = 0,
    causes: tuple[str, ...] = (),
    ir: str = "",
) -> Report:
    """`ir` is shown if no variant has been compiled yet."""
    device, executables = owner.device, list[Any]()
    for latest in owner.variants.callers[:1]:
        ir, executables = str(latest.program.graph), [latest.executable]
        if (link := getattr(latest.environment, "link", None)) is not None:
            executables += [x.executable for x in link.programs.compiled.values()][-1:]
    return Report(
        name,
        captures,
        causes,
        owner.compiler.compilations,
        list(owner.compiler.fallbacks),
        None if device is None else device.name,
        ir,
        [Profile(x.graph, x.inner, device) for x in executables if device is not None],
    )
