"""Gives each temporary a place, reusing memory as soon as its last reader has run."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Sequence

from ....ir.types import round_up
from ..kernels import Buffer, Place, Space, Target
from .bodies import Body


def plan_memory(bodies: Sequence[Body], times: Sequence[int], target: Target) -> int:
    """Returns the size of the scratch block. Bodies with equal `times` may run at once."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    uses_at: Counter[tuple[Buffer, int]] = Counter()
    for time, body in zip(times, bodies, strict=True):
        for buffer in body.buffers:
            first.setdefault(buffer, time)
            last[buffer] = time
            uses_at[buffer, time] += 1

    raising = (time for time, body in zip(times, bodies, strict=True) if body.main.may_raise)
    last_to_raise = max(raising, default=-1)
    writers = Counter(buffer for body in bodies for buffer in body.written)
    # These outlast the call, so nothing may overwrite them.
    fixed = {buffer for body in bodies if body.group.is_fixed for buffer in body.written}
    successor: dict[Buffer, Buffer] = {}
    for time, body in zip(times, bodies, strict=True):
        for new, candidates in body.overwritable():
            if writers[new] > 1 or new.replaces is not None:
                continue
            for old in (x for x in candidates if body.group.is_fixed or x not in fixed):
                is_last_use = last[old] == time and uses_at[old, time] == 1
                # `old` takes the place of `new`, so it must not write state while a step may raise.
                is_too_early = new.is_state and first[old] <= last_to_raise
                if is_last_use and not is_too_early and old.place is None and old not in successor:
                    successor[old], first[new] = new, first[old]
                    break

    starting, ending = defaultdict(list), defaultdict(list)
    for buffer in first:
        if buffer.place is None and buffer not in successor:
            starting[first[buffer]].append(buffer)
            ending[last[buffer]].append(buffer)
    heap = _Heap(target.alignment, target.page_bytes)
    for time in dict.fromkeys(times):
        for buffer in sorted(starting[time], key=lambda buffer: -buffer.nbytes):
            buffer.place = Place(Space.SCRATCH, 0, heap.take(buffer.nbytes))
        for buffer in ending[time]:
            assert buffer.place is not None
            heap.give_back(buffer.place.offset, buffer.nbytes)
    for old, new in reversed(successor.items()):
        old.place = new.place
    return heap.size


class _Heap:
    def __init__(self, alignment: int, page_bytes: int | None) -> None:
        self.size, self._alignment, self._page_bytes = 0, alignment, page_bytes
        self._holes: list[tuple[int, int]] = []
        """Starts and ends, in order."""

    def _rounded(self, nbytes: int) -> int:
        return round_up(max(nbytes, 1), self._alignment)

    def _starts_page(self, offset: int) -> bool:
        return self._page_bytes is not None and offset % self._page_bytes == 0

    def take(self, nbytes: int) -> int:
        nbytes, holes = self._rounded(nbytes), self._holes
        fits = [(end - start, i) for i, (start, end) in enumerate(holes) if end - start >= nbytes]
        if not fits:
            start = holes.pop()[0] if holes and holes[-1][1] == self.size else self.size
            edge = round_up(start, self._page_bytes or 1)
            if start < edge < start + nbytes:
                holes.append((start, edge))
                start = edge
            self.size = start + nbytes
            return start
        best = min(fits)[1]
        start, end = holes[best]
        holes[best : best + 1] = [(start + nbytes, end)] if end - start > nbytes else []
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        end, holes = start + self._rounded(nbytes), self._holes
        at = bisect.bisect(holes, (start, end))
        if at < len(holes) and holes[at][0] == end and not self._starts_page(end):
            end = holes.pop(at)[1]
        if at and holes[at - 1][1] == start and not self._starts_page(start):
            at -= 1
            start = holes.pop(at)[0]
        holes.insert(at, (start, end))
