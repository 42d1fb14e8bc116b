"""Holds Ctrl-C back while a step's effects are half made."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds of enum lookups.
from typing import Any


class Uninterrupted:
    """A context manager. Python runs signal handlers on the main thread only."""

    __slots__ = ("_handler", "_pending")

    def __enter__(self) -> None:
        self._pending: tuple[Any, ...] = ()
        self._handler: Any = _signal.getsignal(_signal.SIGINT)
        if callable(self._handler):
            try:
                _signal.signal(_signal.SIGINT, self._hold)
            except ValueError:  # Not the main thread.
                self._handler = None

    def _hold(self, *arguments: Any) -> None:
        self._pending = arguments

    def __exit__(self, *_: object) -> None:
        if callable(self._handler):
            _signal.signal(_signal.SIGINT, self._handler)
            if self._pending:
                self._handler(*self._pending)
