"""The process that serves one client: `python -m` this, with the server's socket as its input.

No other client's data is ever in it, so whatever a graph does to it harms only its own client.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....ir.errors import (
    DeviceError,
    InvalidGraphError,
    OutOfMemoryError,
    StateLostError,
    WholestepError,
)
from ....ir.graph import Graph, Role
from ....ir.options import Options
from ....ir.program.environment import Run
from ....ir.program.file_form.graphs import encode_source
from ....ir.program.file_form.text import MalformedError, expect, label
from ....ir.types import UINT8, Array, TensorType
from ....ir.value import ancestors
from ...arrays import aligned_empty, to_array
from ...cache.compiler import Compiler
from ...call.checked import CheckedExecutable
from ...devices import Device
from ...local_store import LocalStore, torch_place
from . import messages
from .limits import Limits
from .messages import Message, type_of

_PR_SET_PDEATHSIG = 1


class _Binding(NamedTuple):
    names: list[str]
    moves: int
    run: Run


class _Program:
    def __init__(self, graph: Graph, executable: CheckedExecutable) -> None:
        self.graph, self.executable = graph, executable
        self.numbers = messages.number_format(graph)
        self.takes = [value.type for value in graph.inputs_of(Role.ARGUMENT)]
        self.takes.append(TensorType(UINT8, (self.numbers.size,)))
        self.binding: _Binding | None = None


class Worker:
    """Answers requests. Compiled code checks nothing, so all that it is given is checked here."""

    def __init__(self, device: Device, limits: Limits) -> None:
        self._device, self._limits = device, limits
        self._store = LocalStore({}, device.backend, torch_place(device))
        self._types: dict[str, TensorType] = {}
        self._programs: dict[str, _Program] = {}
        self._requests: dict[str, Callable[..., Message]] = {
            "greet": self._greet,
            "compile": self._compile,
            "put": self._put,
            "get": self._get,
            "run": self._run,
            "drop": self._drop,
            "describe": self._describe,
            "remark": self._remark,
            "time": self._time,
        }

    def answer(self, request: Message) -> Message:
        fields = dict(request.header)
        return self._requests[fields.pop("do")](request.arrays, **fields)

    def _greet(self, _: Sequence[Array]) -> Message:
        return Message({"device": self._device.name})

    def _graph(self, arrays: Sequence[Array]) -> Graph:
        limits = self._limits
        if (megabytes := sum(x.nbytes for x in arrays) / 1e6) > limits.max_graph_mb:
            raise DeviceError(
                f"the graph and its constants take {megabytes:.1f} MB, which is over the limit of "
                f"{limits.max_graph_mb} MB (--max-graph-mb)."
            )
        graph = messages.decode_graph(*arrays)
        held = sum(value.type.nbytes for value in (*graph.call_inputs(), *graph.outputs)) / 1e6
        if held > limits.max_memory_mb:
            raise OutOfMemoryError(f"the graph's inputs and outputs take {held:.0f} MB")
        return graph

    def _compile(self, arrays: Sequence[Array], program: str, options: dict[str, Any]) -> Message:
        graph = self._graph(arrays)
        # A client may replace any of its tensors, and the arrays here have no version counters.
        settings = Options(**options | {"frozen": False})
        device = self._device.using(self._device.backend.configured(settings))
        executable = Compiler().compile(graph, device)
        self._programs[label(program)] = _Program(graph, executable)
        inner = executable.inner
        return Message({"fallbacks": [*inner.fallbacks], "scratch_bytes": inner.scratch_bytes})

    def _put(self, arrays: Sequence[Array], put: list[str]) -> Message:
        expect(len(put) == len(arrays), "it has more or fewer tensors than names")
        self._forget_tensors([*map(label, put)])
        for name, array in zip(put, arrays, strict=True):
            self._store.held[name], self._types[name] = array, type_of(array)
        return Message({})

    def _get(self, _: Sequence[Array], get: list[str]) -> Message:
        self._require_tensors(get)
        return _with_arrays([*map(self._store.read, get)])

    def _drop(self, _: Sequence[Array], names: list[str]) -> Message:
        self._forget_tensors(names)
        for name in names:
            self._programs.pop(name, None)
        return Message({})

    def _forget_tensors(self, names: Sequence[str]) -> None:
        if not (held := self._types.keys() & names):
            return
        for program in self._programs.values():
            if program.binding is not None and not held.isdisjoint(program.binding.names):
                program.binding = None
        for name in held:
            del self._store.held[name], self._types[name]

    def _require_tensors(self, names: Sequence[str]) -> None:
        expect(all(name in self._types for name in names), "this session has no such tensor")

    def _program(self, name: str) -> _Program:
        expect(name in self._programs, "this session has no such program")
        return self._programs[name]

    def _run(
        self,
        arrays: Sequence[Array],
        program: str,
        state: list[str],
        put: list[str],
        get: list[str],
    ) -> Message:
        found, given = self._program(program), arrays[len(put) :]
        expect([*map(type_of, given)] == found.takes, "its arguments do not fit the graph")
        if put:
            self._put(arrays[: len(put)], put)
        run = self._bound(found, state)
        self._require_tensors(get)
        try:
            outputs = run(given[:-1], found.numbers.unpack(given[-1].data))
            return _with_arrays([*outputs, *map(self._store.read, get)])
        except Exception as error:
            if found.graph.updates:  # Nobody knows how much of the state has been written.
                raise StateLostError(_cause(error, self._limits).rstrip(".")) from None
            found.binding = None
            raise

    def _bound(self, program: _Program, names: list[str]) -> Run:
        binding, store, graph = program.binding, self._store, program.graph
        if binding is not None and (binding.names, binding.moves) == (names, store.moves):
            return binding.run
        program.binding, values = None, graph.inputs_of(Role.STATE)
        expect(len(set(names)) == len(names) == len(values), "its state does not fit the graph")
        read = set(ancestors(graph.roots))
        for name, value in zip(names, values, strict=True):
            if name not in self._types and value not in read:  # Such as a new gradient.
                (blank := aligned_empty(value.type)).fill(0)
                self._put([blank], [name])
            self._require_tensors([name])
            expect(self._types[name] == value.type, "its state does not fit the graph")
        run = program.executable.bind_stored(store, names)
        program.binding = _Binding(names, store.moves, run)
        return run

    def _describe(self, _: Sequence[Array], program: str) -> Message:
        executable = self._program(program).executable
        launches = [
            [x.name, x.ops, [*map(encode_source, x.sources)], x.flops, x.bytes_moved, x.library]
            for x in executable.inner.launches
        ]
        return Message({"launches": launches, "listing": executable.inner.listing()})

    def _remark(self, arrays: Sequence[Array]) -> Message:
        return Message({"remark": self._device.backend.remark(self._graph(arrays))})

    def _time(self, _: Sequence[Array], program: str) -> Message:
        return Message({"seconds": self._program(program).executable.inner.time_launches()})


def _with_arrays(values: Sequence[Any]) -> Message:
    arrays = list(map(to_array, values))
    return Message({}, arrays, _head_for(*map(type_of, arrays)))


@functools.lru_cache(maxsize=64)
def _head_for(*types: TensorType) -> bytes:
    return messages.head_of({}, types)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


def _cause(error: Exception, limits: Limits) -> str:
    if _is_out_of_memory(error):
        own = f" ({str(error).rstrip('.')})" if isinstance(error, OutOfMemoryError) else ""
        return f"the request needs more memory than {limits.memory}{own}."
    if isinstance(error, MalformedError | InvalidGraphError):
        return f"the request is malformed: {str(error)[:500]}."
    if isinstance(error, WholestepError):
        return str(error)
    detail = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    return f"the request failed ({detail!r})."


def _confine(server: int, limits: Limits) -> None:
    # Unlike a limit on address space, this one does not count what a GPU's driver only reserves.
    resource.setrlimit(resource.RLIMIT_DATA, (limits.max_memory_mb * 10**6,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash leaves no client's data on disk.
    # If the whole machine runs out of memory, the kernel is to end a worker and not the server.
    Path("/proc/self/oom_score_adj").write_text("1000")
    # Inside an endless loop, it would never see that a killed server's socket has closed.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != server:
        sys.exit()


def main(server: int, device: str, limits: Limits) -> None:
    _confine(server, limits)
    logging.getLogger("wholestep").setLevel(logging.ERROR)  # No status line in the server's log.
    connection, worker = socket.socket(fileno=sys.stdin.fileno()), None
    incoming: Any = sys.stdin.buffer

    def fill(room: memoryview) -> None:
        if incoming.readinto(room) < len(room):
            raise ConnectionError

    def reply() -> Message:
        nonlocal worker
        try:
            request = messages.read(fill)
            worker = worker or Worker(Device(device), limits)
            header, arrays, head = worker.answer(request)
            return Message(header, arrays, head or messages.head_of(header, ()))
        except ConnectionError:
            raise
        except Exception as error:  # A malformed request can cause any.
            kind = OutOfMemoryError if _is_out_of_memory(error) else type(error)
            return Message({"error": _cause(error, limits), "kind": kind.__name__})

    try:
        while True:
            for piece in messages.pieces(reply()):
                connection.sendall(piece)
    except ConnectionError:
        return


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Limits(*map(int, sys.argv[3:])))
