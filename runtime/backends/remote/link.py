"""The client's WebSocket, on a blocking socket.

It uses the `websockets` protocol without that package's client, whose background threads would
not survive a fork, and would add two hand-overs to each call. Nothing is ever sent twice.
"""

from __future__ import annotations

import collections
import math
import select
import socket
import ssl
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, TypeVar

from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State
from websockets.uri import parse_uri

from .endpoint import AUTHORITY_VARIABLE, TOKEN_VARIABLE, Endpoint
from .messages import HEARTBEAT_SECONDS, PATH, PIECE_BYTES

T = TypeVar("T")


class LinkError(ConnectionError):
    """Says why the link cannot be used, as a clause."""


class Link:
    def __init__(self, endpoint: Endpoint) -> None:
        self._timeout, tls = endpoint.timeout, endpoint.tls()
        self._received: collections.deque[memoryview] = collections.deque()
        self._buffer = memoryview(bytearray(PIECE_BYTES))
        uri = parse_uri(f"{'wss' if tls else 'ws'}://{endpoint.address}{PATH}")
        self._protocol = ClientProtocol(uri, max_size=PIECE_BYTES)
        self._socket = _connected(endpoint, tls)
        self._socket.settimeout(HEARTBEAT_SECONDS)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        try:
            self._shake_hands(endpoint.authorization, is_plain=tls is None)
        except BaseException:
            self.close()
            raise

    def _shake_hands(self, authorization: str, is_plain: bool) -> None:
        protocol = self._protocol
        request = protocol.connect()
        request.headers["Authorization"] = authorization
        protocol.send_request(request)
        self._flush()
        while protocol.state is State.CONNECTING and protocol.handshake_exc is None:
            self._receive()
        if protocol.handshake_exc is None:
            return
        status = getattr(getattr(protocol.handshake_exc, "response", None), "status_code", None)
        if status == HTTPStatus.UNAUTHORIZED:
            raise LinkError(f"it refused the token. Set {TOKEN_VARIABLE} as it is for the server")
        if status is None and is_plain:
            raise LinkError(
                "it does not answer as `wholestep serve` does. If it uses TLS, set "
                f"{AUTHORITY_VARIABLE} to its certificate"
            )
        raise LinkError(f"it is not `wholestep serve` of this release ({protocol.handshake_exc})")

    def send(self, piece: bytes | bytearray) -> None:
        self._require_open()
        self._protocol.send_binary(piece)
        self._flush()

    def fill(self, room: memoryview) -> None:
        while len(room):
            while not self._received:
                self._require_open()
                self._receive()
            data = self._received.popleft()
            if len(data) > len(room):
                self._received.appendleft(data[len(room) :])
                data = data[: len(room)]
            room[: len(data)] = data
            room = room[len(data) :]

    def check(self) -> None:
        """Raises if the server has closed the link since the last reply. It does not wait."""
        while self._protocol.state is State.OPEN and self._readable.poll(0):
            self._receive()
        self._require_open()

    def close(self) -> None:
        """Sends nothing, so a forked child can close its copy and leave the parent's open."""
        self._socket.close()

    def _require_open(self) -> None:
        if self._protocol.state is not State.OPEN:
            closing = self._protocol.close_rcvd
            raise LinkError((closing and closing.reason) or "the connection was closed")

    def _receive(self) -> None:
        if count := self._patiently(self._socket.recv_into, self._buffer):
            self._protocol.receive_data(self._buffer[:count].tobytes())
        else:
            self._protocol.receive_eof()
        for event in self._protocol.events_received():
            if isinstance(event, Frame) and event.opcode in DATA_OPCODES:
                self._received.append(memoryview(event.data))

    def _flush(self) -> None:
        for written in self._protocol.data_to_send():
            data = memoryview(written)
            while len(data):
                data = data[self._patiently(self._socket.send, data) :]

    def _patiently(self, transfer: Callable[[Any], T], data: memoryview) -> T:
        """Counts short waits, so that time for which this process was suspended is not silence."""
        for _ in range(math.ceil(self._timeout / HEARTBEAT_SECONDS)):
            try:
                return transfer(data)
            except TimeoutError:
                continue
            except OSError as error:
                raise LinkError(f"the connection broke ({error.strerror or error})") from None
        raise LinkError(f"it gave no sign of life for {self._timeout:g} s")


def _connected(endpoint: Endpoint, tls: ssl.SSLContext | None) -> socket.socket:
    try:
        plain = socket.create_connection(endpoint.address, endpoint.timeout)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return tls.wrap_socket(plain, server_hostname=endpoint.address.host) if tls else plain
    except ssl.SSLCertVerificationError as error:
        raise LinkError(
            f"its certificate is not trusted ({error.verify_message}). Use the host name that it "
            f"was issued for, and set {AUTHORITY_VARIABLE} to it or to its issuer's"
        ) from None
    except ssl.SSLError as error:
        raise LinkError(
            f"it does not answer in TLS ({error.reason}). Start it with --certificate, or on "
            f"loopback leave {AUTHORITY_VARIABLE} unset"
        ) from None
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise LinkError(f"{cause}. Check the address, and run `wholestep serve` there") from None
