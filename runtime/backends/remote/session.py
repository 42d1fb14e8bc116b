"""One connection to a server, and so one worker process there with all that it holds."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ....ir.errors import DeviceError, OutOfMemoryError, StateLostError, UnsupportedOpError
from ....ir.interrupts import Uninterrupted
from ....ir.program.file_form.text import expect
from ....ir.types import Array, TensorType
from . import messages
from .endpoint import Endpoint
from .handshake import connect
from .link import LinkError
from .messages import Message

_FORWARDED = {kind.__name__: kind for kind in (UnsupportedOpError, OutOfMemoryError)}
_sessions: weakref.WeakSet[Session] = weakref.WeakSet()
_shared: weakref.WeakValueDictionary[Endpoint, Session] = weakref.WeakValueDictionary()


class Session:
    """It ends when nothing refers to it, and the server then frees all that it held."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.address = endpoint.address
        self.holds_state = False
        """Whether the server has the only copy of some state, which ends with the session."""
        self.names = map(str, itertools.count())
        self.dropped: collections.deque[str] = collections.deque()
        """What the server may free. It is told before the next request."""
        self._lock, self._why_ended = threading.Lock(), ""
        try:
            self._link = connect(endpoint)
        except LinkError as error:
            raise DeviceError(f"cannot connect to the server at {self.address}: {error}.") from None
        weakref.finalize(self, self._link.close).atexit = False  # An exit handler may still save.
        _sessions.add(self)
        self.device: str = self.request({"do": "greet"}).header["device"]
        """The name of the server's device."""

    def is_open(self) -> bool:
        """As far as is known without asking the server."""
        if not self._why_ended:
            with self._lock:
                try:
                    self._link.check()
                except LinkError as error:
                    self.end(str(error))
        return not self._why_ended

    def end(self, why: str) -> None:
        self._why_ended = self._why_ended or why
        self._link.close()

    def require_open(self) -> None:
        if self._why_ended:
            raise self._ended()

    def request(
        self,
        header: Mapping[str, Any],
        arrays: Sequence[Array] = (),
        gives: Sequence[TensorType] = (),
        head: bytes = b"",
    ) -> Message:
        """Sends that message, and gives the whole reply, whose arrays have the types `gives`."""
        self.require_open()
        # An interrupted exchange ends the session, so Ctrl-C waits where that would lose state.
        with Uninterrupted() if self.holds_state else contextlib.nullcontext(), self._lock:
            self.require_open()
            try:
                if self.dropped:
                    dropped = [self.dropped.popleft() for _ in range(len(self.dropped))]
                    self._exchange(Message({"do": "drop", "names": dropped}), ())
                reply = self._exchange(Message(header, arrays, head), gives)
            except LinkError as error:
                self.end(str(error))
                raise self._ended() from None
            except BaseException as error:
                self.end(f"a request was cut off by {error!r}")
                raise
        if "error" in reply.header:
            raise self._refusal(reply.header)
        return reply

    def _exchange(self, request: Message, gives: Sequence[TensorType]) -> Message:
        for piece in messages.pieces(request):
            self._link.send(piece)
        try:
            reply = messages.read(self._link.fill)
            fits = "error" in reply.header or [*map(messages.type_of, reply.arrays)] == [*gives]
            expect(fits, "its tensors are not those that were asked for")
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise LinkError(f"its reply is malformed ({error})") from None
        return reply

    def _refusal(self, header: Mapping[str, Any]) -> Exception:
        if header.get("kind") == StateLostError.__name__:
            self.end(str(header["error"]))
            return self._ended()
        kind = _FORWARDED.get(header.get("kind", ""), DeviceError)
        return kind(f"the server at {self.address} refused: {header['error']}")

    def _ended(self) -> DeviceError:
        ended = f"the session with the server at {self.address} has ended: {self._why_ended}."
        if self.holds_state:
            return StateLostError(
                f"{ended} The program's state was there, and is lost. Load it again from the last "
                "file that was saved."
            )
        return DeviceError(f"{ended} No state was changed, and trying again makes a new session.")


class Handle:
    """The name of a program or a tensor on the server, which keeps it while this lives."""

    def __init__(self, session: Session) -> None:
        self.session, self.name = session, next(session.names)

    def __del__(self) -> None:
        self.session.dropped.append(self.name)


def shared_session(endpoint: Endpoint) -> Session:
    """The one that all of this process's compiled functions use, so that they share weights."""
    session = _shared.get(endpoint)
    if session is None or not session.is_open():
        session = _shared[endpoint] = Session(endpoint)
    return session


def _leave_to_parent() -> None:
    """A child must not speak on its parent's connections, or keep them open after it is gone."""
    for session in _sessions:
        session.end("it belongs to the process that this one was forked from")


os.register_at_fork(after_in_child=_leave_to_parent)
