import contextlib
import socket
import threading

import pytest
import torch

import wholestep as ws
from remote_support import TOKEN, serving
from support import batch, trainer


@pytest.fixture(autouse=True)
def _client_settings(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_TOKEN", TOKEN)
    for name in ("WHOLESTEP_REMOTE", "WHOLESTEP_REMOTE_TIMEOUT", "WHOLESTEP_TLS_CA"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def server():
    """It runs `ndarray`, on which a worker starts soonest."""
    limits = "--max-memory-mb", 2000, "--max-graph-mb", 1
    with serving(*limits, device="ndarray") as started:
        yield started


@pytest.fixture(scope="session")
def training_file(tmp_path_factory):
    """The step of `trainer()`, before its first call."""
    path = tmp_path_factory.mktemp("remote") / "step.wstep"
    ws.save(ws.trace(trainer().step, *batch()), path, targets=[])
    return path


@pytest.fixture(scope="session")
def counting():
    """A step that adds 1 to `total`, after a loop of as many turns as its argument says."""

    def make():
        total = torch.zeros(())

        def step(turns):
            (done,) = torch.while_loop(lambda i: i < turns, lambda i: (i + 1,), (turns * 0,))
            total.add_((done == turns).float())
            return total.clone()

        return step, total

    return make


class Wire:
    """A relay in front of a server, which counts the bytes and can cut the link."""

    def __init__(self, port):
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.device = f"remote:127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent = self.received = 0
        self.cut_after = None
        """The value of `received` at which the link breaks, once."""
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


@pytest.fixture
def wire(server):
    with contextlib.closing(Wire(server.port)) as relay:
        yield relay
