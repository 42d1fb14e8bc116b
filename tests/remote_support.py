"""Starts `wholestep serve` on loopback, on a port that the OS chooses.

As a script, it runs a command with such a server as the device `remote`:

    python tests/remote_support.py python -m pytest ...
"""

import contextlib
import os
import re
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

TOKEN = secrets.token_hex(16)
SERVE = [sys.executable, "-m", "wholestep", "serve", "--port", "0"]
PATIENCE = 300
"""Seconds after which a test gives up waiting. A working product is never near it."""


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        self.line = process.stdout.readline()
        match = re.search(r" on (127\.0\.0\.1:(\d+))", self.line)
        assert match, self.log()
        self.address, self.port = match[1], int(match[2])
        self.device = f"remote:{self.address}"

    def log(self):
        return self._log.read_text()

    def workers(self):
        return psutil.Process(self.process.pid).children()

    def newest_worker(self):
        return psutil.Process(int(re.findall(r"connected, worker (\d+)", self.log())[-1]))


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def serving(*options, device="cpu"):
    command = [*SERVE, "--device", device, *map(str, options)]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        environment = os.environ | {"WHOLESTEP_TOKEN": TOKEN}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment
        ) as process:
            try:
                yield Server(process, Path(log.name))
            finally:
                process.kill()


class Wire:
    """A relay in front of a server, which counts the bytes and can cut or silence the link."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.device = f"remote:127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = self.received = 0
        self.is_silent, self.cut_after = False, None
        """`cut_after` is the value of `received` at which the link breaks, once."""
        threading.Thread(target=self._accept, daemon=True).start()

    def traffic(self, function, *args):
        """The result, the bytes that went to the server, and those that came back."""
        sent, received = self.sent, self.received
        return function(*args), self.sent - sent, self.received - received

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, target, is_reply):
        with source, contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self.is_silent:
                    continue
                if not is_reply:
                    self.sent += len(data)
                elif self.cut_after is not None and self.received + len(data) > self.cut_after:
                    data, self.cut_after = data[: self.cut_after - self.received], None
                    target.sendall(data)
                    break
                else:
                    self.received += len(data)
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    # Tests leave many loaded programs to the garbage collector, and each is a client.
    with serving("--max-clients", 256) as server:
        variables = {"WHOLESTEP_TOKEN": TOKEN, "WHOLESTEP_REMOTE": server.address}
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | variables).returncode)
