"""Runs code that has no state on any number of threads at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ...ir.errors import StateLostError
from ...ir.program.environment import Run


class Bindings:
    """Bound code has buffers of its own, so each run that is under way takes its own binding."""

    def __init__(self, bind: Callable[[], Run]) -> None:
        self._bind, self._idle = bind, list[Run]()

    def run(self, arguments: Sequence[Any], numbers: Sequence[float]) -> list[Any]:
        try:
            run = self._idle.pop()
        except IndexError:
            run = self._bind()
        try:
            results = run(arguments, numbers)
        except StateLostError as error:  # Only its own buffers are lost, and it is not used again.
            raise (error.__cause__ or error) from None
        self._idle.append(run)
        return results
