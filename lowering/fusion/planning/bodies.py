"""A group's work as one list of writes, in which pieces pass values on in registers."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ....ir.types import DType
from ..expr import Access, Expr, Rewriter, Store, make, roots_of, walk
from ..index import Axis, Index
from ..kernels import Buffer
from .grouping import Group
from .pieces import ROWS


class Body:
    def __init__(self, group: Group, writes: list[Store]) -> None:
        self.group, self.main, self.writes = group, group.main, writes
        self.exprs = walk([*roots_of(writes), *(x.value for x in self.main.extents)])
        self.loads: list[Access] = [x.attr for x in self.exprs if x.op == "load"]
        self.written = {x.buffer for x in writes} | {x.buffer for x in self.main.results}
        strided = [x.buffer for x in (*self.main.operands, *self.main.results)]
        touched = [*strided, *(x.buffer for x in self.loads), *(x.buffer for x in writes)]
        self.buffers = list(dict.fromkeys(touched))

    def overwritable(self) -> Iterator[tuple[Buffer, list[Buffer]]]:
        """Each written buffer, with the operands that it could overwrite element for element."""
        offsets: defaultdict[Buffer, set[Index]] = defaultdict(set)
        for load in self.loads:
            offsets[load.buffer].add(load.offset)
        for buffer in (*self.written, *(x.buffer for x in self.main.operands)):
            offsets.pop(buffer, None)
        counts = Counter(write.buffer for write in self.writes)
        for new, offset, *_ in () if self.main.overwrites else self.writes:
            if counts[new] == 1 and not new.is_short:
                alike = (x for x in offsets if x.size == new.size and x.dtype == new.dtype)
                yield new, [old for old in alike if offsets[old] == {offset}]

    def bytes_moved(self) -> int:
        """The kernel's memory traffic, in which each element that it touches counts once."""
        read: Counter[Buffer] = Counter()
        for buffer, offset, _ in self.loads:
            read[buffer] += math.prod(axis.size for axis in offset.axes())
        for operand, value in zip(self.main.operands, self.main.nodes[0].operands, strict=False):
            read[operand.buffer] += value.size
        written = [(x.buffer, math.prod(a.size for a in x.offset.axes())) for x in self.writes]
        total = sum(min(count, x.size) * x.dtype.itemsize for x, count in (*read.items(), *written))
        return total + sum(result.buffer.nbytes for result in self.main.results)


def build_bodies(groups: Sequence[Group]) -> list[Body]:
    """Drops the writes that nothing loads, which it finds by going from the last group back."""
    writers = Counter(buffer for group in groups for buffer in group.written())
    needed: set[Buffer] = set()
    bodies = []
    for group in reversed(groups):
        writes = [x for x in _forwarded(group) if x.buffer.place is not None or x.buffer in needed]
        body = Body(group, _without_duplicates(writes, writers))
        if body.written:
            needed.update(body.buffers)
            bodies.append(body)
    return bodies[::-1]


def _forwarded(group: Group) -> list[Store]:
    if len(group.pieces) == 1:
        return group.main.writes
    computed: dict[tuple[Buffer, Index], Expr] = {}

    def load(dtype: DType, at: Access) -> Expr:
        return computed.get((at.buffer, at.offset)) or make("load", dtype, attr=at)

    writes = []
    for _, piece, row in sorted(group.pieces, key=lambda entry: entry[0]):
        moved = Rewriter({Axis(ROWS, piece.domain.rows): row}, load)
        for write in map(moved.store, piece.writes):
            writes.append(write)
            computed[write.buffer, write.offset] = write.value
    return writes


def _without_duplicates(writes: list[Store], writers: Counter[Buffer]) -> list[Store]:
    """A temporary that is also written to state, element for element, is read from there."""
    counts = Counter(write.buffer for write in writes)
    final = {(x.offset, x.value): x.buffer for x in writes if x.buffer.replaces is not None}
    kept = []
    for write in writes:
        buffer, twin = write.buffer, final.get((write.offset, write.value))
        is_whole = writers[buffer] == counts[buffer] == 1
        if twin is not None and buffer.place is None and is_whole and buffer.size == twin.size:
            buffer.place = twin.place
        else:
            kept.append(write)
    return kept
