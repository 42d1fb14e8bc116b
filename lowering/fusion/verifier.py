"""Checks a plan for the mistakes that would make generated code corrupt memory with no error."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator

from ...ir import traits
from ...ir.errors import InvalidGraphError
from ...ir.graph import Graph
from ...ir.ops import may_never_end
from ...ir.registry import require
from ...ir.types import Shape
from ...ir.value import Value
from .expr import roots_of, walk
from .index import Digit, Index
from .kernels import (
    SCRATCH,
    Buffer,
    HostCall,
    Kernel,
    Library,
    Nested,
    Place,
    Plan,
    Product,
    Slot,
    Space,
    Step,
    slot_values,
)

_Span = tuple[int, int, int]
"""A parameter's number, and the lowest and the highest element that is accessed through it."""


def verify_plan(plan: Plan, graph: Graph, alignment: int) -> None:
    """Raises InvalidGraphError, naming the first broken rule and its step."""
    checker = _Checker(plan, graph, alignment)
    for number, step in enumerate(plan.steps):
        try:
            checker.check(number, step)
        except InvalidGraphError as error:
            problem = f"step {number} of the plan ({', '.join(step.work.ops)}) {error}"
            raise InvalidGraphError(problem, next(iter(step.work.sources), None)) from None
    for space, number in sorted(checker.unwritten):
        raise InvalidGraphError(f"the plan never writes {space} {number}")


class _Checker:
    def __init__(self, plan: Plan, graph: Graph, alignment: int) -> None:
        values = slot_values(graph)
        outputs = [slot for slot in values if slot[0] is Space.OUTPUT]
        slots = {x: slot for slot, x in values.items() if slot[0] is Space.STATE}
        self._sizes = {slot: x.type.nbytes for slot, x in values.items()}
        self._sizes |= {(Space.CONSTANT, n): x.nbytes for n, x in enumerate(plan.constants)}
        self._sizes[SCRATCH], self._alignment = plan.scratch_bytes, alignment
        self._writable = {SCRATCH, *outputs, *(slots[x] for x in graph.updates)}
        changed = (slots[x] for x, new in graph.updates.items() if _contents(new) is not x)
        self.unwritten = {slot for slot in (*outputs, *changed) if self._sizes[slot]}
        calls = (n for n, step in enumerate(plan.steps) if _may_raise(step.kernel))
        self._last_to_raise = max(calls, default=-1)
        self._writers: dict[Buffer, int] = {}
        self._memory = _Memory()
        self._spans: dict[int, list[_Span]] = {}

    def check(self, number: int, step: Step) -> None:
        require(all(0 <= x < number for x in step.after), "depends on a step that is not earlier")
        self._check_bounds(step)
        used = list(zip(step.kernel.parameters, step.buffers, step.places, strict=True))
        for parameter, buffer, place in used:
            if parameter.written:
                require(place[:2] in self._writable, f"writes {place.space} {place.number}")
                is_early = buffer.is_state and number <= self._last_to_raise
                require(not is_early, "writes state before a host call or a loop has ended")
                self.unwritten.discard(place[:2])
            if buffer in self._writers:
                require(buffer in self._memory.live, "uses a buffer that another has overwritten")
                is_ordered = parameter.written or self._writers[buffer] in step.after
                require(is_ordered, "does not depend on the step that wrote its operand")
            elif place.space in (Space.SCRATCH, Space.OUTPUT) and buffer.size:
                require(parameter.written, "reads a buffer that nothing has written")
        for parameter, buffer, _ in used:
            if parameter.written and buffer.size and not buffer.is_state:
                self._check_overwritten(step, buffer, self._memory.occupy(buffer), number)
                self._writers[buffer] = number

    def _check_overwritten(self, step: Step, new: Buffer, lost: list[Buffer], number: int) -> None:
        """A step may reuse an operand's memory only element for element, in a loop."""
        for old in (x for x in lost if x in step.buffers):
            is_alike = (old.place, old.size, old.dtype) == (new.place, new.size, new.dtype)
            is_loop = not isinstance(step.kernel, Library | HostCall | Nested)
            require(is_alike and is_loop and self._writers[old] < number, "has overlapping buffers")

    def _check_bounds(self, step: Step) -> None:
        for buffer, place in zip(step.buffers, step.places, strict=True):
            space, number, start = _place_of(buffer)
            fits = 0 <= start <= self._sizes.get((space, number), -1) - buffer.nbytes
            require(fits or not buffer.size, f"has a buffer outside {space} {number}")
            require(place[:2] == (space, number), "has a parameter that points to another buffer")
            misalignment = start % self._alignment or place.offset % buffer.dtype.itemsize
            require(not misalignment, "has a buffer that is not aligned")
        if id(step.kernel) not in self._spans:  # Equal layers share their kernels.
            self._spans[id(step.kernel)] = list(_spans(step.kernel))
        for number, low, high in self._spans[id(step.kernel)]:
            buffer, width = step.buffers[number], step.kernel.parameters[number].dtype.itemsize
            skipped = step.places[number].offset - _place_of(buffer).offset
            is_inside = skipped + low * width >= 0 and skipped + (high + 1) * width <= buffer.nbytes
            require(is_inside, f"reaches outside the buffer of parameter {number}")


class _Memory:
    """Tracks which buffers still hold their contents, as steps write over each other's memory."""

    def __init__(self) -> None:
        self.live: set[Buffer] = set()
        self._ordered: defaultdict[Slot, list[Buffer]] = defaultdict(list)

    def occupy(self, buffer: Buffer) -> list[Buffer]:
        """Notes a write of `buffer`, and returns the other buffers that this overwrites."""
        if buffer in self.live:
            return []
        space, number, start = _place_of(buffer)
        row = self._ordered[space, number]
        first = bisect.bisect(row, start, key=lambda x: _place_of(x).offset + x.nbytes)
        end = bisect.bisect_left(row, start + buffer.nbytes, key=lambda x: _place_of(x).offset)
        lost, row[first:end] = row[first:end], [buffer]
        self.live.difference_update(lost)
        self.live.add(buffer)
        return lost


def _may_raise(kernel: Kernel) -> bool:
    return isinstance(kernel, HostCall) or (
        isinstance(kernel, Nested) and may_never_end(kernel.node)
    )


def _place_of(buffer: Buffer) -> Place:
    assert buffer.place is not None
    return buffer.place


def _contents(value: Value) -> Value:
    """Looks through the ops that may leave their operand's memory as it is."""
    while True:
        writes_nothing = value.op in ("scatter", "update_slice") and not value.operands[1].size
        if not (writes_nothing or value.op in traits.VIEW or value.op == "stored"):
            return value
        value = value.operands[0]


def _spans(kernel: Kernel) -> Iterator[_Span]:
    """The range of each access whose range is exact, which it is with no guard and no division."""
    accesses: list[tuple[int, Index, Shape, Shape]]
    if isinstance(kernel, Library | HostCall | Nested):
        views = (*kernel.operands, *kernel.results)
        accesses = [(x.buffer, Index(x.offset), x.shape, x.strides) for x in views if all(x.shape)]
    else:
        factors = kernel.elements if isinstance(kernel, Product) else ()
        exprs = walk([*roots_of(kernel.stores), *factors])
        loads = [x.attr for x in exprs if x.op == "load" and not x.attr.guards]
        accesses = [(x.buffer, x.offset, (), ()) for x in (*loads, *kernel.stores)]
    for number, offset, shape, strides in accesses:
        if not any(isinstance(atom, Digit) for atom, _ in offset.terms):
            reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
            below, above = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
            yield number, offset.low + below, offset.high + above
