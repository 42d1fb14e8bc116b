"""Lets a signal's handler end a `while` loop in generated code, with the state as it was."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ....ir.interrupts import Uninterrupted, deliver_held
from ....lowering.cpu.emit.scheduler import Call


class Poller:
    """The loops of a call come back to this now and then. No state is written until they end."""

    def __init__(self, words: Any) -> None:
        errors: list[BaseException] = []

        def poll() -> None:
            try:
                deliver_held()
            except BaseException as error:
                errors.append(error)
                words[Call.STOPPED] = 1

        self._words, self._errors, self._callback = words, errors, ctypes.CFUNCTYPE(None)(poll)
        words[Call.POLL] = ctypes.cast(self._callback, ctypes.c_void_p).value

    def run(self, native: Callable[[], None]) -> None:
        self._words[Call.STOPPED] = 0
        # ctypes would swallow the error of a handler that ran on the way into `poll`.
        with Uninterrupted():
            native()
            if self._errors:
                raise self._errors.pop()
