"""Keeps the pages of XLA's scratch memory from one call to the next.

XLA allocates a program's temporaries as one block per call. glibc maps a block over 32 MB afresh
each time, and faulting its pages in takes a tenth of a large step. But glibc first looks for a free
hole in its heap. So we hold a block of the heap, and free it for just the length of a call.

This changes no setting of the allocator. Should XLA not take the hole, the call is merely slower.
"""

from __future__ import annotations

import ctypes
import functools
import platform
import threading
import weakref
from collections.abc import Sequence
from typing import Any

_LARGEST_HEAP_BLOCK = 32 << 20
# Below the size from which glibc may map a request, so that these lie end to end in the heap.
_PIECE = 96 << 10
# Small allocations can settle in the hole before XLA's does.
_SLACK = 2 << 20
_ALIGNMENT_ROOM = 1024
_HEAP_REACH = 1 << 40
# The hole is made anew at these counts of misses: rarely, since each time the heap grows.
_MISSES_THAT_REBUILD = (2, 5, 10, 30, 300)


@functools.cache
def _libc() -> Any:
    libc = ctypes.PyDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    libc.free.restype, libc.free.argtypes = None, [ctypes.c_void_p]
    return libc


class Scratch:
    """A context manager, to be entered around a call."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes, self._libc = nbytes, _libc()
        self._misses = 0
        self._make_hole()

    def _make_hole(self) -> None:
        malloc, free = self._libc.malloc, self._libc.free
        # Earlier holes are filled first, so go on until a long enough run is unbroken.
        count = (self.nbytes + _SLACK) // _PIECE + 2
        pieces, run = (ctypes.c_void_p * (8 * count))(), 0
        for total in range(1, len(pieces) + 1):
            piece = pieces[total - 1] = malloc(_PIECE)
            follows = total > 1 and piece and 0 < piece - pieces[total - 2] <= _PIECE + 32
            run = run + 1 if follows else 1
            if run == count or not piece:
                break
        # The last piece stays, or the hole would join the heap's top and be given back.
        self._fence = pieces[total - 1] or 0
        for index in range(total - 1):
            free(pieces[index])
        self._block = malloc(self.nbytes + _ALIGNMENT_ROOM) or 0

    def __enter__(self) -> None:
        if _is_main_thread():
            block, self._block = self._block, 0
            self._libc.free(block)

    def __exit__(self, *_: object) -> None:
        if self._block or not _is_main_thread():
            return
        self._block = self._libc.malloc(self.nbytes + _ALIGNMENT_ROOM) or 0
        # Mapped memory lies far above the heap. Something lasting may have settled in the hole.
        if self._block - self._fence > _HEAP_REACH:
            self._misses += 1
            if self._misses in _MISSES_THAT_REBUILD:
                self._release()
                self._make_hole()

    def _release(self) -> None:
        block, fence, self._block, self._fence = self._block, self._fence, 0, 0
        self._libc.free(block)
        self._libc.free(fence)

    __del__ = _release


def _is_main_thread() -> bool:
    """Only the main thread's heap can hold such a block."""
    return threading.current_thread() is threading.main_thread()


def has_room(sizes: Sequence[int]) -> bool:
    """Whether the allocator would give blocks of these sizes together."""
    malloc, free = _raw_allocator()
    blocks = [malloc(size) for size in sizes]
    for block in blocks:
        free(block)
    return all(blocks)


@functools.cache
def _raw_allocator() -> tuple[Any, Any]:
    pointer, api = ctypes.c_void_p, ctypes.pythonapi
    malloc = ctypes.PYFUNCTYPE(pointer, ctypes.c_size_t)(("PyMem_RawMalloc", api))
    return malloc, ctypes.PYFUNCTYPE(None, pointer)(("PyMem_RawFree", api))


_held: weakref.WeakSet[Scratch] = weakref.WeakSet()


def scratch_for(nbytes: int) -> Scratch | None:
    """Programs share a block, as only the main thread uses it. It lives as long as one of them."""
    if nbytes < _LARGEST_HEAP_BLOCK or not _is_main_thread() or platform.libc_ver()[0] != "glibc":
        return None
    scratch = next((held for held in _held if held.nbytes >= nbytes), None)
    if scratch is None and has_room([nbytes]):
        scratch = Scratch(nbytes)
        _held.add(scratch)
    return scratch
