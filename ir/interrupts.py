"""Holds signal handlers back while a step's effects are half made.

Any handler may raise, as Ctrl-C's does and as one for SIGTERM does with `sys.exit`, or may save a
checkpoint. Python runs them on the main thread only, between any two of its instructions.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds microseconds of enum lookups.
from threading import get_ident
from types import CodeType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_getsignal, _set_handler = _signal.getsignal, _signal.signal
_last_found: tuple[list[Any], dict[int, Any]] = [], {}
"""The handler of each signal, and by number those that are written in Python."""
_innermost: Uninterrupted | None = None
"""The block that the main thread is in."""


class Uninterrupted:
    """A context manager. The handlers of the signals that arrive in the block run at its end."""

    __slots__ = ("_error", "_handlers", "_is_open", "_outer", "_pending", "_thread")

    def __enter__(self) -> None:
        global _innermost, _last_found
        found, (last, handlers) = [*map(_getsignal, _SIGNALS)], _last_found
        if found != last:
            handlers = {n: x for n, x in zip(_SIGNALS, found, strict=True) if callable(x)}
            _last_found = found, handlers
        self._pending: dict[int, Any] = {}
        self._error: BaseException | None = None
        self._handlers, self._is_open, self._outer = handlers, True, _innermost
        try:
            for number in handlers:
                _set_handler(number, self._hold)
            if handlers:
                self._thread, _innermost = get_ident(), self
        except BaseException as error:
            if type(error) is ValueError and "main thread" in str(error):
                self._handlers = {}
            else:
                self.__exit__()
                raise

    def _hold(self, number: int, frame: Any) -> None:
        if self._is_open:
            self._pending[number] = frame
        else:  # Another handler has raised before this one was put back.
            _set_handler(number, self._handlers[number])
            self._handlers[number](number, frame)

    def deliver(self) -> None:
        """Runs the handlers that have been held so far, each even if an earlier one raises."""
        if self._pending:
            number = next(iter(self._pending))
            try:
                self._handlers[number](number, self._pending.pop(number))
            finally:
                self.deliver()

    def __exit__(self, *_: object) -> None:
        global _innermost
        if self._handlers:
            try:
                _innermost = self._outer
                for number, handler in self._handlers.items():
                    if _getsignal(number) == self._hold:  # Or else the block has set its own.
                        _set_handler(number, handler)
            finally:
                self._is_open = False
                if self._pending:
                    self.deliver()
            if self._error is not None:
                raise self._error


class Abandoned(BaseException):
    """Carries a handler's error to the end of an `Abandonable` block, past `except Exception`."""


class Abandonable(Uninterrupted):
    """Handlers run at once, and the block ends with the error of one that raises.

    Otherwise a handler's TimeoutError would be taken for a failure of the work that it has struck:
    for a step that cannot be captured, a stale entry in the cache, or a malformed file.
    """

    __slots__ = ()

    def _hold(self, number: int, frame: Any) -> None:
        is_repeated = number in self._pending
        super()._hold(number, frame)
        if is_repeated or frame is None or self._may_run_in(frame.f_code):
            self.deliver()

    def _may_run_in(self, code: CodeType) -> bool:
        """Elsewhere a signal is held until `deliver`, or until it comes again."""
        return code is not Uninterrupted.__exit__.__code__

    def deliver(self) -> None:
        try:
            super().deliver()
        except BaseException as error:
            self._error = self._error or error
            if self._is_open and isinstance(error, Exception):
                raise Abandoned(repr(error)) from None
            raise


def _own_block() -> Uninterrupted | None:
    block = _innermost
    return block if block is not None and block._thread == get_ident() else None


def deliver_held() -> None:
    """Runs the held handlers now. It is for a loop that may never end, and has written nothing."""
    block = _own_block()
    while block is not None:
        block.deliver()
        if block._error is not None:
            raise block._error
        block = block._outer


def raise_when_whole(error: BaseException) -> None:
    """Raises a handler's error at the end of the block, or now if this thread is in none."""
    if (block := _own_block()) is None:
        raise error
    block._error = block._error or error
