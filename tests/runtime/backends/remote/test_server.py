"""Whom `wholestep serve` admits, and what it takes from them."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import trustme

import wholestep as ws
from remote_support import SERVE, TOKEN, eventually, has_ended, serving
from support import assert_matches_eager, trainer
from wholestep.errors import DeviceError
from wholestep.runtime.backends.remote.endpoint import Address, Endpoint
from wholestep.runtime.backends.remote.messages import encode_graph
from wholestep.runtime.backends.remote.session import Session

X = torch.arange(3.0)


def session_with(server):
    return Session(Endpoint.from_environment(Address.parse(server.address)))


def test_eight_clients_train_at_once_each_on_its_own_state(server, training_file):
    script = f"""
import sys, numpy as np, wholestep as ws
program, number = ws.load({str(training_file)!r}, device={server.device!r}), int(sys.argv[1])
print(flush=True)
sys.stdin.read()
x, y = np.full((8, 40), number / 8, "f"), np.full(8, number % 3)
print(*(program(x, y) for _ in range(10)))
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-c", script, str(number)] for number in range(8))
        clients = [stack.enter_context(subprocess.Popen(x, **pipes)) for x in commands]
        assert all(client.stdout.readline() for client in clients)
        assert len(server.workers()) >= 8
        for client in clients:
            client.stdin.close()
        for number, client in enumerate(clients):
            eager, x, y = trainer(), torch.full((8, 40), number / 8), torch.full((8,), number % 3)
            expected = [eager.step(x, y).item() for _ in range(10)]
            assert [*map(float, client.stdout.read().split())] == pytest.approx(expected, rel=1e-4)


def test_a_client_cannot_name_anothers_tensors_or_programs(server):
    first, second = session_with(server), session_with(server)
    graph = ws.trace(torch.neg, X).ir
    first.request({"do": "put", "put": ["0"]}, [X.numpy()])
    first.request({"do": "compile", "program": "1", "options": {}}, encode_graph(graph))
    for request in ({"do": "get", "get": ["0"]}, {"do": "describe", "program": "1"}):
        with pytest.raises(DeviceError, match="this session has no such"):
            second.request(request)
    second.request({"do": "drop", "names": ["0", "1"]})
    (kept,) = first.request({"do": "get", "get": ["0"]}, gives=[graph.outputs[0].type]).arrays
    assert kept.tolist() == X.tolist()
    assert TOKEN not in str(server.newest_worker().environ())


def test_it_takes_only_a_verified_graph_and_tensors_that_fit_it(server):
    session, weight = session_with(server), torch.ones(3)
    text, constants = encode_graph(ws.trace(lambda x: x * weight, X).ir)
    compiling = {"do": "compile", "program": "0", "options": {}}

    def with_op(op):
        data = json.loads(text.tobytes())
        data["graph"]["nodes"][0][0] = op
        return [np.frombuffer(json.dumps(data).encode(), np.uint8), constants]

    session.request(compiling, [text, constants])
    running = {"do": "run", "program": "0", "state": ["w"], "put": ["w"], "get": []}
    fits, short, none = X.numpy(), X.numpy()[:2], np.zeros(0, np.uint8)
    for header, arrays, problem in [
        (compiling, with_op("foreign"), "no file may hold"),
        (compiling, with_op("host_call"), "no file may hold"),
        (compiling, with_op("lt"), "is declared as"),
        (compiling, [np.frombuffer(pickle.dumps(X), np.uint8), constants], "Decode"),
        (compiling | {"code": "native"}, [text, constants], "unexpected keyword"),
        (running | {"put": []}, [fits, none], "no such tensor"),
        (running, [fits, short, none], "arguments do not fit"),
        (running, [short, fits, none], "state does not fit"),
        (running, [fits, fits, np.zeros(8, np.uint8)], "arguments do not fit"),
    ]:
        with pytest.raises(DeviceError, match=problem):
            session.request(header, arrays)
    assert session.is_open()


def test_damaged_messages_harm_nobody():
    script = Path(__file__).with_name("fuzz_messages.py")
    command = [sys.executable, script, "--rounds", "300", "--device", "ndarray"]
    environment = os.environ | {"PYTHONPATH": str(script.parents[3])}
    assert "refused" in subprocess.check_output(command, text=True, env=environment)


@pytest.mark.parametrize("token", ["wrong", TOKEN[:-1], TOKEN + "0", "ü\nX: y"], ids=range(4))
def test_a_wrong_token_starts_no_worker_and_can_be_mended(server, monkeypatch, token):
    compiled, sessions = ws.compile(torch.neg, server.device), server.log().count("connected")
    monkeypatch.setenv("WHOLESTEP_TOKEN", token)
    with pytest.raises(DeviceError, match="it refused the token"):
        compiled(X)
    assert server.log().count("connected") == sessions
    if token == "wrong":
        monkeypatch.setenv("WHOLESTEP_TOKEN", TOKEN)
        assert compiled(X).tolist() == (-X).tolist()


@pytest.mark.parametrize(
    ("variable", "value"),
    [("WHOLESTEP_TOKEN", " "), ("WHOLESTEP_REMOTE_TIMEOUT", "soon"), ("WHOLESTEP_TLS_CA", "none")],
)
def test_a_bad_setting_of_the_client_is_named(server, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(DeviceError, match=f"^{variable} is"):
        ws.compile(torch.neg, server.device)(X)


@pytest.mark.parametrize(
    ("options", "token", "problem"),
    [
        ([], "", "WHOLESTEP_TOKEN is not set"),
        (["--host", "0.0.0.0"], TOKEN, "beyond loopback the server needs TLS"),
        (["--certificate", "missing.pem"], TOKEN, "cannot use the certificate"),
        (["--device", "abacus"], TOKEN, "Unknown BURN_DEVICE override"),
        (["--max-memory-mb", "1"], TOKEN, "limit of 1 MB"),
    ],
    ids=["token", "host", "certificate", "device", "memory"],
)
def test_it_refuses_to_start(options, token, problem):
    settings = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"WHOLESTEP_TOKEN": token}
    with subprocess.Popen([*SERVE, *options], env=environment, **settings) as process:
        try:
            assert process.stdout.readline() == ""
            assert problem in process.stderr.read()
            assert process.wait() == 1
        finally:
            process.kill()


def test_a_client_leaves_tls_out_only_on_loopback():
    def uses_tls(host):
        return Endpoint.from_environment(Address(host, 1)).tls() is not None  # Connects to nothing.

    assert not any(map(uses_tls, ["127.0.0.1", "::1", "localhost"]))
    assert all(map(uses_tls, ["192.0.2.1", "localhost.example", "127.0.0.1.example"]))


def test_tls_needs_a_trusted_certificate_for_the_host(server, tmp_path, monkeypatch):
    authority, names = trustme.CA(), ("certificate", "key", "authority", "stranger")
    certificate, key, trusted, stranger = (tmp_path / name for name in names)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    authority.cert_pem.write_to_path(trusted)
    trustme.CA().cert_pem.write_to_path(stranger)
    with serving("--certificate", certificate, "--key", key, device="ndarray") as secure:
        for file, device, problem in [
            ("", secure.device, "If it uses TLS"),
            (stranger, secure.device, "certificate is not trusted"),
            (trusted, f"remote:localhost:{secure.port}", "certificate is not trusted"),
            (trusted, server.device, "does not answer in TLS"),
        ]:
            monkeypatch.setenv("WHOLESTEP_TLS_CA", str(file))
            with pytest.raises(DeviceError, match=problem):
                ws.compile(torch.neg, device=device)(X)
        compiled = assert_matches_eager(torch.neg, x := torch.randn(10**6), device=secure.device)
        assert compiled(-x).equal(x)
        assert "Traceback" not in secure.log()


def test_a_full_server_says_so_and_a_stopped_one_ends_its_workers():
    with serving("--max-clients", 1, device="ndarray") as server:
        first = session_with(server)
        with pytest.raises(DeviceError, match="limit of 1 clients"):
            session_with(server)
        del first
        eventually(lambda: "the connection was closed" in server.log())
        second, (worker,) = session_with(server), server.workers()
        server.process.send_signal(signal.SIGTERM)
        assert (server.process.wait(), has_ended(worker)) == (0, True)
        assert not second.is_open()
        with pytest.raises(DeviceError, match="the server was stopped"):
            second.request({"do": "greet"})
        assert "Traceback" not in server.log()
