"""`ws.explain`."""

from __future__ import annotations

from dataclasses import dataclass

from .compiled import Compiled
from .ir.errors import WholestepError


@dataclass(frozen=True)
class Report:
    captures: int
    causes: tuple[str, ...]
    """Why each of the latest captures was made."""
    compilations: int
    """Fewer than `captures` when capturing again gave a graph that was already compiled."""
    fallbacks: list[str]
    """The ops that run on PyTorch's kernels."""
    device: str | None
    """None until the first call, if the tensors are to decide it."""
    launches: int
    """The kernels and library calls in one call. 0 if the back end does not tell."""
    devices: int
    """How many devices one call runs on."""
    ir: str
    """The graph that was used last."""

    def __str__(self) -> str:
        first = self.captures - len(self.causes) + 1
        return "\n".join(
            [
                f"device: {self.device or 'not chosen yet'}",
                f"captures: {self.captures}",
                *(f"  {number}. {cause}" for number, cause in enumerate(self.causes, first)),
                f"compilations: {self.compilations}",
                f"fallbacks: {', '.join(self.fallbacks) or 'none'}",
            ]
        )


def explain(compiled: object) -> Report:
    """What has been captured and compiled for a result of `ws.compile`, and why."""
    found = getattr(compiled, "_wholestep_call", None) or getattr(compiled, "__func__", compiled)
    if not isinstance(found, Compiled):
        raise WholestepError(
            f"ws.explain takes what ws.compile returned, and got {type(compiled).__name__}."
        )
    executable = found._replays[0]._executable if found._replays else None
    executable = getattr(executable, "inner", executable)
    return Report(
        found._captures,
        tuple(found._causes),
        found._compiler.compilations,
        list(found._fallbacks),
        None if found._device is None else found._device.name,
        len(getattr(executable, "launches", ())),
        getattr(executable, "device_count", 1),
        str(found._replays[0].captured) if found._replays else "",
    )
