"""The threads and the scratch memory that all programs of the process share.

Beside PyTorch, the threads are its own OpenMP pool. Those spin for a while after each eager op, so
a second pool would have to fight them for the cores.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ....lowering.cpu.emit.scheduler import Board

_OPENMP_LIBRARY = "libgomp.so.1"
_HUGE_PAGE = 2 << 20


class Block:
    """Pages that take no memory until they are touched, and are given back with the block."""

    def __init__(self, nbytes: int, has_host_calls: bool = False) -> None:
        self.nbytes, self.has_host_calls = nbytes, has_host_calls
        self.is_reserved = False
        self.pages = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        if nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            with contextlib.suppress(OSError):
                self.pages.madvise(mmap.MADV_HUGEPAGE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.pages))


class Team:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held for each call."""
        self._boards = Block(Board.SIZE * 8), Block(Board.SIZE * 8)
        # Each pool has its own board, or a late thread of ours could pass for one of OpenMP's.
        self.board, self.openmp_board = (block.address for block in self._boards)
        self._words = (ctypes.c_int64 * Board.SIZE).from_address(self.board)
        self.blocks: weakref.WeakSet[Block] = weakref.WeakSet()
        self._helpers: list[queue.SimpleQueue[Callable[[int], None]]] = []
        self.openmp = 0, 0
        """The addresses of `GOMP_parallel` and `omp_get_thread_num`, once they can be used."""
        self._may_use_openmp = True

    def scratch(self, nbytes: int, has_host_calls: bool) -> Block:
        """Native calls never overlap, so a block that is large enough serves many programs.

        Those with host calls have blocks apart, since another program may run during such a call.
        """
        with self.lock:
            free = (
                x for x in self.blocks if x.has_host_calls == has_host_calls and not x.is_reserved
            )
            fitting = [x for x in free if nbytes <= x.nbytes <= 4 * nbytes + _HUGE_PAGE]
            block = (
                min(fitting, key=lambda x: x.nbytes) if fitting else Block(nbytes, has_host_calls)
            )
            self.blocks.add(block)
        return block

    @contextlib.contextmanager
    def reserved(self, block: Block) -> Iterator[Block]:
        """Gives `block`, or another one if a call that is waiting for a host call is using it."""
        block = self.scratch(block.nbytes, has_host_calls=True) if block.is_reserved else block
        block.is_reserved = True
        try:
            yield block
        finally:
            block.is_reserved = False

    def find_openmp(self) -> None:
        if self._may_use_openmp and "torch" in sys.modules:
            self._may_use_openmp = False
            with contextlib.suppress(OSError, AttributeError):
                library = ctypes.CDLL(_OPENMP_LIBRARY, os.RTLD_NOLOAD)
                start, number = library.GOMP_parallel, library.omp_get_thread_num
                self.openmp = _address(start), _address(number)

    def wake(self, threads: int, help: Callable[[int], None]) -> None:
        """Without OpenMP: has each further thread call `help` with its number."""
        self._words[Board.OPEN] = threads
        while len(self._helpers) < threads - 1:
            self._helpers.append(queue.SimpleQueue())
            arguments = self._helpers[-1], len(self._helpers)
            threading.Thread(target=_serve, args=arguments, name="wholestep", daemon=True).start()
        for jobs in self._helpers[: threads - 1]:
            if jobs.empty():
                jobs.put(help)

    def close(self) -> None:
        self._words[Board.OPEN] = 0

    def after_fork(self) -> None:
        """The child has none of the threads, and OpenMP would wait for them for ever."""
        self.lock, self._helpers = threading.RLock(), []
        self.openmp, self._may_use_openmp = (0, 0), False


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _serve(jobs: queue.SimpleQueue[Callable[[int], None]], number: int) -> None:
    while True:
        jobs.get()(number)


team = Team()
os.register_at_fork(after_in_child=team.after_fork)
