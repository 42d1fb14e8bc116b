import os

import pytest

import wholestep as ws

CHOSEN = os.environ.get("WHOLESTEP_TEST_DEVICES", "").split()
ENABLED = {device.name for device in ws.devices()} | {"xla:cpu"}
ALL = ("ndarray", "cpu", "flex", "xla:cpu", "tch", "triton:interpret")


@pytest.fixture(params=CHOSEN or [name for name in ALL if name in ENABLED])
def any_device(request):
    return request.param


@pytest.fixture(params=["disabled", "balanced"])
def checkpointing(request):
    return request.param


@pytest.fixture(params=CHOSEN or ["ndarray"])
def autodiff(request, checkpointing):
    return ws.Autodiff(request.param, checkpointing)
