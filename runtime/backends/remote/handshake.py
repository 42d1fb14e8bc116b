"""How a link is opened: TLS where it is due, and then an HTTP request that carries the token."""

from __future__ import annotations

import hmac
import math
import socket
import ssl
import time
from http import HTTPStatus

from websockets.client import ClientProtocol
from websockets.http11 import Request
from websockets.protocol import CONNECTING, OPEN
from websockets.server import ServerProtocol
from websockets.uri import parse_uri

from .endpoint import AUTHORITY_VARIABLE, TOKEN_VARIABLE, Endpoint
from .link import Link, LinkError
from .messages import PATH, PIECE_BYTES

_OPENING_SECONDS = 10
"""How long a server waits for the token."""


def connect(endpoint: Endpoint) -> Link:
    """The client's side."""
    tls = endpoint.tls()
    uri = parse_uri(f"{'wss' if tls else 'ws'}://{endpoint.address}{PATH}")
    protocol = ClientProtocol(uri, max_size=PIECE_BYTES)
    request = protocol.connect()
    request.headers["Authorization"] = endpoint.authorization
    protocol.send_request(request)
    link = Link(_connected(endpoint, tls), protocol, endpoint.timeout)
    try:
        link.flush()
        while protocol.state is CONNECTING and protocol.handshake_exc is None:
            link.receive()
        if protocol.handshake_exc is not None:
            raise LinkError(_why_refused(protocol.handshake_exc, is_plain=tls is None))
    except BaseException:
        link.close()
        raise
    return link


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


def _why_refused(error: Exception, is_plain: bool) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status == HTTPStatus.UNAUTHORIZED:
        return f"it refused the token. Set {TOKEN_VARIABLE} as it is for the server"
    if status is None and is_plain:
        return (
            "it does not answer as `wholestep serve` does. If it uses TLS, set "
            f"{AUTHORITY_VARIABLE} to its certificate"
        )
    return f"it is not `wholestep serve` of this release ({error})"


def accept(connection: socket.socket, authorization: str) -> Link:
    """The server's side. Raises OSError for a client that is not admitted."""
    deadline, protocol = time.monotonic() + _OPENING_SECONDS, ServerProtocol(max_size=PIECE_BYTES)
    connection.settimeout(_OPENING_SECONDS)
    if isinstance(connection, ssl.SSLSocket):
        connection.do_handshake()
    while not (events := protocol.events_received()) and protocol.handshake_exc is None:
        connection.settimeout(max(deadline - time.monotonic(), 1e-9))
        if not (data := connection.recv(4096)):
            break
        protocol.receive_data(data)
    if len(events) != 1 or protocol.parser_exc or not isinstance(request := events[0], Request):
        raise LinkError("it did not open a WebSocket")
    given = ",".join(request.headers.get_all("Authorization"))
    if not hmac.compare_digest(given.encode(errors="replace"), authorization.encode()):
        response = protocol.reject(HTTPStatus.UNAUTHORIZED, "the token is wrong")
    elif request.path != PATH:
        response = protocol.reject(HTTPStatus.NOT_FOUND, f"this server speaks {PATH}")
    else:
        response = protocol.accept(request)
    protocol.send_response(response)
    link = Link(connection, protocol, timeout=math.inf)
    link.flush()
    if protocol.state is not OPEN:
        raise LinkError(repr(bytes(response.body).decode(errors="replace")[:100]))
    return link
