"""A loop as the calls of one trip, which the runtime issues again for each row."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from ...ir import ops
from ..fusion.kernels import Nested, Place, Slot, Space, Step, carried_count
from .copies import copies
from .program import ALIGNMENT, Call, Choice, KernelCall, Repeat


class Repeats:
    def __init__(self, lower: Callable[[Step], Sequence[Call | Choice]]) -> None:
        self._lower, self._numbers = lower, itertools.count()
        self._unaligned: set[Slot] = set()

    def lower(self, step: Step, kernel: Nested) -> list[Call]:
        """Copies of the first values to where the loop carries them, and then the loop."""
        starts, rows = {}, []
        for slot, (view, row_bytes) in kernel.slots(0).items():
            starts[slot] = start = step.placed([view])[0].place
            if row_bytes:
                starts[slot] = row = Place(Space.ROW, next(self._numbers))
                rows.append((row, start, row_bytes))
                if (
                    row_bytes % ALIGNMENT
                    or start.offset % ALIGNMENT
                    or start[:2] in self._unaligned
                ):
                    self._unaligned.add(row[:2])
        calls: list[Call] = []
        for inner in kernel.plans[0].steps:
            places = tuple(_moved(starts[x[:2]], x.offset) for x in inner.places)
            for x in self._lower(inner._replace(places=places)):
                # A form cannot be timed apart from its loop, so the likeliest is taken.
                calls += next(iter(x.forms.values())) if isinstance(x, Choice) else [x]
        node, count = kernel.node, carried_count(kernel.node)
        trips, *operands = step.placed(kernel.operands)
        known, results = ops.uniform_constant(node.operands[0]), step.placed(kernel.results)
        loop = Repeat(
            [_with_unaligned(x, self._unaligned) for x in calls],
            trips if known is None else int(known),
            node.attrs["length"],
            node.attrs["reverse"],
            rows,
            step.places,
            tuple(step.written),
            step.work,
        )
        carried = zip(results[:count], operands, strict=False)
        return [*(x for pair in carried for x in copies(*pair, step.work.sources)), loop]


def _moved(place: Place, nbytes: int) -> Place:
    return place._replace(offset=place.offset + nbytes)


def _with_unaligned(call: Call, slots: Container[Slot]) -> Call:
    if not isinstance(call, KernelCall):
        return call
    code, pairs = call.code, zip(call.code.parameters, call.arguments, strict=True)
    names = (name for (name, _), x in pairs if isinstance(x, Place) and x[:2] in slots)
    return call._replace(code=replace(code, unaligned=tuple(sorted({*code.unaligned, *names}))))
