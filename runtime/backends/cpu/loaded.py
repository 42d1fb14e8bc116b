"""Code in memory, and the table of addresses that one call of it takes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence

import numpy as np

from ....ir.graph import Graph, Role
from ....ir.types import is_float
from ....lowering.cpu.emit.scheduler import Call
from ....lowering.fusion.kernels import Space
from .code import Code
from .llvm import Library, host_machine
from .team import team

_PAGE = 4096


class Loaded:
    def __init__(self, graph: Graph, code: Code) -> None:
        self.code, self._library = code, Library(code.object_code)
        counts = {Space(role.value): len(graph.inputs_of(role)) for role in Role}
        counts |= {Space.OUTPUT: len(graph.outputs), Space.CONSTANT: 1, Space.SCRATCH: 1}
        self.first: dict[str, int] = {}
        """For each space, the word of a call that holds its first address."""
        self.size = int(Call.BUFFERS)
        for space, count in counts.items():
            self.first[space], self.size = self.size, self.size + count
        addresses = {name: self._library.address(name) for name in {x[0] for x in code.steps}}
        words: list[int] = []
        self.starts = []
        """For each step, its first word in `steps`."""
        for name, tasks, places in code.steps:
            self.starts.append(len(words))
            words += [addresses[name], tasks, len(places)]
            for region, number, offset in places:
                words += [self.first[region] + number, offset]
        self.steps = np.array(words, np.int64)
        self.constants = np.frombuffer(code.constants, np.uint8)
        most_tasks = max((tasks for _, tasks, _ in code.steps), default=1)
        self.max_threads = min(most_tasks, host_machine().threads)
        self.per_thread = -(-code.thread_scratch_bytes // _PAGE) * _PAGE
        self.scratch = team.scratch(self.max_threads * self.per_thread + code.scratch_bytes)
        self.numbers = struct.Struct(
            "".join("d" if is_float(x.dtype) else "q" for x in graph.inputs_of(Role.NUMBER))
        )
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self.run = ctypes.CFUNCTYPE(None, pointer)(self._library.address("run"))
        self.help = ctypes.CFUNCTYPE(None, pointer, word, word)(self._library.address("help"))


class Frame:
    """Fill in the addresses of the arguments and the outputs, and call it, under `team.lock`."""

    def __init__(self, loaded: Loaded, state: Sequence[int]) -> None:
        team.find_openmp()
        self._loaded, first = loaded, loaded.first
        self.words = words = (ctypes.c_int64 * loaded.size)()
        self.arguments, self.outputs = first[Space.ARGUMENT], first[Space.OUTPUT]
        self._numbers = ctypes.create_string_buffer(loaded.numbers.size)
        words[Call.STEPS], words[Call.STEP_COUNT] = loaded.steps.ctypes.data, len(loaded.code.steps)
        words[Call.THREAD_SCRATCH], words[Call.THREAD_SCRATCH_BYTES] = (
            loaded.scratch.address,
            loaded.per_thread,
        )
        words[first[Space.SCRATCH]] = (
            loaded.scratch.address + loaded.max_threads * loaded.per_thread
        )
        words[first[Space.CONSTANT]] = loaded.constants.ctypes.data
        words[first[Space.STATE] : first[Space.STATE] + len(state)] = list(state)
        for number in range(loaded.numbers.size // 8):
            words[first[Space.NUMBER] + number] = ctypes.addressof(self._numbers) + 8 * number
        self._address = ctypes.addressof(words)
        self._setting: tuple[int, tuple[int, int]] | None = None
        self._own_threads = 0

    def call(self, numbers: Sequence[float], threads: int) -> None:
        loaded = self._loaded
        if not loaded.code.steps:
            return None
        loaded.numbers.pack_into(self._numbers, 0, *numbers)
        if (threads, team.openmp) != self._setting:
            self._use(threads)
        if not self._own_threads:
            return loaded.run(self._address)
        count = self._own_threads
        try:
            team.wake(count, lambda number: loaded.help(team.board, number, count))
            loaded.run(self._address)
        finally:
            team.close()

    def _use(self, threads: int) -> None:
        self.words[Call.THREADS] = count = min(threads, self._loaded.max_threads)
        self.words[Call.START_TEAM], self.words[Call.THREAD_NUMBER] = openmp = team.openmp
        self.words[Call.BOARD] = team.openmp_board if openmp[0] else team.board
        self._own_threads = count if count > 1 and not openmp[0] else 0
        self._setting = threads, openmp
