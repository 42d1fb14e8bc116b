"""Code in memory, and the table of addresses that one call of it takes."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ....ir.graph import Graph, Role
from ....ir.ops import may_never_end
from ....ir.types import is_float, round_up
from ....lowering.cpu.emit.scheduler import Call
from ....lowering.fusion.kernels import Space
from ...cores import core_count, shared_cores
from .code import Code
from .llvm import Library
from .polling import Poller
from .team import PAGE, Block, team

if TYPE_CHECKING:
    from torch import Tensor


class Loaded:
    def __init__(self, graph: Graph, code: Code) -> None:
        self.code, self._library = code, Library(code.objects)
        counts = {Space(role.value): len(graph.inputs_of(role)) for role in Role}
        counts |= {Space.OUTPUT: len(graph.outputs), Space.CONSTANT: 1, Space.SCRATCH: 1}
        counts[Space.KEPT] = sum(len(job.buffers) for job in code.jobs)
        self.first: dict[str, int] = {}
        """For each space, the word of a call that holds its first address."""
        self.size = int(Call.BUFFERS)
        for space, count in counts.items():
            self.first[space], self.size = self.size, self.size + count
        steps = *code.steps, *code.setup
        addresses = {name: self._library.address(name) for name in {x[0] for x in steps}}
        words: list[int] = []
        starts = []
        for name, tasks, places in steps:
            starts.append(len(words))
            words += [addresses[name], tasks, len(places)]
            for region, number, offset in places:
                words += [self.first[region] + number, offset]
        self.steps = np.array(words, np.int64)
        self.step_addresses = (self.steps.ctypes.data + 8 * np.array(starts, np.int64)).tolist()
        self.constants = np.frombuffer(code.constants, np.uint8)
        self.max_threads = min(code.most_tasks, core_count())
        self.polls = any(map(may_never_end, graph.nodes))
        self.per_thread = round_up(code.thread_scratch_bytes, PAGE)
        nbytes = self.max_threads * self.per_thread + code.scratch_bytes
        self.scratch = team.scratch(nbytes)
        self.numbers = struct.Struct(
            "".join("d" if is_float(x.dtype) else "q" for x in graph.inputs_of(Role.NUMBER))
        )
        pointer, word = ctypes.c_void_p, ctypes.c_int64
        self.run = ctypes.CFUNCTYPE(None, pointer)(self._library.address("run"))
        self.help = ctypes.CFUNCTYPE(None, pointer, word, word)(self._library.address("help"))

    @property
    def state_in_use(self) -> set[int]:
        """The state that calls touch. The rest is read by jobs alone, or not at all."""
        places = (place for _, _, own in self.code.steps for place in own)
        return {number for space, number, _ in places if space == Space.STATE}


class Frame:
    """The table of one call at a time. Other frames, also of this code, may run beside it."""

    def __init__(self, loaded: Loaded, state: Sequence[int]) -> None:
        team.find_openmp()
        self._loaded, first = loaded, loaded.first
        self.words = words = (ctypes.c_int64 * loaded.size)()
        self.arguments, self.outputs = first[Space.ARGUMENT], first[Space.OUTPUT]
        self.kept, self.held = first[Space.KEPT], dict[int, object]()
        """The first word for kept buffers, and what keeps those alive."""
        self._numbers = ctypes.create_string_buffer(loaded.numbers.size)
        words[Call.STEPS], words[Call.STEP_COUNT] = loaded.steps.ctypes.data, len(loaded.code.steps)
        self._use_scratch(loaded.scratch)
        words[first[Space.CONSTANT]] = loaded.constants.ctypes.data
        words[first[Space.STATE] : first[Space.STATE] + len(state)] = list(state)
        for number in range(loaded.numbers.size // 8):
            words[first[Space.NUMBER] + number] = ctypes.addressof(self._numbers) + 8 * number
        self._address = ctypes.addressof(words)
        self._own_threads = 0
        self._poller = Poller(words) if loaded.polls else None

    def _use_scratch(self, block: Block) -> None:
        """The threads' own scratch memory comes first in the block, and then the plan's."""
        words, loaded = self.words, self._loaded
        words[Call.THREAD_SCRATCH] = block.address
        words[Call.THREAD_SCRATCH_BYTES] = loaded.per_thread
        words[loaded.first[Space.SCRATCH]] = block.address + loaded.max_threads * loaded.per_thread
        self._block = block
        self._setting: tuple[int, tuple[int, int]] | None = None

    def call(
        self, numbers: Sequence[float], threads: int, arguments: Sequence[Tensor] = ()
    ) -> None:
        """Only host calls look at `arguments`. Kernels use the addresses in `words`."""
        if not self._loaded.code.steps:  # The scheduler runs at least one.
            return
        self._loaded.numbers.pack_into(self._numbers, 0, *numbers)
        busy, block = team.busy, self._block
        try:
            while busy.setdefault(block, self) is not self:
                self._use_scratch(block := team.scratch(self._loaded.scratch.nbytes))
            if len(busy) > 1:  # Teams that outnumber the cores would spin against each other.
                threads = min(threads, max(shared_cores() // len(busy), 1))
            if (threads, team.openmp) != self._setting:
                self._use(threads)
            self._run(arguments)
            del busy[block]
        except BaseException:
            if busy.get(block) is self:
                del busy[block]
            raise

    def _run(self, arguments: Sequence[Tensor]) -> None:
        return self._run_steps() if self._poller is None else self._poller.run(self._run_steps)

    def _run_steps(self) -> None:
        loaded, count = self._loaded, self._own_threads
        if not count:
            return loaded.run(self._address)
        helpers = team.helpers()
        self.words[Call.BOARD] = board = helpers.board
        try:
            helpers.wake(count, lambda number: loaded.help(board, number, count))
            loaded.run(self._address)
        finally:
            helpers.close()
            team.idle_helpers.append(helpers)

    def _use(self, threads: int) -> None:
        self.words[Call.THREADS] = count = min(threads, self._loaded.max_threads)
        self.words[Call.START_TEAM], self.words[Call.THREAD_NUMBER] = openmp = team.openmp
        self.words[Call.BOARD] = self._block.board
        self._own_threads = count if count > 1 and not openmp[0] else 0
        self._setting = threads, openmp
