"""The threads and the scratch memory that a call takes for as long as it runs.

Beside PyTorch, the threads are its own OpenMP pool. Those spin for a while after each eager op, so
a second pool would have to fight them for the cores.
"""

from __future__ import annotations

import ctypes
import mmap
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ....ir.forks import is_forked, on_fork
from ....ir.types import round_up
from ....lowering.cpu.emit.scheduler import Board
from ...arrays import out_of_memory
from ...cores import loaded_openmp, unpinned

PAGE = 4096
_HUGE_PAGE = 2 << 20
_BOARD_BYTES = round_up(Board.SIZE * 8, PAGE)


def suits_huge_pages(nbytes: int) -> bool:
    return nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")


def ask_for_huge_pages(address: int, nbytes: int) -> None:
    """A fault for each small page of fresh memory adds a quarter to a product that fills it."""
    start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    ctypes.pythonapi.madvise(start, ctypes.c_size_t(nbytes), mmap.MADV_HUGEPAGE)


class Block:
    """Pages that take no memory until they are touched, and are given back with the block.

    They hold a board for the threads of the call that is using the block, and then its scratch.
    """

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        try:
            self.pages = mmap.mmap(-1, _BOARD_BYTES + nbytes, access=mmap.ACCESS_COPY)
        except (OSError, OverflowError) as error:
            raise out_of_memory(nbytes) from error
        self.board = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))
        self.address = self.board + _BOARD_BYTES
        if suits_huge_pages(nbytes):
            ask_for_huge_pages(self.board, len(self.pages))


class Helpers:
    """Threads of our own, for one call at a time, where there is no OpenMP to borrow."""

    def __init__(self) -> None:
        # Not a block's board: one of these threads may wake after its call has ended.
        self._block = Block(0)
        self.board = self._block.board
        self._words = (ctypes.c_int64 * Board.SIZE).from_address(self.board)
        self._jobs: list[queue.SimpleQueue[Callable[[int], None]]] = []

    def wake(self, threads: int, help: Callable[[int], None]) -> None:
        """Has each further thread call `help` with its number."""
        self._words[Board.OPEN] = threads
        while len(self._jobs) < threads - 1:
            self._jobs.append(queue.SimpleQueue())
            arguments = self._jobs[-1], len(self._jobs)
            thread = threading.Thread(target=_serve, args=arguments, name="wholestep", daemon=True)
            with unpinned():
                thread.start()
        for jobs in self._jobs[: threads - 1]:
            if jobs.empty():
                jobs.put(help)

    def close(self) -> None:
        self._words[Board.OPEN] = 0


class Team:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self.busy: dict[Block, object] = {}
        """Each block that a call is using, with its frame. `setdefault` takes one atomically."""
        self.idle_helpers: list[Helpers] = []
        self.openmp = 0, 0
        """The addresses of `GOMP_parallel` and `omp_get_thread_num`, once they can be used."""
        self._may_use_openmp = True

    def scratch(self, nbytes: int) -> Block:
        """A block that no call is using. One that is large enough serves many programs in turn."""
        with self._lock:
            free = (x for x in self.blocks if x not in self.busy)
            fitting = [x for x in free if nbytes <= x.nbytes <= 4 * nbytes + _HUGE_PAGE]
            block = min(fitting, key=lambda x: x.nbytes) if fitting else Block(nbytes)
            self.blocks.add(block)
        return block

    def helpers(self) -> Helpers:
        """The caller gives them back to `idle_helpers`."""
        try:
            return self.idle_helpers.pop()
        except IndexError:
            return Helpers()

    def find_openmp(self) -> None:
        if self._may_use_openmp and "torch" in sys.modules:
            self._may_use_openmp = False
            if not is_forked() and (library := loaded_openmp()) is not None:
                self.openmp = _address(library.GOMP_parallel), _address(library.omp_get_thread_num)

    def after_fork(self) -> None:
        """The child has none of the threads, and OpenMP would wait for them for ever."""
        self._lock, self.idle_helpers, self.busy = threading.RLock(), [], {}
        self.openmp, self._may_use_openmp = (0, 0), False


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _serve(jobs: queue.SimpleQueue[Callable[[int], None]], number: int) -> None:
    while True:
        jobs.get()(number)


team = Team()
on_fork(after_in_child=team.after_fork)
