import os
import signal

import pytest
import torch
import torch.distributed as dist

# Set before wholestep reads it on import. The processes that tests start inherit it.
os.environ.setdefault("WHOLESTEP_VERIFY", "1")

import wholestep as ws

# No test, and no process that one starts, uses the user's cache. Those of the cache turn it on.
os.environ["WHOLESTEP_CACHE_MB"] = "0"
# A shell ignores Ctrl-C in a job that it starts in the background, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

_ENABLED = set(map(str, ws.devices()))
BACKENDS = [x for x in ("ndarray", "cpu", "tch", "flex", "xla:cpu") if x.split(":")[0] in _ENABLED]
CHOSEN = os.environ.get("WHOLESTEP_TEST_DEVICES", "").split()
"""Devices to test in place of the usual ones."""
INTERPRETER = pytest.param("triton:interpret", marks=pytest.mark.interpreted)
INTERPRETED_FILES = ("test_calls.py", "test_guards.py", "test_pitfalls.py")
"""Triton's interpreter is slow. `make test-triton` gives it the other files too."""


def pytest_configure(config):
    config.addinivalue_line("markers", "interpreted: the device is Triton's interpreter")


def pytest_collection_modifyitems(items):
    items[:] = [
        item
        for item in items
        if item.path.name in INTERPRETED_FILES or not item.get_closest_marker("interpreted")
    ]


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("BURN_DEVICE", raising=False)
    torch.manual_seed(0)


@pytest.fixture(params=CHOSEN or [*BACKENDS, INTERPRETER])
def device(request):
    """Runs a test on every back end."""
    return request.param


@pytest.fixture(params=CHOSEN or ["ndarray", "cpu"])
def lowered_device(request):
    """Runs a test on the back ends that never call PyTorch's kernels."""
    return request.param


@pytest.fixture
def one_rank(monkeypatch):
    """A process group of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
