"""Delivers Ctrl-C during a capture only where that is safe."""

from __future__ import annotations

from typing import Any

from ...ir.interrupts import Uninterrupted
from ..frames import Owner, owner_of


class InterruptedBetweenOps(Uninterrupted):
    """Holds Ctrl-C until the next op, unless it lands in the user's code or is pressed twice.

    Elsewhere it could strike while torch's dispatch modes are half switched.
    """

    __slots__ = ()

    def _hold(self, *arguments: Any) -> None:
        is_repeated, self._pending = bool(self._pending), arguments
        frame = arguments[1]
        if is_repeated or frame is None or owner_of(frame.f_code.co_filename) is Owner.USER:
            self.deliver()

    def deliver(self) -> None:
        pending, self._pending = self._pending, ()
        if pending:
            self._handler(*pending)
