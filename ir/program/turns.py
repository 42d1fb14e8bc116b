"""Lets threads work side by side, except where one writes what another reads or writes.

Calls, compilations and captures each take a turn, by adding an entry to `turns`. One that finds no
other entry there goes ahead, so a lone thread takes no lock and compares nothing. Any other waits
for the turns that conflict with its own, in order of arrival. This relies on the GIL, which makes
each operation on a dict atomic.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..errors import WholestepError
from ..forks import on_fork

# An interrupt can strike between the end of a turn and its notice to those who wait.
_RECHECK_SECONDS = 0.1


class Span(NamedTuple):
    start: int
    end: int
    is_written: bool


@dataclass(eq=False)
class Footprint:
    """What one turn touches. A place is any key for a part of an object, or for a resource."""

    reads: Set[Hashable] = frozenset()
    writes: Set[Hashable] = frozenset()
    changes: Set[Hashable] = frozenset()
    """The objects that it writes to, as `watch` names them."""
    watches: Set[Hashable] = frozenset()
    """The objects that a capture has reached. Other threads may read them, and not change them."""
    find_spans: Callable[[], Iterable[Span]] = tuple
    """The memory of its tensors. It takes long to find, and matters only beside a writer of any."""
    writes_memory: bool = False
    is_exclusive: bool = False
    may_block = True

    def footprint(self, key: Any) -> Footprint:
        return self

    @functools.cached_property
    def _spans(self) -> list[Span]:
        return sorted(self.find_spans())

    @functools.cached_property
    def _written(self) -> tuple[list[int], list[int]]:
        """The starts of the written spans, and the furthest end up to each."""
        written = [span for span in self._spans if span.is_written]
        return [x.start for x in written], [*itertools.accumulate((x.end for x in written), max)]

    def disturbs(self, other: Footprint) -> bool:
        if self.is_exclusive or not (
            self.writes.isdisjoint(other.reads)
            and self.writes.isdisjoint(other.writes)
            and self.changes.isdisjoint(other.watches)
        ):
            return True
        if self.writes_memory and other._spans:
            starts, ends = self._written
            for start, end, _ in other._spans:
                if (earlier := bisect.bisect_left(starts, end)) and ends[earlier - 1] > start:
                    return True
        return False


class User(Protocol):
    """Whatever takes turns: a program, or a footprint that stands for itself."""

    @property
    def may_block(self) -> bool:
        """False if it only reads."""

    def footprint(self, key: Any) -> Footprint:
        """That of its turn under this key, which for a program is the call."""


turns: dict[Any, list[Any]] = {}
"""Each turn, in order of arrival, as `[user, thread]`. Its footprint is appended once known."""
waiting: dict[Hashable, list[Any]] = {}
"""Those that have not begun. Whoever ends a turn calls `notify` unless this is empty."""
_changed = threading.Condition()


def _footprint(key: Hashable, turn: list[Any]) -> Footprint:
    if len(turn) == 2:
        turn.append(turn[0].footprint(key))
    return turn[2]


def _blocking_threads(key: Hashable, turn: list[Any]) -> set[int]:
    user, thread, *_ = turn
    others, found = turns.copy(), set()
    # A thread that is within another turn goes before those who wait, as they may wait for that.
    is_next = sum(other[1] == thread for other in others.values()) > 1
    for other_key, other in others.items():
        is_next = is_next or other is turn
        if other[1] == thread or (is_next and other_key in waiting):
            continue
        if user.may_block or other[0].may_block:
            ours, theirs = _footprint(key, turn), _footprint(other_key, other)
            if ours.disturbs(theirs) or theirs.disturbs(ours):
                found.add(other[1])
    return found


def _is_deadlocked(thread: int, blocking: set[int]) -> bool:
    seen: set[int] = set()
    while blocking and thread not in blocking:
        seen |= blocking
        stuck = [(key, turn) for key, turn in waiting.items() if turn[1] in blocking]
        blocking = set().union(*itertools.starmap(_blocking_threads, stuck)) - seen
    return bool(blocking)


def wait_for(key: Any) -> None:
    """Returns once this turn may begin."""
    if not any(turn[0].may_block for turn in turns.copy().values()):
        return
    turn = turns[key]
    with _changed:
        try:
            while blocking := _blocking_threads(key, turn):
                if key not in waiting:
                    waiting[key] = turn
                    _changed.notify_all()  # Others have taken this turn for one that has begun.
                    continue
                if _is_deadlocked(turn[1], blocking):
                    raise WholestepError(
                        "two threads are each in a compiled call or a capture, and each needs what "
                        "the other holds, as when custom ops call compiled code. Call each "
                        "function once before the threads start, or put one lock around both."
                    )
                _changed.wait(_RECHECK_SECONDS)
        finally:
            waiting.pop(key, None)


def notify() -> None:
    with _changed:
        _changed.notify_all()


@contextlib.contextmanager
def holding(user: User, key: Hashable | None = None) -> Iterator[None]:
    """A turn for the length of the block. Turns of one thread never wait for each other."""
    key = object() if key is None else key
    try:
        turns[key] = [user, threading.get_ident()]
        if len(turns) > 1:
            wait_for(key)
        yield
        del turns[key]
    finally:
        turns.pop(key, None)
        if waiting:
            notify()


class _Capture(threading.local):
    watches: set[Hashable] | None = None


_capture = _Capture()


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """The turn of a capture. It starts with nothing, and `watch` adds to it."""
    if _capture.watches is not None:  # An enclosing one goes on.
        yield
        return
    watches: set[Hashable] = set()
    try:
        _capture.watches = watches
        with holding(Footprint(watches=watches)):
            yield
    finally:
        _capture.watches = None


def watch(value: object, *key: Hashable) -> None:
    """Keeps other threads' calls from changing `value`, or this key of it, during this capture.

    Call it before looking into the object, since it waits for a call that is changing it now.
    """
    if (watches := _capture.watches) is not None:
        added: set[Hashable] = {(id(value), *key) if key else id(value)}
        watches |= added
        thread = threading.get_ident()
        if any(turn[1] != thread and turn[0].may_block for turn in turns.copy().values()):
            with holding(Footprint(watches=added)):
                pass


def _after_fork() -> None:
    """The child has only the thread that forked."""
    global _changed
    _changed, thread = threading.Condition(), threading.get_ident()
    waiting.clear()
    for key in [key for key, turn in turns.items() if turn[1] != thread]:
        del turns[key]


on_fork(after_in_child=_after_fork)
