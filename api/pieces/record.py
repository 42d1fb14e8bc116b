"""What one call in pieces has run, and the share of its FLOPs that was compiled."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ..compilation import Compilation
from ..runtime.call.caller import Caller
from ..splits import Split

_MOST_COUNTS = 16


class Record:
    __slots__ = ("ran", "splits", "was_timed")

    def __init__(self, split: Split) -> None:
        self.ran: dict[Caller, Compilation] = {}
        """The variants that ran, in the order of their first runs."""
        self.splits = {split: None}
        self.was_timed = False

    def absorb(self, inner: Record) -> None:
        self.ran |= inner.ran
        self.splits |= inner.splits

    def path(self) -> Hashable:
        """Equal for calls that ran the same pieces."""
        return frozenset(self.ran.values())

    def graph_flops(self) -> int:
        return sum(caller.executable.flops for caller in self.ran)


class _Count(NamedTuple):
    compiled: int
    eager: int
    graph_flops: int


class Shares:
    """Counting eager's FLOPs slows each op, so one call is counted for each set of pieces."""

    def __init__(self) -> None:
        self.is_wanted = True
        """Whether to count the next call."""
        self._counts: dict[Hashable, _Count] = {}
        self._latest: _Count | None = None
        self._counts_left = _MOST_COUNTS

    def counted(self, record: Record, compiled: int, eager: int) -> None:
        self._counts_left -= 1
        self._latest = self._counts[record.path()] = _Count(compiled, eager, record.graph_flops())
        self.is_wanted = False

    def uncounted(self, record: Record) -> None:
        if self._counts_left > 0 and record.ran and not record.was_timed:
            self.is_wanted = record.path() not in self._counts

    def share_of(self, record: Record) -> float:
        if not record.ran:
            return 0.0
        if (count := self._counts.get(record.path())) is not None:
            total = count.compiled + count.eager
            return count.compiled / total if total else 1.0
        # Its pieces are new. Taken to be the same work as before, split in another way.
        count, now = self._latest or _Count(0, 0, 0), record.graph_flops()
        compiled = count.compiled * now / count.graph_flops if count.graph_flops else now
        return min(1.0, compiled / max(1, count.compiled + count.eager))
