"""Learns whether a step would catch the error of an op that comes after a collective.

A call that has sent cannot be made again in Python, so this has to be known before it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from .capture.binding.captured import CapturedGraph
from .capture.frames import handlers_within
from .capture.function import capture_call
from .capture.recording.recorder import Probe

WouldCatch = Callable[[], bool]
"""Is asked by an op that may fail, while that op is being recorded."""


class Handlers:
    """An op is known by the `try` and `with` blocks around it. Each such nest is tried once."""

    def __init__(self) -> None:
        self._catches: dict[Hashable, bool] = {(): False}

    def capture(
        self, record: Callable[[WouldCatch], CapturedGraph], probe: Callable[[WouldCatch], object]
    ) -> CapturedGraph:
        """Both capture the step. What `probe` captures is thrown away."""
        while True:
            new: dict[Hashable, None] = {}

            def as_far_as_known(new: dict[Hashable, None] = new) -> bool:
                if (blocks := _blocks()) not in self._catches:
                    new[blocks] = None
                return self._catches.get(blocks, False)

            captured = record(as_far_as_known)
            self._catches |= {blocks: _is_caught(blocks, probe) for blocks in new}
            if not any(map(self._catches.get, new)):
                return captured


def _blocks() -> Hashable:
    return handlers_within(capture_call.__code__)


def _is_caught(blocks: Hashable, capture: Callable[[WouldCatch], object]) -> bool:
    probe = Probe(None)

    def fail_there() -> bool:
        if _blocks() == blocks:
            raise probe
        return False

    try:
        capture(fail_there)
    except Exception as error:  # A handler may be refused, or raise an error of its own.
        return error is not probe
    return True
