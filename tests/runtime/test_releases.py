"""A private name of a framework that has moved gives the versions that were tested."""

import subprocess
import sys

import pytest
import torch

import wholestep as ws
from support import compile_whole
from wholestep.capture.patches import installer
from wholestep.runtime.releases import TESTED

MESSAGE = rf"private name.*This is torch \d.*tested with torch {TESTED['torch'][0]} to .*pip"


def test_a_name_that_is_read_on_import():
    script = "import torch, wholestep; del torch._C._storage_Use_Count; wholestep.compile"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    last_line = done.stderr.splitlines()[-1]
    assert "WholestepError" in last_line and "_storage_Use_Count" in last_line
    assert f"torch {torch.__version__}" in last_line and "tested with" in last_line


@pytest.mark.parametrize(
    ("owner", "name"),
    [(torch._C._autograd, "_get_sequence_nr"), (torch.autograd, "_engine_run_backward")],
    ids=["called", "patched"],
)
def test_a_name_that_capture_uses(owner, name, monkeypatch):
    double = compile_whole(lambda x: x * 2)
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        installer.callees.cache_clear()
        with pytest.raises(ws.errors.WholestepError, match=MESSAGE):
            double(torch.ones(2))
        with pytest.warns(ws.errors.WholestepWarning, match=MESSAGE):
            assert ws.compile(lambda x: x * 2)(torch.ones(2)).tolist() == [2, 2]
    assert double(torch.ones(2)).tolist() == [2, 2]


def test_a_signature_that_a_back_end_uses(monkeypatch):
    monkeypatch.setattr("jax._src.config.embedded_constants_max_bytes", lambda: None, raising=False)
    with pytest.raises(ws.errors.WholestepError, match=MESSAGE):
        ws.compile(lambda x: x * 2, "xla:cpu")(torch.ones(2))


def test_the_users_own_mistake_is_left_as_it_is():
    with pytest.raises(AttributeError, match="_no_such_name"):
        ws.trace(lambda x: torch._no_such_name(x), torch.ones(2))
