"""Sends damaged messages to a server of its own, whose workers have a memory cap.

    PYTHONPATH=tests python tests/runtime/backends/remote/fuzz_messages.py --rounds 20000 --seed 1

Each has to be answered, or to end its session with a reason. No worker may crash, the server may
log no traceback, and another client's training has to go on exactly as it did undisturbed.
"""

import argparse
import collections
import contextlib
import os
import random
import socket
import struct

import numpy as np
from runtime.artifact.fuzz_reader import FIXTURE, damaged_bytes, damaged_json

import wholestep as ws
from remote_support import PATIENCE, TOKEN, serving
from wholestep.ir.graph import Role
from wholestep.runtime.artifact import file
from wholestep.runtime.backends.remote import messages
from wholestep.runtime.backends.remote.endpoint import Address, Endpoint
from wholestep.runtime.backends.remote.handshake import connect
from wholestep.runtime.backends.remote.link import LinkError
from wholestep.runtime.backends.remote.messages import LENGTH, Message
from wholestep.runtime.call.checked import without_checks

MEMORY_CAP_MB, SECONDS_CAP = 1500, 20
KINDS = {"graph": 40, "header": 30, "body": 20, "connection": 9, "length": 1}
"""How often each is damaged. A wrong length costs a new worker, so it is rare."""


def whole(message):
    return b"".join(messages.pieces(message))


def sealed(body):
    return LENGTH.pack(len(body)) + body


def conversation(graph):
    """Requests that compile a graph, run it, and ask for all else that can be asked for."""
    arguments, state, numbers = (
        [np.ones(x.shape, x.dtype) for x in graph.inputs_of(role)] for role in Role
    )
    names = [f"t{position}" for position in range(len(state))]
    packed = messages.number_format(graph).pack(*(x.item() for x in numbers))
    running = {"state": names, "put": names, "get": names}
    return [
        Message({"do": "compile", "program": "p", "options": {}}, messages.encode_graph(graph)),
        Message(
            {"do": "run", "program": "p", **running},
            [*state, *arguments, np.frombuffer(packed, np.uint8)],
        ),
        Message({"do": "put", "put": names}, state),
        Message({"do": "get", "get": names}),
        Message({"do": "describe", "program": "p"}),
        Message({"do": "drop", "names": ["other"]}),
    ]


class Client:
    def __init__(self, server):
        self._endpoint = Endpoint.from_environment(Address.parse(server.address))
        self._link = self.compiled = self.problem = None

    def send(self, data):
        """The outcome of one message."""
        self._link = link = self._link or connect(self._endpoint)
        try:
            for start in range(0, len(data) or 1, messages.PIECE_BYTES):
                link.send(data[start : start + messages.PIECE_BYTES])
            if len(data) >= LENGTH.size and LENGTH.unpack_from(data)[0] > len(data) - LENGTH.size:
                self._hang_up()
                return "abandoned"  # The server rightly waits for the rest.
            self.problem = messages.read(link.fill).header.get("error")
            return "refused" if self.problem else "answered"
        except LinkError as error:
            assert "does not have the length" in str(error) or "--max-seconds" in str(error), error
            self._hang_up()
            self.problem = str(error)
            return "ended"

    def _hang_up(self):
        self._link.close()
        self._link = self.compiled = None


def damaged_connection(server, rng):
    """Damages the opening request, or the WebSocket frame after it. It has no token."""
    opening = (
        f"GET {messages.PATH} HTTP/1.1\r\nHost: {server.address}\r\nUpgrade: websocket\r\n"
        "Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nAuthorization: Bearer wrong\r\n"
        f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n"
    ).encode() + rng.randbytes(40)
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(damaged_bytes(opening, rng))
            connection.shutdown(socket.SHUT_WR)
            assert not connection.recv(100).startswith(b"HTTP/1.1 101")
        return "refused"


def one_round(kind, client, requests, rng):
    if kind == "graph":
        header, (text, constants), _ = requests[0]
        text = np.frombuffer(damaged_json(text.tobytes(), rng), np.uint8)
        outcome = client.send(whole(Message(header | {"program": "other"}, [text, constants])))
        if outcome == "answered":
            client.send(whole(Message(requests[1].header | {"program": "other"}, requests[1][1])))
        return outcome
    if client.compiled is not requests:
        for request in requests:
            assert client.send(whole(request)) == "answered", client.problem
        client.compiled = requests
    data = whole(rng.choice(requests))
    if kind == "length":
        return client.send(damaged_bytes(data, rng))
    if kind == "body":
        return client.send(sealed(damaged_bytes(data[LENGTH.size :], rng)))
    end = 12 + struct.unpack_from("<I", data, LENGTH.size)[0]
    header = damaged_json(data[12:end], rng)
    return client.send(sealed(struct.pack("<I", len(header)) + header + data[end:]))


def fuzz(server, device, rounds, seed):
    # The other file has every op, and a compiler would take seconds for each sound variant of it.
    files = sorted(FIXTURE.parent.glob("*.wstep")) if device == "ndarray" else [FIXTURE]
    graphs = [without_checks(file.read(str(path)).traced.graph) for path in files]
    conversations = list(map(conversation, graphs))
    undisturbed, other = (ws.load(FIXTURE, server.device) for _ in range(2))
    inputs = [np.ones(x.metadata.shape, x.metadata.dtype) for x in other.arguments]
    checked = [*range(0, rounds - 1, 50), rounds - 1]
    expected = {number: undisturbed.named_results(inputs) for number in checked}
    client, outcomes = Client(server), collections.Counter()
    for number in range(rounds):
        rng = random.Random(f"{seed} {number}")
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        requests = conversations[number * len(conversations) // rounds]
        try:
            if kind == "connection":
                outcomes[kind, damaged_connection(server, rng)] += 1
            else:
                outcomes[kind, one_round(kind, client, requests, rng)] += 1
            if number in expected:
                np.testing.assert_equal(other.named_results(inputs), expected[number])
                assert "Traceback" not in server.log(), server.log()
        except BaseException as error:
            error.add_note(f"in round {number} of seed {seed}, of the kind {kind}")
            raise
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="ndarray", help="the server's")
    chosen = parser.parse_args()
    os.environ["WHOLESTEP_TOKEN"] = TOKEN
    os.environ.pop("WHOLESTEP_TLS_CA", None)
    limits = "--max-memory-mb", MEMORY_CAP_MB, "--max-seconds", SECONDS_CAP
    with serving(*limits, device=chosen.device) as started:
        found = fuzz(started, chosen.device, chosen.rounds, chosen.seed)
    for key, count in sorted(found.items()):
        print(*key, count)
