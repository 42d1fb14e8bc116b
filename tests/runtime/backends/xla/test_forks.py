"""XLA's threads do not survive a fork, so a child raises where it would wait for ever."""

import subprocess
import sys

import pytest
import torch

import wholestep as ws
from wholestep.errors import DeviceError


def spectrum(x):
    return torch.fft.rfft(x).tanh().abs()  # A complex `tanh` has no kernel of ours.


def in_worker(function, x):
    loader = torch.utils.data.DataLoader(
        [x], None, num_workers=1, collate_fn=function, timeout=120, multiprocessing_context="fork"
    )
    (result,) = loader
    return result


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_is_told_to_spawn_only_if_it_needs_xla(tmp_path):
    x, warm = torch.ones(64, 400), ws.compile(spectrum)
    ws.save(ws.trace(spectrum, x), tmp_path / "f.wstep", targets=[])
    loaded = ws.load(tmp_path / "f.wstep")
    warm(x)
    for function in warm, loaded, ws.compile(spectrum), lambda x: ws.load(tmp_path / "f.wstep"):
        with pytest.raises(DeviceError, match="multiprocessing_context='spawn'"):
            in_worker(function, x)
    assert torch.equal(in_worker(ws.compile(lambda x: x * 2), x), x * 2)
    torch.testing.assert_close(in_worker(ws.compile(spectrum, "tch"), x), warm(x))


def test_the_users_own_jax_counts_only_if_it_ran_before_the_fork():
    script = """
import os, jax
def child(start):
    if os.fork() == 0:
        start()
        from wholestep.runtime.backends.xla.internals import DeviceError, require_threads
        try:
            require_threads()
        except DeviceError:
            os._exit(1)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
child(jax.devices), jax.devices(), child(int)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["0", "1"], done.stderr
