"""All that `ws.explain` knows, apart from how it is shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from . import timing
from .profile import Profile


@dataclass(frozen=True, repr=False, kw_only=True)
class Summary:
    """Costs and listings are those of the last call's graphs, with their backward passes.

    Times are measured, and passes run again, only when they are first asked for.
    """

    name: str
    captures: int = 0
    causes: tuple[str, ...] = ()
    """Why each of the latest captures was made."""
    compilations: int
    """Fewer than `captures` when a graph was already compiled, here or in the cache on disk."""
    fallbacks: list[str]
    """The ops that run on PyTorch's kernels."""
    device: str | None
    """None until the first call, if the tensors are to decide it."""
    ir: str
    profiles: Sequence[Profile]
    """That of each graph, followed by that of its backward pass."""
    pieces: int
    """The compiled graphs that the last call ran: 1 if it was whole, and 0 if none."""
    splits: list[str] = field(default_factory=list)
    """Why the last call was not whole: each cause, with its remedy and its line."""
    compiled_share: float
    """Of the last call's FLOPs, from 0 to 1."""

    @property
    def launches(self) -> int:
        """The kernels and library calls in one call. 0 if the back end does not tell."""
        return sum(len(profile.executable.launches) for profile in self.profiles)

    @property
    def devices(self) -> int:
        """How many devices one call runs on."""
        return max((profile.executable.device_count for profile in self.profiles), default=1)

    @property
    def flops(self) -> int:
        return sum(profile.flops for profile in self.profiles)

    @property
    def bytes_moved(self) -> int:
        return sum(profile.bytes_moved for profile in self.profiles)

    @property
    def peak_bytes(self) -> int:
        """State, arguments, results and temporaries together."""
        return max((profile.peak_bytes for profile in self.profiles), default=0)

    @property
    def time_by_line(self) -> dict[str, float]:
        """Seconds by "file:line", the slowest first. A line's time includes its gradient's."""
        return timing.totals([x.timing for x in self.profiles], timing.line_of)

    @property
    def time_by_module(self) -> dict[str, float]:
        """Seconds by the innermost module, the slowest first."""
        return timing.totals([x.timing for x in self.profiles], timing.module_of)

    @property
    def passes(self) -> list[tuple[str, str]]:
        """Each pass's name and the IR after it."""
        return [
            (
                ": ".join(filter(None, (profile.piece, "backward" * profile.is_backward, name))),
                str(graph),
            )
            for profile in self.profiles
            for name, graph in profile.stages
        ]

    @property
    def code(self) -> str:
        """What the back end generated: its kernels, HLO or Triton source."""
        distinct = dict.fromkeys(x.executable for x in self.profiles)  # Equal layers share theirs.
        return "\n\n".join(filter(None, (x.listing() for x in distinct)))
