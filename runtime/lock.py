"""Keeps a call whole: against other threads, and against Ctrl-C."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds of enum lookups.
import os
import threading
from typing import Any

call_lock = threading.RLock()
"""One for the process: programs share state, scratch memory and threads."""

# The child has none of the threads that may have held it. `logging` does the same for its lock.
os.register_at_fork(after_in_child=call_lock._at_fork_reinit)  # type: ignore[attr-defined]


class Uninterrupted(list[Any]):
    """A context manager that holds the interrupts which arrive within it until it ends."""

    _handler: Any = None

    def __enter__(self) -> None:
        if callable(_signal.getsignal(_signal.SIGINT)):
            try:
                self._handler = _signal.signal(_signal.SIGINT, lambda *x: self.append(x))
            except ValueError:  # Not the main thread, which alone is interrupted.
                return

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self:
                self._handler(*self[0])
