"""Where a server is and how to reach it, from the device's name and the environment."""

from __future__ import annotations

import hashlib
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from typing import NamedTuple

from ....ir.errors import DeviceError

TOKEN_VARIABLE = "WHOLESTEP_TOKEN"
AUTHORITY_VARIABLE = "WHOLESTEP_TLS_CA"
TIMEOUT_VARIABLE = "WHOLESTEP_REMOTE_TIMEOUT"
_DEFAULT_TIMEOUT = "10"
_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)


class Address(NamedTuple):
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> Address:
        match = _ADDRESS.fullmatch(text.lower())
        if match is None or not 0 < int(match[3]) < 1 << 16:
            raise DeviceError(
                f"Unknown BURN_DEVICE override: 'remote:{text}'. A server's address is HOST:PORT, "
                "as in 'remote:localhost:7311', or WHOLESTEP_REMOTE=[::1]:7311."
            )
        return Address(match[1] or match[2], int(match[3]))

    @property
    def is_loopback(self) -> bool:
        """Whether traffic to it surely stays on this machine. No name is looked up."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def authorization() -> str:
    """The HTTP header's value. It holds a digest, so that a token may have any characters."""
    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise DeviceError(
            f"{TOKEN_VARIABLE} is not set. Set it to the same secret for the server and its "
            "clients, such as the output of: openssl rand -hex 32"
        )
    return f"Bearer {hashlib.sha256(os.fsencode(token)).hexdigest()}"


@dataclass(frozen=True)
class Endpoint:
    address: Address
    authorization: str = field(repr=False)
    authority: str
    """A file of certificates to trust in place of the system's, or ""."""
    timeout: float
    """The seconds of silence after which the server counts as gone."""

    @staticmethod
    def from_environment(address: Address) -> Endpoint:
        timeout = os.environ.get(TIMEOUT_VARIABLE, "").strip() or _DEFAULT_TIMEOUT
        if not re.fullmatch(r"\d{1,6}(\.\d+)?", timeout) or float(timeout) < 1:
            raise DeviceError(f"{TIMEOUT_VARIABLE} is {timeout!r}. Give at least 1, in seconds.")
        authority = os.environ.get(AUTHORITY_VARIABLE, "").strip()
        return Endpoint(address, authorization(), authority, float(timeout))

    def tls(self) -> ssl.SSLContext | None:
        """None only on loopback, so the token never crosses a network in the clear."""
        if self.address.is_loopback and not self.authority:
            return None
        try:
            return ssl.create_default_context(cafile=self.authority or None)
        except OSError as error:
            raise DeviceError(
                f"{AUTHORITY_VARIABLE} is {self.authority!r}, which cannot be read: {error}. Give "
                "a PEM file with the server's certificate, or that of its issuer."
            ) from None
