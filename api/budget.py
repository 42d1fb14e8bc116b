"""When a function is worth capturing again, and when it is better run in pieces."""

from __future__ import annotations

import collections
from typing import NamedTuple

from .ir.program.guards import Guard
from .splits import Split

_CAPTURES_FOR_SHAPES, _CAPTURES_OF_A_PIECE, _CAPTURES_FOR_STATE = 32, 8, 10
_CALLS_PER_FURTHER_CAPTURE = 200
_REFUSALS_PER_CAUSE, _REFUSALS = 3, 12
_FIRST_LATE_RETRY = 100
SETTLED_AFTER, _CALLS_PER_REVIEW = 64, 32
_WASTED_RUNS, _WINDOW = 8, 100


class Refusal(NamedTuple):
    split: Split
    structure: object
    """That of the call that was refused."""
    reads: Guard | None
    """What the capture had read by then. None if data or a counter has played a part too."""


class Budget:
    def __init__(self, is_piece: bool) -> None:
        self.calls = 0
        self.refusal: Refusal | None = None
        self._for_shapes = _CAPTURES_OF_A_PIECE if is_piece else _CAPTURES_FOR_SHAPES
        self._captures = {True: 0, False: 0}
        """By whether they were for new shapes."""
        self._refusals: collections.Counter[str] = collections.Counter()
        self._late_retry = _FIRST_LATE_RETRY
        self._window_start = 0, 0
        self._latest: Split | None = None
        self._in_a_row = 0

    def take_settled(self) -> Split | None:
        """After many refusals in a row, only some calls ask whether their cause has gone."""
        if self._in_a_row < SETTLED_AFTER or not self.calls % _CALLS_PER_REVIEW:
            return None
        self.calls += 1
        return self._latest

    def split_for(self, cause: str, structure: object, is_new_shape: bool) -> Split | None:
        """Why not to capture a call that no variant fits, for this cause. None to go ahead."""
        self._latest = self._split_for(cause, structure, is_new_shape)
        self._in_a_row = 0 if self._latest is None else self._in_a_row + 1
        return self._latest

    def _split_for(self, cause: str, structure: object, is_new_shape: bool) -> Split | None:
        if (refusal := self.refusal) is not None:
            is_spent = self._refusals[cause] >= _REFUSALS_PER_CAUSE
            is_spent |= self._refusals.total() >= _REFUSALS
            if is_spent and self.calls < self._late_retry:
                return refusal.split
            if is_spent:  # What kept the step in pieces may have been only a warm-up.
                self._late_retry = self.calls * 10
            is_alike = refusal.reads is not None and structure == refusal.structure
            if is_alike and refusal.reads.violation(()) is None:  # type: ignore[union-attr]
                return refusal.split
        if self.allows(is_new_shape):
            return None
        remedy = "Keep what changes in a tensor, or leave it out of the step."
        if is_new_shape:
            remedy = "Pad the inputs to a few shapes."
        return Split(f"it keeps being captured, now because {cause}. {remedy}", None)

    def allows(self, is_new_shape: bool) -> bool:
        limit = self._for_shapes if is_new_shape else _CAPTURES_FOR_STATE
        return self._captures[is_new_shape] < limit + self.calls // _CALLS_PER_FURTHER_CAPTURE

    def note_capture(self, is_new_shape: bool) -> None:
        self._captures[is_new_shape] += 1

    def note_refusal(self, cause: str, refusal: Refusal) -> None:
        self._refusals[cause] += 1
        self.refusal = refusal

    def is_wasteful(self, wasted: int) -> bool:
        """Whether too many runs, of `wasted` so far, have ended in a branch that was not taken."""
        calls, before = self.calls - self._window_start[0], self._window_start[1]
        if calls > _WINDOW:
            self._window_start = self.calls, wasted
        return wasted - before > _WASTED_RUNS + calls // 4
