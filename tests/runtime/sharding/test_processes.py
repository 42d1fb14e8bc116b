"""Two real processes on loopback, with two virtual devices each. job.py holds the assertions."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys
import time

import pytest
import torch

from sharding_support import normalized_trainer
from support import assert_close, state_of

JOB = pathlib.Path(__file__).with_name("job.py")
PATIENCE = 600
long = pytest.mark.skipif(
    not os.environ.get("WHOLESTEP_TEST_SHARDING"), reason="`make test-long` runs it"
)


def environment(**settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
        "JAX_PLATFORMS": "cpu",
        **settings,
    }


@contextlib.contextmanager
def job(ending, folder, **settings):
    shared = environment(WORLD_SIZE="2", **settings)
    command = [sys.executable, JOB, ending, folder]
    processes = [subprocess.Popen(command, env=shared | {"RANK": rank}) for rank in "01"]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def assert_checkpoint_is_whole(folder):
    twin = normalized_trainer()
    model, optimizer = torch.load(folder / "checkpoint")
    twin.model.load_state_dict(model)
    twin.optimizer.load_state_dict(optimizer)
    actual, expected = state_of(twin), torch.load(folder / "expected")
    assert_close(*([x["model"], x["optimizer"]] for x in (actual, expected)))


def test_two_processes_train_as_one_until_one_is_killed(tmp_path):
    with job("1:SIGKILL", tmp_path, PATIENCE=str(PATIENCE), MISTAKES="1") as (survivor, _):
        # Not for its exit, which JAX holds back until the other's heartbeat is overdue.
        deadline = time.monotonic() + PATIENCE
        while survivor.poll() is None and time.monotonic() < deadline:
            if (tmp_path / "raised_at").exists():
                break
            time.sleep(0.1)
    assert (tmp_path / "raised_at").exists()
    assert_checkpoint_is_whole(tmp_path)


@long
@pytest.mark.parametrize("ending", ["0:SIGKILL", "1:SIGKILL", "1:SIGSTOP", "0:raises", "1:raises"])
def test_the_survivor_of_any_loss_ends(ending, tmp_path):
    settings = {} if "SIG" in ending else {"PATIENCE": str(PATIENCE)}
    with job(ending, tmp_path, **settings) as processes:
        status = processes[1 - int(ending[0])].wait(PATIENCE)
    lost_at, raised_at = tmp_path / "lost_at", tmp_path / "raised_at"
    for event, at in (
        ("raised", raised_at.exists() and raised_at.read_text()),
        ("ended", time.time()),
    ):
        print(ending, event, at and f"after {float(at) - float(lost_at.read_text()):.1f} s")
    # JAX itself ends a process whose peer is silent, or whose coordinator is gone.
    assert raised_at.exists() or (status != 0 and "SIG" in ending)
    assert_checkpoint_is_whole(tmp_path)


@long
def test_a_process_that_is_busy_elsewhere_is_waited_for(tmp_path):
    with job("dawdles", tmp_path) as processes:
        assert [process.wait(PATIENCE) for process in processes] == [0, 0]


@long
@pytest.mark.parametrize(("shard", "devices"), [("data", 2), ("data", 1), ("fsdp", 1)])
def test_torchrun_starts_a_job(shard, devices, tmp_path):
    flags = f"--xla_force_host_platform_device_count={devices}"
    settings = environment(SHARD=shard, MISTAKES="1", PATIENCE=str(PATIENCE), XLA_FLAGS=flags)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    place = ["--master-addr=127.0.0.1", f"--master-port={settings['MASTER_PORT']}"]
    command = [*launcher, *place, JOB, "finishes", tmp_path]
    subprocess.run(command, env=settings, check=True, timeout=PATIENCE)
    assert_checkpoint_is_whole(tmp_path)
