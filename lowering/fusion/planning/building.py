"""Walks a graph, gives each stored value a buffer, and adds the pieces that fill it."""

from __future__ import annotations

import itertools
import math
from collections import Counter

from ....ir.graph import Graph, Role
from ....ir.passes.substitute import use_counts
from ....ir.types import Shape
from ....ir.value import Value
from ..index import ZERO, Index, strides_of
from ..kernels import Place, Space, Target
from ..layout import preferred_order
from ..storage import choose_stored, under_reshapes
from .factors import add_product, strided
from .mixing import mix_all
from .pieces import Domain, Piece, Strided, Work, Write, every_position, order_of, row_of
from .reading import Buffer, Held, Position, load
from .reductions import add_reduction

_SPARE_ELEMENTS = 48


class Builder:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._work = Work()
        self._reader, self._orders = self._work.reader, self._work.orders
        self._graph, self._target = graph, target
        self._uses: Counter[Value] = use_counts(graph)
        self._library_results: dict[Value, list[Held]] = {}
        self._held = self._reader.held
        for role in Role:
            for number, value in enumerate(graph.inputs_of(role)):
                buffer = Buffer(value.dtype, value.size, Place(Space(role.value), number))
                self._held[value] = Held(buffer, strides_of(value.shape))
                self._orders[value] = tuple(range(value.ndim))

    def build(self) -> Work:
        ends = self._ends()
        self._homes = {x: end for x, end in reversed(ends) if not end.replaces}
        self._roots = {x for x, _ in ends}
        stored = choose_stored(self._graph, self._target)
        for node in self._graph.nodes:
            self._orders[node] = preferred_order(node, self._orders)
            if node in stored and (node.size or node.parts):
                self._reader.restart()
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
                held = self._work.copy(value, tuple(range(value.ndim)))
            replacements.append((value, held, end))
        for replacement in replacements:
            self._finish(*replacement)
        return self._work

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
        self._reader.restart()
        domain, at = every_position(value.shape, None)
        read = self._reader.read(value, at) if held is None else load(held, at)
        self._work.add(Piece(domain, [Write(end, row_of(domain), read)], [], early=True), value)

    def _is_state(self, buffer: Buffer) -> bool:
        return buffer.place is not None and buffer.place.space is Space.STATE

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
            self._orders[node] = order_of(self._held[node].strides)
        elif self._target.is_library(node):
            self._library(node)
        elif node.op in ("scatter", "update_slice"):
            self._overwrite(node)
        elif node.op == "stored" and (found := self._dense(node.operands[0])) is not None:
            self._held[node] = found
        else:
            held = self._allocate(node)
            if node.op == "dot":
                add_product(self._work, node, held)
            elif node.op == "reduce":
                add_reduction(self._work, node, held, self._target)
            else:
                special = {"concat": self._concat, "mosaic": self._mosaic, "mix": self._mix}
                special.get(node.op, self._pointwise)(node, held)
            self._held[node] = held

    def _dense(self, value: Value) -> Held | None:
        """The buffer that already holds `value` with its axes in their own order, if any."""
        domain, at = every_position(value.shape, None)
        read = self._reader.read(value, at)
        if read.op == "load" and read.attr[1:] == (row_of(domain), ()):
            return Held(read.attr.buffer, strides_of(value.shape))
        return None

    def _pointwise(self, node: Value, held: Held) -> None:
        domain, at = every_position(node.shape, self._orders[node])
        write = Write(held.buffer, row_of(domain), self._reader.compute(node, at))
        self._work.add(Piece(domain, [write], []), node)

    def _concat(self, node: Value, held: Held) -> None:
        axis, start = node.attrs["axis"], 0
        for part in (part for part in node.operands if part.size):
            self._work.write(part, held, [(start * (i == axis), 1) for i in range(node.ndim)])
            start += part.shape[axis]

    def _mosaic(self, node: Value, held: Held) -> None:
        for part, region in zip(node.operands, node.attrs["regions"], strict=True):
            self._work.write(part, held, region)

    def _mix(self, node: Value, held: Held) -> None:
        (x,), axes = node.operands, node.attrs["axes"]
        domain, at = every_position(
            tuple(1 if a in axes else n for a, n in enumerate(x.shape)), None
        )

        def position(corner: Shape) -> Position:
            return tuple(Index(corner[axes.index(a)]) if a in axes else i for a, i in enumerate(at))

        corners = itertools.product(*(range(x.shape[axis]) for axis in axes))
        mixed = mix_all(
            {c: self._reader.read(x, position(c)) for c in corners}, node.attrs["matrix"]
        )
        writes = [Write(held.buffer, held.offset(position(c)), value) for c, value in mixed.items()]
        self._work.add(Piece(domain, writes, []), node)

    def _overwrite(self, node: Value) -> None:
        base, updates, *indices = node.operands
        held = self._held.get(base)
        if held is not None and self._can_overwrite(base, held, node):
            self._orders[node] = self._orders[base]
        else:
            held = self._allocate(node)
            self._work.write(base, held)
        self._held[node] = held
        if not updates.size:
            return
        if node.op == "update_slice":
            region = [(start, step) for start, _, step in node.attrs["region"]]
            self._work.write(updates, held, region).overwrites = True
            return
        self._reader.restart()
        domain, at = every_position(updates.shape, None)
        offset = held.offset(self._reader.addressed(node.shape, indices, node.attrs["axes"], at))
        write = Write(held.buffer, offset, self._reader.read(updates, at), node.attrs["combine"])
        self._work.add(Piece(domain, [write], [], overwrites=True), node)

    def _can_overwrite(self, base: Value, held: Held, node: Value) -> bool:
        if self._uses[base] > 1 or base.op == "stored":
            return False
        if base.op == "input":
            new = self._graph.updates.get(base)
            return new is not None and under_reshapes(new) is node
        return held.buffer.place is None and node not in self._homes

    def _library(self, node: Value) -> None:
        operands = [strided(self._work, x) for x in node.operands]
        results = []
        for number, part in enumerate(node.parts or [node.type]):
            order = self._target.result_order(node, number)
            home = None if order or node.parts else self._homes.get(node)
            results.append(
                Held(home or Buffer(part.dtype, part.size), strides_of(part.shape, order))
            )
        self._library_results[node] = results
        if not node.parts:
            self._held[node], self._orders[node] = results[0], order_of(results[0].strides)
        self._reader.restart()
        written = [Strided(buffer, ZERO, strides) for buffer, strides in results]
        self._work.add(Piece(Domain(0), [], [], operands, written), node)
