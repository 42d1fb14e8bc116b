"""The server: it admits clients, and relays each one's messages to a worker process of its own.

It reads only the length of a message and holds a few pieces at a time, so nothing that a client
sends is parsed in this process, or can fill its memory.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import io
import logging
import os
import signal
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import NamedTuple

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from ....ir.errors import DeviceError
from . import messages
from .endpoint import TOKEN_VARIABLE, Address
from .limits import Limits
from .messages import HEARTBEAT_SECONDS, LENGTH, PATH, PIECE_BYTES, Message

logger = logging.getLogger("wholestep.serve")
_VANISHED_SECONDS = 60
"""A client whose machine does not answer for this long is gone."""


def _library_logger() -> logging.Logger:
    def is_worth_logging(record: logging.LogRecord) -> bool:
        """Anyone who can reach the port can make a handshake fail, with a traceback each time."""
        if (client := getattr(record, "websocket", None)) is None:
            return True
        return getattr(client.response, "status_code", None) == HTTPStatus.SWITCHING_PROTOCOLS

    found = logger.getChild("websockets")
    found.setLevel(logging.ERROR)
    found.addFilter(is_worth_logging)
    return found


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


class _Worker(NamedTuple):
    process: asyncio.subprocess.Process
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


@contextlib.asynccontextmanager
async def _started_worker(device: str, limits: Limits) -> AsyncIterator[_Worker]:
    ours, theirs = socket.socketpair()
    reader, writer = await asyncio.open_connection(sock=ours, limit=PIECE_BYTES)
    arguments = map(str, [os.getpid(), device, *limits])
    with contextlib.closing(writer):
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.worker", *arguments),
                stdin=theirs.fileno(),
                stdout=sys.stderr,
                env={name: x for name, x in os.environ.items() if name != TOKEN_VARIABLE},
                process_group=0,  # Ctrl-C in the terminal is for the server.
            )
        try:
            yield _Worker(process, reader, writer)
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()


async def _why_ended(worker: _Worker, limits: Limits) -> str:
    status = await worker.process.wait()
    how = f"signal {-status}" if status < 0 else f"status {status}"
    return f"its worker ended with {how}, perhaps at {limits.memory}"


class _Relay:
    """One client's requests and their replies. Each task returns why the session has to end."""

    def __init__(self, client: ServerConnection, worker: _Worker, limits: Limits) -> None:
        self._client, self._worker, self._limits = client, worker, limits
        self._owes_reply = False

    async def run(self) -> str:
        jobs = self._relay(), self._beat(), self._left(), _why_ended(self._worker, self._limits)
        tasks = list(map(asyncio.create_task, jobs))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            return done.pop().result()
        except ConnectionClosed:
            return await self._left()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _left(self) -> str:
        await self._client.wait_closed()
        return "the connection was closed"

    async def _beat(self) -> str:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self._owes_reply:
                await self._client.pong()

    async def _relay(self) -> str:
        try:
            while await self._pass_request():
                await self._pass_reply()
            return "a message does not have the length that it states"
        except TimeoutError:
            seconds = self._limits.max_seconds
            return f"a request took longer than the limit of {seconds} s (--max-seconds)"
        except (ConnectionError, asyncio.IncompleteReadError):
            return await _why_ended(self._worker, self._limits)

    async def _pass_request(self) -> bool:
        piece = await self._client.recv(decode=False)
        if len(piece) < LENGTH.size:
            return False
        self._owes_reply, left = True, LENGTH.size + LENGTH.unpack_from(piece)[0]
        while (left := left - len(piece)) >= 0:
            self._worker.writer.write(piece)
            await self._worker.writer.drain()
            if not left:
                return True
            piece = await self._client.recv(decode=False)
        return False

    async def _pass_reply(self) -> None:
        reader = self._worker.reader
        async with asyncio.timeout(self._limits.max_seconds):
            start = await reader.readexactly(LENGTH.size)
        (left,) = LENGTH.unpack(start)
        while left:
            data = await reader.readexactly(min(left, PIECE_BYTES - len(start)))
            await self._client.send(start + data)
            start, left = b"", left - len(data)
        self._owes_reply = False


class Server:
    def __init__(self, device: str, limits: Limits, authorization: str) -> None:
        self._device, self._limits, self._authorization = device, limits, authorization.encode()
        self._clients = 0

    async def run(
        self, listening: socket.socket, tls: ssl.SSLContext | None, on_ready: Callable[[], None]
    ) -> None:
        """Serves until SIGINT or SIGTERM."""
        await self._try_a_worker()
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serve(
            self._serve,
            sock=listening,
            ssl=tls,
            process_request=self._admit,
            compression=None,
            ping_interval=None,  # A client reads only while it waits for a reply.
            close_timeout=1,
            max_size=PIECE_BYTES,
            max_queue=4,
            server_header=None,
            logger=_library_logger(),
        ) as server:
            on_ready()
            await stop.wait()
            server.close(reason="the server was stopped")

    async def _try_a_worker(self) -> None:
        """A device that cannot start is reported now, and not to each client."""
        async with _started_worker(self._device, self._limits) as worker:
            worker.writer.writelines(messages.pieces(Message({"do": "greet"})))
            try:
                start = await worker.reader.readexactly(LENGTH.size)
                reply = io.BytesIO(start + await worker.reader.readexactly(*LENGTH.unpack(start)))
                problem = messages.read(reply.readinto).header.get("error")
            except (ConnectionError, asyncio.IncompleteReadError):
                problem = f"{await _why_ended(worker, self._limits)}."
        if problem:
            raise DeviceError(f"cannot serve '{self._device}': {problem}")

    def _admit(self, client: ServerConnection, request: Request) -> Response | None:
        given = ",".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            logger.warning("%s: refused for its token", _peer(client))
            return client.respond(HTTPStatus.UNAUTHORIZED, "The token is wrong.\n")
        if request.path != PATH:
            return client.respond(HTTPStatus.NOT_FOUND, f"This server speaks {PATH}.\n")
        return None

    async def _serve(self, client: ServerConnection) -> None:
        peer, limits = _peer(client), self._limits
        if self._clients >= limits.max_clients:
            why = f"the server is at its limit of {limits.max_clients} clients (--max-clients)"
        else:
            self._clients += 1
            try:
                async with _started_worker(self._device, limits) as worker:
                    logger.info("%s: connected, worker %d", peer, worker.process.pid)
                    why = await _Relay(client, worker, limits).run()
            finally:
                self._clients -= 1
        logger.info("%s: %s", peer, why)
        await client.close(CloseCode.POLICY_VIOLATION, why)


def _peer(client: ServerConnection) -> str:
    return str(Address(*client.remote_address[:2])) if client.remote_address else "a client"
