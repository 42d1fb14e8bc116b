"""One session on the server: a worker process, and the messages between it and its client.

Only the length of a message is read, and one piece is held at a time. So nothing that a client
sends is parsed in the server's own process, or can fill its memory.
"""

from __future__ import annotations

import os
import select
import socket
import subprocess
import sys
import time

from .endpoint import TOKEN_VARIABLE
from .limits import Limits
from .link import Link, LinkError
from .messages import HEARTBEAT_SECONDS, LENGTH, PIECE_BYTES


class WorkerProcess:
    """A context manager, at whose end the worker is killed. It also dies with this thread."""

    def __init__(self, device: str, limits: Limits) -> None:
        self.socket, theirs = socket.socketpair()
        self.limits, arguments = limits, map(str, [os.getpid(), device, *limits])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", *arguments],
                stdin=theirs.fileno(),
                stdout=sys.stderr,
                env={name: x for name, x in os.environ.items() if name != TOKEN_VARIABLE},
                process_group=0,  # Ctrl-C in the terminal is for the server.
            )

    def __enter__(self) -> WorkerProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.socket.close()

    def send(self, data: bytes | bytearray | memoryview) -> None:
        try:
            self.socket.sendall(data)
        except ConnectionError:
            raise self.ended() from None

    def fill(self, room: memoryview) -> None:
        try:
            while len(room) and (count := self.socket.recv_into(room)):
                room = room[count:]
        except ConnectionError:
            pass
        if len(room):
            raise self.ended()

    def ended(self) -> LinkError:
        """Why its socket has closed."""
        self.process.kill()  # This does not change the status of one that is already exiting.
        status = self.process.wait()
        how = f"signal {-status}" if status < 0 else f"status {status}"
        return LinkError(f"its worker ended with {how}, perhaps at {self.limits.memory}")


class Relay:
    def __init__(self, client: Link, worker: WorkerProcess, stop: int) -> None:
        """`stop` is a file descriptor that becomes readable when the server is stopping."""
        self._client, self._worker, self._stop = client, worker, stop
        self._buffer = memoryview(bytearray(PIECE_BYTES))
        self._idle, self._busy = select.poll(), select.poll()
        for poll, from_client in ((self._idle, select.POLLIN), (self._busy, select.POLLRDHUP)):
            poll.register(client.socket, from_client)
            poll.register(worker.socket, select.POLLIN)
            poll.register(stop, select.POLLIN)
        self._next_beat = 0.0

    def run(self) -> str:
        """Returns why the session has ended."""
        try:
            while True:
                self._wait_for_request()
                self._pass_request()
                self._wait_for_reply()
                self._pass_reply()
        except LinkError as error:
            return str(error)

    def _ready(self, poll: select.poll, seconds: float | None) -> dict[int, int]:
        ready = dict(poll.poll(seconds and seconds * 1000))
        if self._stop in ready:
            raise LinkError("the server was stopped")
        return ready

    def _wait_for_request(self) -> None:
        while not self._client.received:
            self._client.require_open()
            if self._worker.socket.fileno() in self._ready(self._idle, None):
                raise self._worker.ended()
            self._client.receive()
        self._next_beat = time.monotonic() + HEARTBEAT_SECONDS

    def _pass_request(self) -> None:
        piece = self._client.next_piece()
        left = LENGTH.size + LENGTH.unpack_from(piece)[0] if len(piece) >= LENGTH.size else -1
        while (left := left - len(piece)) >= 0:
            self._worker.send(piece)
            if not left:
                return
            self._beat()  # The client may have written all of it long ago, and be waiting.
            piece = self._client.next_piece()
        raise LinkError("a message does not have the length that it states")

    def _wait_for_reply(self) -> None:
        seconds = self._worker.limits.max_seconds
        deadline = time.monotonic() + seconds
        while not (ready := self._ready(self._busy, HEARTBEAT_SECONDS)):
            if time.monotonic() > deadline:
                raise LinkError(
                    f"a request took longer than the limit of {seconds} s (--max-seconds)"
                )
            self._beat()
        if self._client.socket.fileno() in ready:
            raise LinkError("the connection was closed")

    def _pass_reply(self) -> None:
        buffer, start = self._buffer, LENGTH.size
        self._worker.fill(buffer[:start])
        left = start + LENGTH.unpack_from(buffer)[0]
        while size := min(left, PIECE_BYTES):
            self._worker.fill(buffer[start:size])
            self._client.send(buffer[:size])
            start, left = 0, left - size

    def _beat(self) -> None:
        """Never waits, or a client that does not read could hold off the limit on time."""
        if (now := time.monotonic()) >= self._next_beat and self._client.writable.poll(0):
            self._next_beat = now + HEARTBEAT_SECONDS
            self._client.require_open()
            self._client.protocol.send_pong(b"")
            self._client.flush()
