"""Fuses pieces into one kernel where one would load what another has just loaded or computed."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from ..expr import Rewriter, expressions
from ..index import Axis, Index, of
from ..kernels import Buffer, Space
from .pieces import ROWS, Domain, Piece, row_of

_MAX_EXPRESSIONS = 200
_MAX_BUFFERS = 24
# How many other groups one join may push back. The bound keeps the whole pass linear.
_MAX_MOVED = 48
# A number that many pieces read, such as a learning rate, is no reason to join them.
_MAX_SHARED = 8
# Sharing a load with a piece from further back would keep a whole result in memory for too long.
_MAX_DISTANCE = 16
# With more edges than this between a buffer's writers and its readers, one writer stands for all.
_MAX_EDGES = 256
Offsets = dict[Buffer, set[Index]]


class Group:
    def __init__(self, number: int, piece: Piece) -> None:
        self.pieces = [(number, piece, row_of(piece.domain))]
        """Each piece, with its number in program order and its row in terms of the group's axes."""
        self.number, self.domain, self.main = number, piece.domain, piece
        self.before: set[Group] = set()
        self.after: set[Group] = set()
        self.rank: tuple[int, ...] = (number,)
        """Sorting by rank gives a valid order."""
        self.joined_to: Group | None = None
        self.is_fixed = False
        exprs = expressions(piece.writes)
        self.size = len(exprs)
        self.loads: Offsets = {}
        for load in (x.attr for x in exprs if x.op == "load"):
            self.loads.setdefault(load.buffer, set()).add(load.offset)
        self.stores: Offsets = {write.buffer: {write.offset} for write in piece.writes}

    def current(self) -> Group:
        """The group that this one has been fused into, or itself."""
        group = self
        while group.joined_to is not None:
            group = group.joined_to
        return group

    def reads(self) -> list[Buffer]:
        overwritten = self.stores if self.main.overwrites else ()
        return [*self.loads, *(x.buffer for x in self.main.operands), *overwritten]

    def written(self) -> list[Buffer]:
        return [*self.stores, *(x.buffer for x in self.main.results)]


def group_pieces(pieces: list[Piece], frozen: Iterable[Buffer] = ()) -> list[Group]:
    """Fuses the pieces, and returns the groups in an order in which they can run.

    Work on `frozen` buffers alone is kept apart from all other, so that it can be done once.
    """
    fixed = set(frozen)
    groups = [Group(number, piece) for number, piece in enumerate(pieces)]
    popularity = Counter(buffer for group in groups for buffer in group.reads())
    writers: defaultdict[Buffer, list[Group]] = defaultdict(list)
    readers: defaultdict[Buffer, list[Group]] = defaultdict(list)
    ticks = itertools.count(-1, -1)
    last_to_raise: Group | None = None
    for group in groups:
        reads, written = group.reads(), group.written()
        own = [x for x in reads if x.place is None or x.place.space is not Space.CONSTANT]
        if own and fixed.issuperset(own):
            group.is_fixed = True
            fixed.update(written)
        for buffer in reads:
            if (len(writers[buffer]) - 1) * len(readers[buffer]) > _MAX_EDGES:
                writers[buffer] = [_last_of(writers[buffer])]
        earlier = [x for buffer in reads for x in writers[buffer]]
        earlier += [x for buffer in written if buffer.replaces for x in readers[buffer.replaces]]
        # Steps that may raise keep their order, and each write of state follows all of them.
        if last_to_raise and (group.main.may_raise or any(x.is_state for x in written)):
            earlier.append(last_to_raise)
        if group.main.may_raise:
            last_to_raise = group
        group.before = {x.current() for x in earlier}
        for other in group.before:
            other.after.add(group)
        if group.main.early:
            group.rank = (*max((x.rank for x in group.before), default=(-1,)), next(ticks))
        wanted = [
            buffer
            for buffer in sorted(group.loads, key=lambda buffer: -buffer.nbytes)
            if popularity[buffer] <= _MAX_SHARED or buffer.size > 1
        ]
        partners = [x for buffer in wanted for x in writers[buffer][-2:]]
        partners += [
            x
            for buffer in wanted
            if buffer.size >= group.domain.rows * group.domain.length
            for x in readers[buffer][:-3:-1]
            if group.number - x.number <= _MAX_DISTANCE or group.domain.length > 1
        ]
        for buffer in reads:
            readers[buffer].append(group)
        for buffer in written:
            if group.main.overwrites:
                writers[buffer].clear()
            writers[buffer].append(group)
        for partner in dict.fromkeys(x for x in partners if x.is_fixed == group.is_fixed):
            _try_join(partner.current(), group.current(), next(ticks))
    return sorted((group for group in groups if group.joined_to is None), key=lambda x: x.rank)


def _last_of(writers: Iterable[Group]) -> Group:
    """Makes the latest of these follow the others, so that to follow it is to follow them all."""
    groups = {x.current() for x in writers}
    last = max(groups, key=lambda group: group.rank)
    for other in groups - {last}:
        other.after.add(last)
        last.before.add(other)
    return last


def _try_join(first: Group, second: Group, tick: int) -> None:
    if first is second or any(x.main.overwrites or x.main.results for x in (first, second)):
        return
    buffers = {*first.loads, *first.stores, *second.loads, *second.stores}
    many = sum(buffer.size > 1 for buffer in buffers) > _MAX_BUFFERS
    if many or first.size + second.size > _MAX_EXPRESSIONS:
        return
    is_host = second.main.product is not None or second.domain.length > first.domain.length
    host, guest = (second, first) if is_host else (first, second)
    row = _guest_row(host, guest)
    if row is None:
        return
    moved = Rewriter({Axis(ROWS, guest.domain.rows): row})
    loads, stores = guest.loads, guest.stores
    if guest.domain.rows != host.domain.rows:
        loads, stores = (
            {buffer: set(map(moved.index, offsets)) for buffer, offsets in side.items()}
            for side in (loads, stores)
        )
    if not _are_aligned(host, loads, stores) or not _reorder(host, guest, tick):
        return
    host.pieces += [(number, piece, moved.index(own)) for number, piece, own in guest.pieces]
    for mine, theirs in ((host.loads, loads), (host.stores, stores)):
        for buffer, offsets in theirs.items():
            mine[buffer] = mine.get(buffer, set()) | offsets
    host.size += guest.size
    guest.joined_to = host
    for other in guest.before:
        other.after.remove(guest)
        other.after.add(host)
    for other in guest.after:
        other.before.remove(guest)
        other.before.add(host)
    host.before = (host.before | guest.before) - {host, guest}
    host.after = (host.after | guest.after) - {host, guest}


def _guest_row(host: Group, guest: Group) -> Index | None:
    """The guest's row in terms of the host's axes, if it can run there."""
    rows, length, element = host.domain
    if guest.main.product is not None:
        return None
    if guest.domain in (host.domain, Domain(rows)):
        return row_of(host.domain)
    is_exact = element.high == rows * length - 1 and not host.main.is_ragged
    return element if guest.domain == Domain(rows * length) and is_exact else None


def _are_aligned(host: Group, loads: Offsets, stores: Offsets) -> bool:
    """Whether fusing is free of races: a position reads only those new elements that it writes."""
    for written, read in ((host.stores, loads), (stores, host.loads)):
        for buffer, offsets in written.items():
            if not read.get(buffer, set()) <= offsets:
                return False
            if buffer.replaces and not read.get(buffer.replaces, set()) <= offsets:
                return False
    if host.main.product is None:
        return True
    factors = {x.buffer for x in host.main.operands}
    if any(buffer in factors or buffer.replaces in factors for buffer in stores):
        return False
    columns = Axis("n", host.main.product[2])
    row = of(Axis("m", host.domain.rows // columns.size)) * columns.size + of(columns)
    tiled = Rewriter({Axis(ROWS, host.domain.rows): row})
    offsets = {offset for side in (loads, stores) for found in side.values() for offset in found}
    return all(tiled.index(offset).stride(columns) in (0, 1) for offset in offsets)


def _reorder(host: Group, guest: Group, tick: int) -> bool:
    """Finds the joined group a rank. Fails if some other group has to run between the two."""
    early, late = sorted((host, guest), key=lambda group: group.rank)
    anchor = max((x.rank for x in late.before if x is not early), default=())
    if anchor < early.rank:
        host.rank = early.rank
        return True
    pushed = _followers(early, late, anchor)
    if pushed is None:
        return False
    host.rank = (*anchor, tick, 0)
    for number, group in enumerate(sorted(pushed, key=lambda group: group.rank), 1):
        group.rank = (*anchor, tick, number)
    return True


def _followers(early: Group, late: Group, anchor: tuple[int, ...]) -> Iterable[Group] | None:
    found: set[Group] = set()
    pending = [early]
    while pending:
        for group in pending.pop().after:
            if group is not late and group.rank <= anchor and group not in found:
                if group in late.before or len(found) == _MAX_MOVED:
                    return None
                found.add(group)
                pending.append(group)
    return found
