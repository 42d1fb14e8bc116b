"""The net effect of a step on Python objects, from the writes that the tracer has held back."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from operator import is_not
from typing import Any, NamedTuple

from ...ir.program.guards import is_same
from ...ir.program.origins import MISSING, Field, builtin_base, store
from ..binding import fields
from ..binding.slots import contents
from ..tracing.natives import EVERY_KEY
from ..tracing.outer import Outer, contents_of, refill, stored_items
from ..tracing.state import OuterState


class Assignment(NamedTuple):
    outer: Outer
    key: Any
    old: Any
    new: Any

    @property
    def label(self) -> str:
        return self.outer.label_of(self.key)

    @property
    def was_read(self) -> bool:
        return self.key in self.outer.reads

    def target(self) -> tuple[Outer, Any]:
        """A class has to be told of a new attribute, so its dict is never written directly."""
        holder = self.outer.holder
        if holder is not None and isinstance(holder.value, type):
            return holder, fields.class_attribute(self.key)
        return self.outer, self.key

    def apply(self) -> None:
        outer, key = self.target()
        store(outer.value, key, self.new)


class Update(NamedTuple):
    """Items that are added to a container, or that replace all its contents."""

    outer: Outer
    new: list[Any]
    replaces: bool

    @property
    def label(self) -> str:
        return self.outer.label

    @property
    def function(self) -> Any:
        base = builtin_base(self.outer.value)
        return refill if self.replaces else base.update if base is set else base.extend

    def apply(self) -> None:
        self.function(self.outer.value, self.new)


Change = Assignment | Update


def changes_of(state: OuterState) -> Iterator[Change]:
    """In the order of each object's first write."""
    written = dict.fromkeys(outer for outer, _ in state.written)
    unseen = dict.fromkeys(filter(_was_changed_unseen, state.records()))
    for outer in written | unseen:
        if outer.unwatched is EVERY_KEY:
            continue
        if outer.is_refilled or outer in unseen or not outer.is_written:
            yield from _whole_change(state, outer)
        else:
            yield from _assignments(state, outer, outer.writes)
            if outer.appended:
                yield Update(outer, outer.appended, replaces=False)


def _assignments(state: OuterState, outer: Outer, before: dict[Any, Any]) -> Iterator[Assignment]:
    for key, old in before.items():
        new = real_form(state, outer.final(key))
        if key not in outer.reads and _is_bookkeeping(outer, key, new) and is_same(new, old):
            outer.reads[key] = old  # A guard in place of a write lets calls run side by side.
            state.log.append((outer, key))
        # Compared only if it was read, since comparing a shape fixes its named sizes.
        is_restored = (key in outer.reads or outer.is_read_whole) and (
            new is outer.given[key] if key in outer.given else is_same(new, old)
        )
        if key not in outer.unwatched and not is_restored:
            yield Assignment(outer, key, old, new)


def _is_bookkeeping(outer: Outer, key: Any, value: Any) -> bool:
    """Whether it is a flag that a library sets for a while, in an object that is no module."""
    is_flag = value is None or type(value) is bool
    return is_flag and not outer.in_module and key not in outer.written_by_user


def _whole_change(state: OuterState, outer: Outer) -> Iterator[Change]:
    if not outer.is_read_whole:  # Its writes have been taken back.
        return
    before = {key: x for key, x in outer.reads.items() if type(key) is not Field}
    before |= {key: x for key, x in outer.writes.items() if x is not MISSING}
    before = {key: x for key, x in before.items() if x is not MISSING}
    now = contents(outer.shadow)
    if isinstance(outer.value, dict):
        order = [key for key in outer.reads.get(fields.KEYS, ()) if key in now]
        keeps_order = not any(map(is_not, order, now))
        before |= {key: MISSING for key in now if key not in before}
    else:
        keeps_order = isinstance(outer.value, list) and len(now) == outer.reads[fields.LENGTH]
        before = {key: before[key] for key in now if key in before}
    if keeps_order:
        yield from _assignments(state, outer, before)
    else:
        yield Update(outer, contents_of(outer.shadow), replaces=True)


def _was_changed_unseen(outer: Outer) -> bool:
    """Whether C code that was only expected to read the shadow, such as `heappush`, has written."""
    if outer.is_refilled or outer.unwatched or not outer.is_read_whole:
        return False
    keys = outer.reads.get(fields.KEYS) or range(outer.reads[fields.LENGTH])
    if isinstance(outer.value, set):
        return {*stored_items(outer.shadow)} != {*keys, *outer.appended}
    expected = {key: outer.given.get(key, outer.reads.get(key)) for key in keys}
    if not isinstance(outer.value, dict):
        limit = outer.value.maxlen if isinstance(outer.value, deque) else None
        expected = dict(enumerate(deque([*expected.values(), *outer.appended], limit)))
    before, now = (
        [pair for pair in table.items() if pair[0] not in outer.writes]
        for table in (expected, contents(outer.shadow))
    )
    pairs = zip(before, now, strict=False)
    return len(before) != len(now) or any(a[1] is not b[1] or a[:1] != b[:1] for a, b in pairs)


def real_form(state: OuterState, value: Any) -> Any:
    """The object itself, for a shadow that has come into the step's hands."""
    outer = state.known.get(id(value))
    return value if outer is None else outer.value
