"""Servers that die, links that break, clients that vanish, and graphs past the limits."""

import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch

import wholestep as ws
from remote_support import eventually, has_ended, serving
from support import assert_close, assert_same_state, batch, state_of, trainer
from wholestep.errors import DeviceError, OutOfMemoryError, StateLostError
from wholestep.ir.types import INT64, TensorType
from wholestep.runtime.backends.remote.endpoint import Address, Endpoint
from wholestep.runtime.backends.remote.session import shared_session

ONE, ENDLESS = torch.tensor(1), torch.tensor(2**62)


@pytest.fixture(scope="module")
def counting_file(counting, tmp_path_factory):
    path = tmp_path_factory.mktemp("remote") / "counting.wstep"
    ws.save(ws.trace(counting()[0], ONE), path, targets=[])
    return path


def is_connected(port):
    """Whether this process's connection from `port` has not been closed by the other side."""
    connections = psutil.Process().net_connections()
    return any(x.laddr.port == port and x.status == psutil.CONN_ESTABLISHED for x in connections)


def wait_until_busy(worker):
    start = worker.cpu_times().user
    eventually(lambda: worker.cpu_times().user > start + 0.1)


@contextlib.contextmanager
def once_busy(workers, action):
    """Does `action` when an idle worker has got well into a call."""

    def spent():
        return sum(worker.cpu_times().user for worker in workers)

    start = spent()
    thread = threading.Thread(target=lambda: eventually(lambda: spent() > start + 0.1) and action())
    thread.start()
    yield
    thread.join()


def test_a_server_that_is_killed_in_a_call_changes_no_live_state(counting):
    function, total = counting()
    with serving(device="ndarray") as server:
        step = ws.compile(function, device=server.device)
        assert step(ONE) == 1
        (worker,) = server.workers()
        with once_busy([worker], server.process.kill), pytest.raises(DeviceError) as raised:
            step(ENDLESS)
        assert "No state was changed" in str(raised.value)
        assert not isinstance(raised.value, StateLostError)
        assert total == 1
        eventually(lambda: has_ended(worker))


def test_a_loaded_program_says_that_its_state_is_lost(counting_file, tmp_path):
    with serving(device="ndarray") as server:
        program = ws.load(counting_file, device=server.device)
        assert program(ONE) == 1
        with once_busy(server.workers(), server.process.kill), pytest.raises(StateLostError):
            program(ENDLESS)
        (path := tmp_path / "earlier.wstep").write_bytes(b"earlier")
        for use in (lambda: program(ONE), lambda: ws.save(program, path)):
            with pytest.raises(StateLostError, match="state was there, and is lost"):
                use()
        assert path.read_bytes() == b"earlier"


def test_a_long_call_is_not_silence_and_ends_at_the_limit_alone(counting, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_REMOTE_TIMEOUT", "1.5")
    function, total = counting()
    with serving("--max-seconds", 3, device="ndarray") as server:
        other = ws.compile(torch.neg, device=f"remote:localhost:{server.port}")
        step = ws.compile(function, device=server.device)
        assert (other(ONE), step(ONE)) == (-1, 1)
        worker = server.newest_worker()
        with pytest.raises(DeviceError, match="longer than the limit of 3 s"):
            step(ENDLESS)
        assert has_ended(worker)
        assert (other(ONE), server.log().count("connected")) == (-1, 2)
        assert (total.item(), step(ONE)) == (1, 2)


def test_a_link_that_falls_silent_ends_the_call(wire, counting, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_REMOTE_TIMEOUT", "1.5")
    function, total = counting()
    step = ws.compile(function, device=wire.device)
    assert step(ONE) == 1
    wire.is_silent = True
    with pytest.raises(DeviceError, match=r"no sign of life for 1\.5 s"):
        step(ONE)
    wire.is_silent = False
    assert (total.item(), step(ONE)) == (1, 2)


@pytest.mark.parametrize("share", [0, 0.99])
def test_a_call_whose_reply_is_cut_off_is_applied_not_at_all(wire, share):
    ours, eager, (x, y) = trainer(), trainer(), batch()
    step = ws.compile(ours.step, device=wire.device)
    step(x, y)
    *_, received = wire.traffic(step, x, y)
    before, random_state = state_of(ours), torch.get_rng_state()
    wire.cut_after = wire.received + int(share * received)
    with pytest.raises(DeviceError, match="No state was changed"):
        step(x, y)
    assert_close((state_of(ours), torch.get_rng_state()), (before, random_state), rtol=0, atol=0)
    step(x, y)
    for _ in range(3):
        eager.step(x, y)
    assert_same_state(ours, eager)


def test_a_live_model_goes_on_in_a_new_session_after_one_has_ended_between_calls(server):
    weight = torch.tensor(3)
    device, options = f"remote:localhost:{server.port}", ws.Options(frozen=True)
    compiled = ws.compile(lambda x: x * weight, device=device, options=options)
    assert compiled(ONE) == 3
    port = re.findall(r"(\d+): connected", server.log())[-1]
    server.newest_worker().kill()
    eventually(lambda: f":{port}: its worker ended with signal 9" in server.log())
    eventually(lambda: not is_connected(int(port)))
    assert compiled(ONE) == 3


def test_graphs_past_a_limit_are_refused_and_the_session_goes_on(server):
    small = ws.compile(torch.neg, device=server.device)
    assert small(ONE) == -1
    sessions, table = server.log().count("connected"), torch.randn(300_000).tolist()
    for function, limit in [
        (lambda x: x * torch.tensor(table), "max-graph-mb"),
        (lambda x: x.expand(10**9) + 1, "max-memory-mb.*inputs and outputs take 8000 MB"),
        (lambda x: (x + torch.arange(10**9)).sum(), "needs more memory.*max-memory-mb"),
    ]:
        with pytest.raises(OutOfMemoryError if "memory" in limit else DeviceError, match=limit):
            ws.compile(ws.trace(function, ONE), device=server.device)(ONE)
        assert small(ONE) == -1
    assert server.log().count("connected") == sessions


def test_running_out_of_memory_in_an_update_ends_only_that_program(server, counting_file, tmp_path):
    total = torch.tensor(0)
    graph = ws.trace(lambda x: total.add_((x + torch.arange(10**9)).sum()).clone(), ONE)
    ws.save(graph, tmp_path / "large.wstep", targets=[])
    device = ws.Device(server.device)
    large, other = ws.load(tmp_path / "large.wstep", device), ws.load(counting_file, device)
    with pytest.raises(StateLostError, match="needs more memory"):
        large(ONE)
    assert other(ONE) == 1


def test_a_dropped_program_frees_its_worker(server, counting_file):
    program = ws.load(counting_file, device=server.device)
    worker = server.newest_worker()
    assert program(ONE) == 1
    del program
    eventually(lambda: has_ended(worker))


def test_a_dropped_function_frees_its_weights_in_a_session_that_goes_on(server):
    session = shared_session(Endpoint.from_environment(Address.parse(server.address)))
    latest, weight = int(next(session.names)), torch.tensor(3)
    compiled = ws.compile(lambda x: x * weight, device=server.device)
    assert compiled(ONE) == 3
    program = {"do": "describe", "program": str(latest + 1)}
    tensor = {"do": "get", "get": [str(latest + 2)]}
    assert "mul" in session.request(program).header["listing"]
    assert session.request(tensor, gives=[TensorType(INT64, ())]).arrays == [3]
    del compiled
    gc.collect()
    for request in (program, tensor):
        with pytest.raises(DeviceError, match="this session has no such"):
            session.request(request)


def test_a_client_that_is_killed_in_a_call_frees_its_worker(server, counting_file):
    script = f"""
import numpy as np, wholestep as ws
program = ws.load({str(counting_file)!r}, device={server.device!r})
print(flush=True)
program(np.array(2**62))
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as client:
        try:
            assert client.stdout.readline()
            wait_until_busy(worker := server.newest_worker())
        finally:
            client.kill()
    eventually(lambda: has_ended(worker))


def test_ctrl_c_leaves_a_loaded_program_usable(server, tmp_path):
    def count(turns):
        return torch.while_loop(lambda i: i < turns, lambda i: (i + 1,), (turns * 0,))[0]

    ws.save(ws.trace(count, ONE), tmp_path / "count.wstep", targets=[])
    program = ws.load(tmp_path / "count.wstep", device=server.device)
    worker = server.newest_worker()

    def interrupt():
        eventually(lambda: sys._current_frames()[main].f_code.co_name == "_patiently")
        os.kill(os.getpid(), signal.SIGINT)
        worker.resume()

    worker.suspend()
    main, thread = threading.get_ident(), threading.Thread(target=interrupt)
    thread.start()
    with pytest.raises(KeyboardInterrupt):
        program(ONE * 5)
    thread.join()
    assert program(ONE * 3) == 3


def test_a_forked_child_leaves_its_parents_session_alone(server, counting_file):
    script = f"""
import os, numpy as np, wholestep as ws
program, one = ws.load({str(counting_file)!r}, device={server.device!r}), np.array(1)
assert program(one) == 1
if os.fork() == 0:
    try:
        program(one)
    except ws.errors.StateLostError as error:
        print(error)
else:
    os.wait()
    assert program(one) == 2
"""
    assert "was forked from" in subprocess.check_output([sys.executable, "-c", script], text=True)
