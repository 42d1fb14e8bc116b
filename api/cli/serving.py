"""The `serve` command."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import ssl
import sys

from ..ir.errors import DeviceError
from ..runtime.artifact.targets import program_device
from ..runtime.backends.remote.endpoint import Address, authorization
from ..runtime.backends.remote.limits import Limits
from ..runtime.backends.remote.server import Server, listener, logger


def serve(arguments: argparse.Namespace) -> None:
    if sys.platform != "linux":
        raise DeviceError("serve needs Linux, whose kernel holds each client to its limits.")
    device = program_device(arguments.device).name
    if device.partition(":")[0] == "remote":
        raise DeviceError("a server runs graphs itself. Give it a --device of this machine.")
    if arguments.port >= 1 << 16:
        raise DeviceError(f"--port is {arguments.port}. Give one below 65536, or 0 for any.")
    half_of_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * 10**6)
    memory = arguments.max_memory_mb or half_of_memory
    limits = Limits(arguments.max_clients, arguments.max_graph_mb, memory, arguments.max_seconds)
    server = Server(device, limits, authorization(), tls := _tls(arguments))
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    with listener(Address(arguments.host.strip("[]"), arguments.port), tls) as listening:
        address = Address(*listening.getsockname()[:2])
        server.try_a_worker()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        print(f"serving '{device}' on {address}{' with TLS' if tls else ''}", flush=True)
        server.run(listening)


def _tls(arguments: argparse.Namespace) -> ssl.SSLContext | None:
    if arguments.certificate is None:
        if arguments.key is not None:
            raise DeviceError("--key is given without --certificate. Give both.")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(arguments.certificate, arguments.key)
    except OSError as error:
        raise DeviceError(
            f"cannot use the certificate {arguments.certificate}: {error.strerror}. Give a PEM "
            "file as --certificate, and its private key as --key."
        ) from None
    return context
