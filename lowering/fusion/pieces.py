"""One piece of work for each value that is held in memory. Grouping then joins them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.graph import Graph, Role
from ...ir.ops.contraction import free_axes
from ...ir.passes.substitute import use_counts
from ...ir.types import Shape
from ...ir.value import Value
from .axes import split_axis
from .expr import INNER, Bound, Expr, Rewriter, make, neutral, within
from .index import ZERO, Axis, Index, Pick, axes_of, of, strides_of, unflatten, weighted_sum
from .kernels import Place, Space, Target
from .layout import preferred_order
from .mixing import mix_all
from .reading import Buffer, Guards, Held, Position, Reader, load
from .storage import choose_stored, under_reshapes

ROWS = "i"
_SPARE_ELEMENTS = 48


class Write(NamedTuple):
    buffer: Buffer
    offset: Index
    value: Expr
    combine: str | None = None


class Strided(NamedTuple):
    """An operand or a result of a product or a library call."""

    buffer: Buffer
    offset: Index
    strides: Shape


class Domain(NamedTuple):
    """The positions that a piece runs at."""

    rows: int
    length: int = 1
    element: Index = ZERO
    """If `length` is over 1, each position's number in the order of memory."""


@dataclass(eq=False)
class Piece:
    domain: Domain
    writes: list[Write]
    nodes: list[Value]
    """What it computes, the most important first."""
    operands: list[Strided] = field(default_factory=list)
    results: list[Strided] = field(default_factory=list)
    product: tuple[int, int, int, Shape] | None = None
    """The batch, rows, columns and depth."""
    overwrites: bool = False
    """Whether it changes some elements of a buffer that is already full."""
    early: bool = False
    """Whether it should run as soon as it can."""


class Builder:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.pieces: list[Piece] = []
        self.reader = Reader()
        self._graph, self._target = graph, target
        self._uses: Counter[Value] = use_counts(graph)
        self._orders: dict[Value, Shape | None] = {}
        self._library_results: dict[Value, list[Held]] = {}
        self._copies: dict[tuple[Value, Shape], Held] = {}
        self._held = self.reader.held
        for role in Role:
            for number, value in enumerate(graph.inputs_of(role)):
                buffer = Buffer(value.dtype, value.size, Place(Space(role.value), number))
                self._held[value] = Held(buffer, strides_of(value.shape))
                self._orders[value] = tuple(range(value.ndim))

    def build(self) -> list[Piece]:
        ends = self._ends()
        self._homes = {x: end for x, end in reversed(ends) if not end.replaces}
        self._roots = {x for x, _ in ends}
        stored = choose_stored(self._graph, self._target)
        for node in self._graph.nodes:
            self._orders[node] = preferred_order(node, self._orders)
            if node in stored and (node.size or node.parts):
                self.reader.restart()
                self._store(node)
        # All of the old state is read before any is replaced, so that a swap works.
        replacements = []
        for value, end in ends:
            held = self._held.get(value)
            if held is not None and held.buffer.place == end.place:
                continue
            if end.replaces is None:
                self._finish(value, held, end)
                continue
            if held is None or value.op == "input" or self._is_state(held.buffer):
                held = self._copy(value, tuple(range(value.ndim)))
            replacements.append((value, held, end))
        for replacement in replacements:
            self._finish(*replacement)
        return self.pieces

    def _ends(self) -> list[tuple[Value, Buffer]]:
        """Each root, and the memory that it has to end up in."""
        ends = [
            (x, Buffer(x.dtype, x.size, Place(Space.OUTPUT, number)))
            for number, x in enumerate(self._graph.outputs)
        ]
        for state, new in self._graph.updates.items():
            old = self._held[state].buffer
            ends.append(
                (new, Buffer(old.dtype, old.size, old.place, old if self._uses[state] else None))
            )
        return [(under_reshapes(value), end) for value, end in ends if value.size]

    def _finish(self, value: Value, held: Held | None, end: Buffer) -> None:
        self.reader.restart()
        domain, at = _whole(value.shape, None)
        read = self.reader.read(value, at) if held is None else load(held, at)
        self._add(Piece(domain, [Write(end, _row(domain), read)], [], early=True), value)

    def _is_state(self, buffer: Buffer) -> bool:
        return buffer.place is not None and buffer.place.space is Space.STATE

    def _add(self, piece: Piece, node: Value) -> None:
        piece.nodes = list(dict.fromkeys([node, *self.reader.visited]))
        piece.early |= piece.domain.rows * piece.domain.length == 1
        self.pieces.append(piece)

    def _allocate(self, node: Value) -> Held:
        if node in self._roots or self._orders[node] is None:
            self._orders[node] = tuple(range(node.ndim))
        if node.op == "mix" and node.attrs["axes"] == (0, 1) and node not in self._roots:
            # Its planes are written together, and must not all fall into one set of the cache.
            plane = math.prod(node.shape[2:]) + _SPARE_ELEMENTS
            buffer = Buffer(node.dtype, node.shape[0] * node.shape[1] * plane)
            return Held(buffer, (node.shape[1] * plane, plane, *strides_of(node.shape[2:])))
        buffer = self._homes.get(node) or Buffer(node.dtype, node.size)
        return Held(buffer, strides_of(node.shape, self._orders[node]))

    def _store(self, node: Value) -> None:
        if node.op == "result":
            self._held[node] = self._library_results[node.operands[0]][node.attrs["index"]]
            self._orders[node] = _order_of(self._held[node].strides)
        elif self._target.is_library(node):
            self._library(node)
        elif node.op in ("scatter", "update_slice"):
            self._overwrite(node)
        elif node.op == "stored" and (found := self._dense(node.operands[0])) is not None:
            self._held[node] = found
        else:
            held = self._allocate(node)
            special = {"dot": self._product, "reduce": self._reduce, "concat": self._concat}
            special |= {"mosaic": self._mosaic, "mix": self._mix}
            special.get(node.op, self._pointwise)(node, held)
            self._held[node] = held

    def _dense(self, value: Value) -> Held | None:
        """The buffer that already holds `value` with its axes in their own order, if any."""
        domain, at = _whole(value.shape, None)
        read = self.reader.read(value, at)
        if read.op == "load" and read.attr[1:] == (_row(domain), ()):
            return Held(read.attr.buffer, strides_of(value.shape))
        return None

    def _pointwise(self, node: Value, held: Held) -> None:
        domain, at = _whole(node.shape, self._orders[node])
        write = Write(held.buffer, _row(domain), self.reader.compute(node, at))
        self._add(Piece(domain, [write], []), node)

    def _write(self, value: Value, held: Held, region: Sequence[tuple[int, int]] = ()) -> Piece:
        """Writes `value` into `held`, at a start and with a step for each axis."""
        self.reader.restart()
        domain, at = _whole(value.shape, _order_of(held.strides))
        there = [i * step + start for i, (start, step) in zip(at, region, strict=False)] or at
        write = Write(held.buffer, held.offset(there), self.reader.read(value, at))
        self._add(Piece(domain, [write], []), value)
        return self.pieces[-1]

    def _copy(self, value: Value, order: Shape) -> Held:
        if (value, order) not in self._copies:
            held = Held(Buffer(value.dtype, value.size), strides_of(value.shape, order))
            self._copies[value, order] = held
            if value.size:
                self._write(value, held)
        return self._copies[value, order]

    def _concat(self, node: Value, held: Held) -> None:
        axis, start = node.attrs["axis"], 0
        for part in (part for part in node.operands if part.size):
            self._write(part, held, [(start * (i == axis), 1) for i in range(node.ndim)])
            start += part.shape[axis]

    def _mosaic(self, node: Value, held: Held) -> None:
        for part, region in zip(node.operands, node.attrs["regions"], strict=True):
            self._write(part, held, region)

    def _mix(self, node: Value, held: Held) -> None:
        (x,), axes = node.operands, node.attrs["axes"]
        domain, at = _whole(tuple(1 if a in axes else n for a, n in enumerate(x.shape)), None)

        def position(corner: Shape) -> Position:
            return tuple(Index(corner[axes.index(a)]) if a in axes else i for a, i in enumerate(at))

        corners = itertools.product(*(range(x.shape[axis]) for axis in axes))
        mixed = mix_all(
            {c: self.reader.read(x, position(c)) for c in corners}, node.attrs["matrix"]
        )
        writes = [Write(held.buffer, held.offset(position(c)), value) for c, value in mixed.items()]
        self._add(Piece(domain, writes, []), node)

    def _overwrite(self, node: Value) -> None:
        base, updates, *indices = node.operands
        held = self._held.get(base)
        if held is not None and self._can_overwrite(base, held, node):
            self._orders[node] = self._orders[base]
        else:
            held = self._allocate(node)
            self._write(base, held)
        self._held[node] = held
        if not updates.size:
            return
        if node.op == "update_slice":
            region = [(start, step) for start, _, step in node.attrs["region"]]
            self._write(updates, held, region).overwrites = True
            return
        self.reader.restart()
        domain, at = _whole(updates.shape, None)
        offset = held.offset(self.reader.addressed(node.shape, indices, node.attrs["axes"], at))
        write = Write(held.buffer, offset, self.reader.read(updates, at), node.attrs["combine"])
        self._add(Piece(domain, [write], [], overwrites=True), node)

    def _can_overwrite(self, base: Value, held: Held, node: Value) -> bool:
        if self._uses[base] > 1 or base.op == "stored":
            return False
        if base.op == "input":
            new = self._graph.updates.get(base)
            return new is not None and under_reshapes(new) is node
        return held.buffer.place is None and node not in self._homes

    def _reduce(self, node: Value, held: Held) -> None:
        (x,), kind, axes = node.operands, node.attrs["kind"], node.attrs["axes"]
        if not x.size:
            domain = Domain(node.size)
            write = Write(held.buffer, _row(domain), neutral(kind, node.dtype))
            return self._add(Piece(domain, [write], []), node)
        order = self._orders[x] or tuple(range(x.ndim))
        long = [axis for axis in order if x.shape[axis] > 1]
        length = x.size // node.size
        is_contiguous = not long or long[-1] in axes
        wanted = min(self._target.chunk(node.size, length, is_contiguous), length)
        chunk = _even_chunk([x.shape[axis] for axis in order if axis in axes], wanted)
        parts = -(-length // chunk)
        domain = Domain(node.size * parts, chunk)
        part, row = _part_and_row(_row(domain), parts, node.size, is_contiguous)
        term_number = part * chunk + of(Axis(INNER, chunk))
        guards: Guards = (Bound(term_number, length),) if length % chunk else ()
        summed = unflatten(
            term_number,
            tuple(x.shape[a] for a in axes),
            [axes.index(a) for a in order if a in axes],
        )
        kept, reduced = iter(unflatten(row, node.shape, self._orders[node])), iter(summed)
        at = tuple(next(reduced if axis in axes else kept) for axis in range(x.ndim))
        term = self.reader.read(x, at, guards)
        for guard in guards:
            term = make("select", x.dtype, (within(guard), term, neutral(kind, x.dtype)))
        domain = domain._replace(element=weighted_sum(at, strides_of(x.shape, order)))
        if parts > 1:
            partial = Held(Buffer(x.dtype, domain.rows), (1,))
            self._add_reduction(node, domain, partial, term)
            domain = Domain(node.size, parts)
            spacing = (1, parts) if is_contiguous else (node.size, 1)
            element = weighted_sum((of(Axis(INNER, parts)), _row(domain)), spacing)
            domain, term = domain._replace(element=element), load(partial, (element,))
            self.reader.restart()
        return self._add_reduction(node, domain, held, term)

    def _add_reduction(self, node: Value, domain: Domain, held: Held, term: Expr) -> None:
        if domain.length > 1:
            term = make("reduce", node.dtype, (term,), node.attrs["kind"])
        else:
            domain = Domain(domain.rows)
        self._add(Piece(domain, [Write(held.buffer, _row(domain), term)], []), node)

    def _product(self, node: Value, held: Held) -> None:
        contract, batch = node.attrs["contract"], node.attrs["batch"]
        groups = [
            (batch[side], free_axes(x.ndim, side, contract, batch), contract[side])
            for side, x in enumerate(node.operands)
        ]
        sizes = [
            [math.prod(x.shape[axis] for axis in group) for group in own]
            for x, own in zip(node.operands, groups, strict=True)
        ]
        (batches, rows, terms), (_, columns, _) = sizes
        depth = Axis("k", terms)
        positions = [
            _grouped_position(x.shape, own, (Axis("b", batches), free, depth))
            for x, own, free in zip(
                node.operands, groups, (Axis("m", rows), Axis("n", columns)), strict=True
            )
        ]
        sides = list(zip(node.operands, positions, groups, strict=True))
        reads = [self.reader.read(x, at) for x, at, _ in sides]
        while True:
            parts, whole = split_axis(depth, [x.attr.offset for x in reads if x.op == "load"])
            factors = [_factor(Rewriter({depth: whole}).expr(x), parts) for x in reads]
            if None not in factors:
                break
            x, at, own = sides[side := factors.index(None)]
            reads[side] = load(self._copy(x, sum(own, ())), at)
        self.reader.restart()
        domain = Domain(node.size)
        write = Write(held.buffer, _row(domain), make("product", node.dtype))
        shape = batches, rows, columns, tuple(part.size for part in parts)
        self._add(Piece(domain, [write], [], [x for x in factors if x], product=shape), node)

    def _library(self, node: Value) -> None:
        operands = [self._strided(x) for x in node.operands]
        results = []
        for number, part in enumerate(node.parts or [node.type]):
            order = self._target.result_order(node, number)
            home = None if order or node.parts else self._homes.get(node)
            results.append(
                Held(home or Buffer(part.dtype, part.size), strides_of(part.shape, order))
            )
        self._library_results[node] = results
        if not node.parts:
            self._held[node], self._orders[node] = results[0], _order_of(results[0].strides)
        self.reader.restart()
        written = [Strided(buffer, ZERO, strides) for buffer, strides in results]
        self._add(Piece(Domain(0), [], [], operands, written), node)

    def _strided(self, value: Value) -> Strided:
        if value.size:
            axes = [Axis(f"a{number}", size) for number, size in enumerate(value.shape)]
            found = _factor(self.reader.read(value, tuple(map(of, axes))), axes)
            if found is not None and not found.offset.terms and min(found.strides, default=0) >= 0:
                return found
        buffer, strides = self._copy(value, tuple(range(value.ndim)))
        return Strided(buffer, ZERO, strides)


def _row(domain: Domain) -> Index:
    return of(Axis(ROWS, domain.rows))


def _whole(shape: Shape, order: Shape | None) -> tuple[Domain, Position]:
    domain = Domain(math.prod(shape))
    return domain, unflatten(_row(domain), shape, order)


def _order_of(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def _even_chunk(sizes: Sequence[int], wanted: int) -> int:
    """Whole inner axes and an even part of the next, if that comes near, so no index divides."""
    chunk = 1
    for size in reversed(sizes):
        part = next(n for n in range(min(size, wanted // chunk), 0, -1) if size % n == 0)
        chunk *= part
        if part < size:
            break
    return chunk if 3 * chunk > wanted else wanted


def _part_and_row(flat: Index, parts: int, rows: int, is_contiguous: bool) -> Position:
    """Partial sums lie in the order of the memory that they are taken from."""
    return unflatten(flat, (parts, rows), (1, 0) if is_contiguous else (0, 1))


def _grouped_position(shape: Shape, groups: Sequence[Shape], axes: Sequence[Axis]) -> Position:
    at = {}
    for group, axis in zip(groups, axes, strict=True):
        at |= dict(zip(group, unflatten(of(axis), tuple(shape[a] for a in group)), strict=True))
    return tuple(at[axis] for axis in range(len(shape)))


def _factor(read: Expr, axes: Sequence[Axis]) -> Strided | None:
    """A plain load, as strides along `axes` and a sum of terms in one other axis each."""
    if read.op != "load" or read.attr.guards:
        return None
    offset: Index = read.attr.offset
    strides = [offset.stride(axis) for axis in axes]
    rest = Index(offset.constant, [term for term in offset.terms if term[0] not in axes])
    if None in strides or any(isinstance(x, Pick) or len(axes_of(x)) > 1 for x in rest.atoms()):
        return None
    return Strided(read.attr.buffer, rest, tuple(stride or 0 for stride in strides))
