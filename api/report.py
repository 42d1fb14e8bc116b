"""`ws.explain`."""

from __future__ import annotations

import os
import sys
import types
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from .explanation import page, text
from .explanation.profile import Profile
from .explanation.summary import Summary
from .ir.errors import WholestepError
from .runtime.artifact.program import LoadedProgram

if TYPE_CHECKING:
    from .compilation import Compilation
    from .compiled import Compiled
    from .pieces.call import Pieces
    from .runtime.call.caller import Caller
    from .runtime.devices import Device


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

    found = getattr(given, "_wholestep_call", given)
    found = found.__func__ if isinstance(found, types.MethodType) else found
    return found if isinstance(found, Compiled) else None


def explain(compiled: object) -> Report:
    """What has been captured and compiled for a result of `ws.compile` or `ws.load`, and why."""
    if isinstance(compiled, LoadedProgram):
        return _report(compiled, os.path.basename(compiled.path), str(compiled.traced.graph))
    found = compiled_behind(compiled) if "torch" in sys.modules else None
    if found is None:
        raise WholestepError(
            "ws.explain takes what ws.compile returned, or ws.load, and got "
            f"{type(compiled).__name__}. Compile it, call the result once, and explain that."
        )
    whole = found.whole
    report = replace(_report(whole, whole.name), captures=whole.captures, causes=(*whole.causes,))
    pieces = getattr(found, "pieces", None)
    return report if pieces is None else _with_pieces(report, pieces)


def _report(owner: Compilation | LoadedProgram, name: str, ir: str = "") -> Report:
    """`ir` is shown if no variant has been compiled yet."""
    device, latest = owner.device, owner.variants.callers[:1]
    return Report(
        name=name,
        compilations=owner.compiler.compilations,
        fallbacks=list(owner.compiler.fallbacks),
        device=None if device is None else device.name,
        ir=str(latest[0].program.graph) if latest else ir,
        profiles=[x for caller in latest for x in _profiles(caller, device)],
        pieces=len(latest),
        compiled_share=float(len(latest)),
    )


def _with_pieces(report: Report, pieces: Pieces) -> Report:
    """Adds the captures of all its pieces. The rest is of the last call, if that was in pieces."""
    wholes = [piece.whole for piece in list(pieces.catalogue.pieces.values())]
    causes = (f"{x.name}: {cause}" for x in wholes for cause in x.causes)
    captures = report.captures + sum(x.captures for x in wholes)
    report = replace(report, captures=captures, causes=(*report.causes, *causes))
    if (record := pieces.last) is None:
        return report
    ran = list(record.ran.items())
    devices = [x.device.name for _, x in ran if x.device is not None]
    return replace(
        report,
        device=devices[0] if devices else report.device,
        ir="\n\n".join(f"# {x.name}\n{caller.program.graph}" for caller, x in ran),
        profiles=[profile for caller, x in ran for profile in _profiles(caller, x.device, x.name)],
        pieces=len(ran),
        splits=[str(split) for split in record.splits],
        compiled_share=pieces.shares.share_of(record),
    )


def _profiles(caller: Caller, device: Device | None, piece: str = "") -> list[Profile]:
    """That of the graph, and then that of the backward pass that was compiled last."""
    executables = [caller.executable]
    if (link := getattr(caller.environment, "link", None)) is not None:
        executables += [x.executable.checked for x in link.programs.compiled.values()][-1:]
    assert device is not None
    return [Profile(x, device, piece, is_backward=index > 0) for index, x in enumerate(executables)]
