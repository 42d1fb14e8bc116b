"""Jobs of real processes over gloo. The scenarios beside this file hold the assertions."""

import contextlib
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import time

import pytest
import torch

JOB = pathlib.Path(__file__).with_name("job.py")
EXAMPLE = pathlib.Path(__file__).parents[2] / "examples" / "distributed_training.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 1200
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the jobs fork, and use `lo`")
long = pytest.mark.skipif(
    not os.environ.get("WHOLESTEP_TEST_DISTRIBUTED"), reason="`make test-distributed` runs it"
)


def run(*command, **settings):
    subprocess.run([*map(str, command)], check=True, timeout=PATIENCE, **settings)


def test_two_processes_agree_with_eager_until_one_is_killed():
    run(sys.executable, JOB, "--ranks=2", "--quick", "--lose=SIGKILL")


@long
@pytest.mark.parametrize(("ranks", "loss"), [(2, "SIGSTOP"), (4, "SIGKILL")])
def test_every_scenario(ranks, loss):
    run(sys.executable, JOB, f"--ranks={ranks}", f"--lose={loss}")


@contextlib.contextmanager
def started(commands, **settings):
    processes = [subprocess.Popen([*map(str, command)], **settings) for command in commands]
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()  # torchrun then ends its own processes.
            process.wait()


@pytest.fixture
def two_hosts():
    """Two network namespaces, with a cable between them that is `wire` in both."""
    names = [f"wholestep{os.getpid()}{x}" for x in "ab"]
    with contextlib.ExitStack() as undo:
        for name in names:
            if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", name]).returncode:
                pytest.skip("it needs iproute2, and the right to make network namespaces")
            undo.callback(run, "ip", "netns", "delete", name)
        ends = [("name", "wire", "netns", name) for name in names]
        run("ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1])
        for number, name in enumerate(names, 1):
            run("ip", "-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for link in ("wire", "lo"):
                run("ip", "-n", name, "link", "set", link, "up")
        yield names


@long
def test_torchrun_across_two_network_namespaces(two_hosts):
    place = ["--nnodes=2", "--master-addr=10.77.0.1", "--master-port=29500"]
    commands = [
        ["ip", "netns", "exec", name, *TORCHRUN, *place, f"--node-rank={rank}", JOB, "--quick"]
        for rank, name in enumerate(two_hosts)
    ]
    with started(commands, env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"}) as processes:
        assert [x.wait(PATIENCE) for x in processes] == [0, 0]


def on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    return os.environ | place


@long
def test_the_example_resumes_from_a_whole_checkpoint_after_a_kill(tmp_path):
    def train(path):
        settings = on_loopback()
        place = ["--master-addr=127.0.0.1", f"--master-port={settings['MASTER_PORT']}"]
        run(*TORCHRUN, *place, "--nproc-per-node=2", EXAMPLE, path, env=settings)

    broken, unbroken = tmp_path / "broken.pt", tmp_path / "unbroken.pt"
    commands = [["env", f"RANK={rank}", sys.executable, EXAMPLE, broken] for rank in range(2)]
    with started(commands, env=on_loopback() | {"WORLD_SIZE": "2"}) as (saver, other):
        while not broken.exists() and saver.poll() is None:
            time.sleep(0.01)
        saver.kill()
        assert other.wait(PATIENCE) == 1
    interrupted_at = torch.load(broken)["step"]
    train(broken), train(unbroken)
    resumed, expected = torch.load(broken), torch.load(unbroken)
    assert 0 < interrupted_at < resumed["step"]
    torch.testing.assert_close(resumed["model"], expected["model"])
