"""A WebSocket for either side, whose methods wait on the calling thread.

It uses the `websockets` protocol without that package's own I/O. The client's background threads
would not survive a fork, and the server's event loop would add half a millisecond to each call.
"""

from __future__ import annotations

import collections
import select
import socket
import ssl
from collections.abc import Callable
from typing import Any

from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import OPEN, Protocol

from .messages import HEARTBEAT_SECONDS, PIECE_BYTES


class LinkError(ConnectionError):
    """Says why the link cannot be used, as a clause."""


class Link:
    def __init__(self, connection: socket.socket, protocol: Protocol, timeout: float) -> None:
        """`timeout` is the seconds for which the other side may be silent when it is waited for."""
        self.socket, self.protocol, self._timeout = connection, protocol, timeout
        self.received: collections.deque[memoryview] = collections.deque()
        """The pieces that have come and have not been taken."""
        self._buffer = memoryview(bytearray(PIECE_BYTES))
        connection.setblocking(False)
        self._readable, self.writable = select.poll(), select.poll()
        self._readable.register(connection, select.POLLIN)
        self.writable.register(connection, select.POLLOUT)

    def send(self, piece: bytes | bytearray | memoryview) -> None:
        self.require_open()
        self.protocol.send_binary(piece)
        self.flush()

    def next_piece(self) -> memoryview:
        while not self.received:
            self.require_open()
            self.receive()
        return self.received.popleft()

    def fill(self, room: memoryview) -> None:
        while len(room):
            data = self.next_piece()
            if len(data) > len(room):
                self.received.appendleft(data[len(room) :])
                data = data[: len(room)]
            room[: len(data)] = data
            room = room[len(data) :]

    def check(self) -> None:
        """Raises if the other side has closed the link. It does not wait."""
        while self.protocol.state is OPEN and self._readable.poll(0):
            self.receive()
        self.require_open()

    def close(self) -> None:
        """Sends nothing, so a forked child can close its copy and leave the parent's open."""
        self.socket.close()

    def require_open(self) -> None:
        if self.protocol.state is not OPEN:
            closing = self.protocol.close_rcvd
            raise LinkError((closing and closing.reason) or "the connection was closed")

    def receive(self) -> None:
        """Waits for some bytes, which need not complete a piece."""
        protocol = self.protocol
        if count := self._patiently(self.socket.recv_into, self._buffer, self._readable):
            protocol.receive_data(self._buffer[:count].tobytes())
        else:
            protocol.receive_eof()
        for event in protocol.events_received():
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self.received.append(memoryview(event.data))
        if protocol.state is OPEN:
            self.flush()  # The answers to any pings.

    def flush(self) -> None:
        for written in self.protocol.data_to_send():
            data = memoryview(written)
            while len(data):
                data = data[self._patiently(self.socket.send, data, self.writable) :]

    def _patiently(
        self, transfer: Callable[[Any], int], data: memoryview, ready: select.poll
    ) -> int:
        """Counts short waits, so that time for which this process was suspended is not silence."""
        silence = 0.0
        while silence < self._timeout:
            try:
                return transfer(data)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                pass
            except OSError as error:
                raise LinkError(f"the connection broke ({error.strerror or error})") from None
            if not ready.poll(HEARTBEAT_SECONDS * 1000):
                silence += HEARTBEAT_SECONDS
        raise LinkError(f"it gave no sign of life for {self._timeout:g} s")
