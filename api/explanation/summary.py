"""All that `ws.explain` knows, apart from how it is shown."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from . import timing
from .profile import Profile


@dataclass(frozen=True, repr=False)
class Summary:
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
    profiles: Sequence[Profile]
    """That of the graph, and then that of its backward pass."""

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
            (f"backward: {name}" if index else name, str(graph))
            for index, profile in enumerate(self.profiles)
            for name, graph in profile.stages
        ]

    @property
    def code(self) -> str:
        """What the back end generated: its kernels, HLO or Triton source."""
        return "\n\n".join(filter(None, (x.executable.listing() for x in self.profiles)))
