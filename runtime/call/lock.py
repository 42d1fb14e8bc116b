"""The turns that are not calls. `ir/program/turns.py` decides who waits for whom."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ...ir.interrupts import Abandonable
from ...ir.program.turns import Footprint, capturing, holding
from ..backend import Backend
from ..releases import moved_names_explained

ONE_AT_A_TIME = "the back ends that are not thread-safe"
"""A place that all their work writes. Their programs may share scratch memory or a connection."""
_COMPILER, _EVERYTHING = Footprint(writes={"the compiler"}), Footprint(is_exclusive=True)


@contextmanager
def compiling() -> Iterator[None]:
    """One thread at a time captures or compiles. Calls of compiled code go on meanwhile.

    What a capture has reached stays unchanged to the end of the block, so its first call fits.
    """
    with Abandonable(), holding(_COMPILER), capturing(), moved_names_explained():
        yield


def using(
    backend: Backend, state: object = None, writes: bool = False
) -> AbstractContextManager[None]:
    """For work other than a call on this back end, and on this state of a loaded program."""
    written: set[Hashable] = {id(state)} if writes else set()
    if not backend.is_thread_safe:
        written.add(ONE_AT_A_TIME)
    return holding(Footprint(reads={id(state)}, writes=written))


def alone() -> AbstractContextManager[None]:
    """No other thread calls, captures or compiles."""
    return holding(_EVERYTHING)
