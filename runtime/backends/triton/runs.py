"""Splits a program's calls wherever the host has something to do. Each part is one recording."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple

from ....lowering.fusion.kernels import Slot
from ....lowering.triton.program import (
    EARLY_STATUS,
    Call,
    KernelCall,
    LibraryCall,
    Repeat,
    with_bodies,
)
from .machine import Action


class Run(NamedTuple):
    calls: Sequence[Call]
    is_recordable: bool
    needs_early_checks: bool
    """Whether it may start only once the host knows that they have passed."""
    status: Slot | None
    """The outcome of checks that is complete at its end."""
    replay: Action | None = None
    """Replays the calls as a CUDA graph. None if they are issued one by one."""
    writes_state: bool = False


def may_wait(call: Call) -> bool:
    """Whether it may wait for the GPU, or decide on the host what to launch."""
    if isinstance(call, Repeat):
        return not isinstance(call.trips, int) or any(map(may_wait, call.calls))
    return not isinstance(call, KernelCall) and call.is_host_call


def _is_recordable(call: Call) -> bool:
    moves = any(isinstance(x, LibraryCall) and x.moves for x in with_bodies([call]))
    return not (moves or may_wait(call))


def runs_of(calls: Sequence[Call], has_updates: bool, awaited: Container[Slot]) -> list[Run]:
    """`awaited` has the statuses that the host has to know."""
    written = ((x[:2], end) for end, call in enumerate(calls, 1) for x in call.written)
    ends = {slot: end for slot, end in written if slot in awaited}
    statuses = {end: slot for slot, end in ends.items()}
    # After a failed check, kernels that write state are skipped. Any other kernel copes with what
    # they leave unwritten, but PyTorch's may assert, and a custom op may have effects of its own.
    unchecked = range(ends.get(EARLY_STATUS, len(calls)), len(calls) * has_updates)
    checked_from = next((number for number in unchecked if may_wait(calls[number])), None)
    recordable = [*map(_is_recordable, calls)]
    cuts = {n for n in range(1, len(calls)) if recordable[n - 1] != recordable[n]}
    cuts |= {0, len(calls), checked_from or 0, *statuses}
    return [
        Run(calls[start:end], recordable[start], start == checked_from, statuses.get(end))
        for start, end in itertools.pairwise(sorted(cuts))
    ]
