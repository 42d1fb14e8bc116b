import contextlib

import pytest
import torch

import wholestep as ws
from remote_support import TOKEN, Wire, serving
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


@pytest.fixture
def wire(server):
    with contextlib.closing(Wire(server.port)) as relay:
        yield relay
