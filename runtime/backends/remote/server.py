"""The server: it admits clients, and gives each a thread that relays to a worker process."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import ssl
import threading
import time

from websockets.frames import CloseCode

from ....ir.errors import DeviceError
from . import handshake, messages
from .endpoint import Address
from .limits import Limits
from .link import Link, LinkError
from .messages import PIECE_BYTES, Message
from .relay import Relay, WorkerProcess

logger = logging.getLogger("wholestep.serve")
_VANISHED_SECONDS = 60
"""A client whose machine does not answer for this long is gone."""
_CLOSING_SECONDS = 1
_SPARE_CONNECTIONS = 256
"""How many may be open besides the sessions: those that are being admitted, or closed."""


def listener(address: Address, tls: ssl.SSLContext | None) -> socket.socket:
    """Refuses to listen beyond loopback without TLS."""
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise DeviceError(f"cannot listen on {address}: {error}. Give another --host.") from None
    family, *_, place = found[0]
    if tls is None and not Address(str(place[0]), 0).is_loopback:
        raise DeviceError(
            f"{address.host} is not a loopback address, and beyond loopback the server needs TLS. "
            "Give --certificate and --key, or leave --host out and use an SSH tunnel."
        )
    listening = socket.create_server(place, family=family)
    # Connections inherit these. The client's kernel answers, so one that is only paused stays.
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 10),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_USER_TIMEOUT, _VANISHED_SECONDS * 1000),
        (socket.TCP_NODELAY, 1),
    ):
        listening.setsockopt(socket.IPPROTO_TCP, option, value)
    return listening


class Server:
    def __init__(
        self, device: str, limits: Limits, authorization: str, tls: ssl.SSLContext | None
    ) -> None:
        self._device, self._limits = device, limits
        self._authorization, self._tls = authorization, tls
        self._sessions = threading.Semaphore(limits.max_clients)
        self._stop = os.eventfd(0)

    def try_a_worker(self) -> None:
        """Reports a device that cannot start, which each client would otherwise find out."""
        with WorkerProcess(self._device, self._limits) as worker:
            try:
                worker.send(b"".join(messages.pieces(Message({"do": "greet"}))))
                problem = messages.read(worker.fill).header.get("error")
            except LinkError as error:
                problem = f"{error}."
        if problem:
            raise DeviceError(f"cannot serve '{self._device}': {problem}")

    def run(self, listening: socket.socket) -> None:
        """Serves until KeyboardInterrupt."""
        threads: list[threading.Thread] = []
        with contextlib.suppress(KeyboardInterrupt):
            while True:
                try:
                    connection, peer = listening.accept()
                except OSError as error:  # Such as too many open files, which may pass.
                    logger.warning("cannot accept a connection: %s", error)
                    time.sleep(_CLOSING_SECONDS)
                    continue
                threads = list(filter(threading.Thread.is_alive, threads))
                if len(threads) >= self._limits.max_clients + _SPARE_CONNECTIONS:
                    connection.close()
                    continue
                arguments = connection, Address(*peer[:2])
                thread = threading.Thread(target=self._serve, args=arguments, daemon=True)
                thread.start()
                threads.append(thread)
        os.eventfd_write(self._stop, 1)
        deadline = time.monotonic() + 2 * _CLOSING_SECONDS
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _serve(self, connection: socket.socket, peer: Address) -> None:
        try:
            if self._tls is not None:
                connection = self._tls.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
            link = handshake.accept(connection, self._authorization)
        except OSError as error:
            logger.info("%s: refused: %s", peer, error)
        else:
            why = self._session(link, peer)
            logger.info("%s: %s", peer, why)
            with contextlib.suppress(OSError):
                link.require_open()
                link.protocol.send_close(CloseCode.POLICY_VIOLATION, why)
                connection.settimeout(_CLOSING_SECONDS)
                connection.sendall(b"".join(link.protocol.data_to_send()))
        finally:
            _close(connection)

    def _session(self, link: Link, peer: Address) -> str:
        """Returns why it has ended, in few enough words for a WebSocket's closing frame."""
        limits = self._limits
        if not self._sessions.acquire(blocking=False):
            return f"the server is at its limit of {limits.max_clients} clients (--max-clients)"
        try:
            with WorkerProcess(self._device, limits) as worker:
                logger.info("%s: connected, worker %d", peer, worker.process.pid)
                return Relay(link, worker, self._stop).run()
        except OSError as error:
            return f"the server cannot run a worker ({error.strerror})"
        finally:
            self._sessions.release()


def _close(connection: socket.socket) -> None:
    """Reads on for a moment. Closing with bytes unread is a reset, which may lose our last ones."""
    deadline = time.monotonic() + _CLOSING_SECONDS
    with connection, contextlib.suppress(OSError):
        connection.settimeout(_CLOSING_SECONDS)
        connection.shutdown(socket.SHUT_WR)
        while connection.recv(PIECE_BYTES) and time.monotonic() < deadline:
            pass
