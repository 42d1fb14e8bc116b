"""Walks a graph, gives each stored value a buffer, and adds the pieces that fill it."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator

from ....ir import ops, traits
from ....ir.graph import Graph
from ....ir.passes.substitute import use_counts
from ....ir.patterns import producer
from ....ir.types import Shape, strides_of
from ....ir.value import Value, ancestors
from ...ranges.liveness import Liveness
from ..expr import Store
from ..index import ZERO, Index
from ..kernels import Buffer, Place, Space, Strided, Target, slot_values
from ..layout import preferred_order
from ..storage import choose_stored, under_reshapes
from .factors import add_product, strided
from .mixing import mix_all
from .nesting import Planner, add_nested
from .pieces import Domain, Draft, Piece, every_position, may_raise, order_of, row_of
from .reading import INLINED, Held, Position, load
from .reductions import add_reduction

_SPARE_ELEMENTS = 48


def is_planned(node: Value) -> bool:
    """Whether the planner makes kernels of it. Elementwise ops are up to the back end."""
    is_free = node.op in traits.VIEW or node.op == "trim"
    return is_free or node.op in INLINED or node.op in _ALWAYS_STORED


def _raising_or_overlapped(graph: Graph) -> Iterator[Value]:
    """The steps that may raise, and the work that the program does while a collective runs."""
    in_flight = 0
    for node in graph.nodes:
        if node.op == "host_call":
            in_flight += ops.change_in_flight(node.attrs["graph"].nodes[0])
        if in_flight or may_raise(node):
            yield node


class Builder:
    def __init__(self, graph: Graph, target: Target, live: Liveness, plan: Planner) -> None:
        """`plan` is for the graphs that branches and loops hold."""
        self._plan = plan
        self._draft = Draft(live)
        self._sizes = self._draft.sizes
        self._reader, self._orders = self._draft.reader, self._draft.orders
        self._graph, self._target = graph, target
        self._uses: Counter[Value] = use_counts(graph)
        self._library_results: dict[Value, list[Held]] = {}
        self._held = self._reader.held
        for slot, value in slot_values(graph).items():
            if slot[0] is not Space.OUTPUT:
                buffer = Buffer(value.dtype, value.size, Place(*slot))
                self._held[value] = Held(buffer, strides_of(value.shape))
                self._orders[value] = tuple(range(value.ndim))

    def build(self) -> Draft:
        ends = self._destinations()
        # What a step that may raise needs comes first, and writes no state.
        self._early = early = set(ancestors(_raising_or_overlapped(self._graph)))
        # These roots are computed straight into their destination, with no copy.
        self._homes = {
            x: end
            for x, end in reversed(ends)
            if not end.replaces and not (end.is_state and producer(x) in early)
        }
        self._result_homes = {
            (producer(x), x.attrs["index"]): end
            for x, end in self._homes.items()
            if x.op == "result"
        }
        self._roots, self._ends = {x for x, _ in ends}, ends
        stored = choose_stored(self._graph, self._target, _ALWAYS_STORED)
        for node in sorted(self._graph.nodes, key=lambda node: node not in early):
            self._orders[node] = preferred_order(node, self._orders)
            if node in stored and any(part.size for part in node.parts or [node.type]):
                self._reader.restart()
                self._store(node)
        # All of the old state is read before any is replaced, so that a swap works.
        replacements = []
        for value, end in ends:
            held = self._held.get(value)
            if end.is_short or (held is not None and held.buffer.place == end.place):
                continue
            if end.replaces is None:
                self._finish(value, held, end)
                continue
            if held is None or value.op == "input" or held.buffer.is_state:
                held = self._draft.copy(value, tuple(range(value.ndim)))
            replacements.append((value, held, end))
        for replacement in replacements:
            self._finish(*replacement)
        return self._draft

    def _destinations(self) -> list[tuple[Value, Buffer]]:
        """Each root, and the memory that it has to end up in."""
        ends = [
            (x, Buffer(x.dtype, x.size, Place(Space.OUTPUT, number), is_short=x.op == "pack"))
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
        write = self._draft.store(value, at, end, row_of(domain), read)
        self._draft.add(Piece(domain, [write], [], early=True), value)

    def _allocate(self, node: Value) -> Held:
        if node in self._roots or self._orders[node] is None:
            self._orders[node] = tuple(range(node.ndim))
        if node.op == "mix" and node.attrs["axes"] == (0, 1) and node not in self._roots:
            # Its planes are written together, and must not all fall into one set of the cache.
            plane = math.prod(node.shape[2:]) + _SPARE_ELEMENTS
            buffer = Buffer(node.dtype, node.shape[0] * node.shape[1] * plane)
            strides = node.shape[1] * plane, plane, *strides_of(node.shape[2:])
        else:
            buffer = self._homes.get(node) or Buffer(node.dtype, node.size)
            strides = strides_of(node.shape, self._orders[node])
        self._held[node] = Held(buffer, strides)
        return self._held[node]

    def _store(self, node: Value) -> None:
        if node.op in traits.CONTROL_FLOW:
            self._nested(node)
        elif node.op == "host_call" or self._target.is_library(node):
            self._whole(node)
        elif node.op == "concat":
            self._concat(node)
        else:
            _ALWAYS_STORED.get(node.op, Builder._pointwise)(self, node)

    def _result(self, node: Value) -> None:
        self._held[node] = held = self._library_results[producer(node)][node.attrs["index"]]
        self._orders[node] = order_of(held.strides)

    def _product(self, node: Value) -> None:
        add_product(self._draft, node, self._allocate(node), bool(self._target.computed_in(node)))

    def _reduction(self, node: Value) -> None:
        add_reduction(self._draft, node, self._allocate(node), self._target)

    def _stored(self, node: Value) -> None:
        """Copies the operand, unless a buffer already holds it with its axes in their own order."""
        domain, at = every_position(node.shape, None)
        read = self._reader.read(node.operands[0], at)
        if read.op == "load" and read.attr[1:] == (row_of(domain), ()):
            self._held[node] = Held(read.attr.buffer, strides_of(node.shape))
        else:
            self._pointwise(node)

    def _pointwise(self, node: Value) -> None:
        held = self._allocate(node)
        domain, at = every_position(node.shape, self._orders[node])
        value = self._reader.compute(node, at)
        write = self._draft.store(node, at, held.buffer, row_of(domain), value)
        self._draft.add(Piece(domain, [write], []), node)

    def _pack(self, node: Value) -> None:
        domain, at = every_position(node.shape, None)
        value, (offset, guards) = (
            self._reader.read(node.operands[0], at),
            self._sizes.dense(node, at),
        )
        writes = [Store(end, offset, value, guards=guards) for x, end in self._ends if x is node]
        self._draft.add(Piece(domain, writes, []), node)

    def _concat(self, node: Value) -> None:
        held, axis, start = self._allocate(node), node.attrs["axis"], 0
        for part in (part for part in node.operands if part.size):
            self._draft.write(part, held, [(start * (i == axis), 1) for i in range(node.ndim)])
            start += part.shape[axis]

    def _mosaic(self, node: Value) -> None:
        held = self._allocate(node)
        for part, region in zip(node.operands, node.attrs["regions"], strict=True):
            self._draft.write(part, held, region)

    def _mix(self, node: Value) -> None:
        (x,), axes, held = node.operands, node.attrs["axes"], self._allocate(node)
        domain, at = every_position(
            tuple(1 if a in axes else n for a, n in enumerate(x.shape)), None
        )

        def position(corner: Shape) -> Position:
            return tuple(Index(corner[axes.index(a)]) if a in axes else i for a, i in enumerate(at))

        corners = itertools.product(*(range(x.shape[axis]) for axis in axes))
        mixed = mix_all(
            {c: self._reader.read(x, position(c)) for c in corners}, node.attrs["matrix"]
        )
        guards = self._sizes.guards(
            tuple(x for x in self._sizes.needed(node) if x.axis not in axes), at
        )
        writes = [
            Store(held.buffer, held.offset(position(c)), x, None, guards) for c, x in mixed.items()
        ]
        self._draft.add(Piece(domain, writes, []), node)

    def _overwrite(self, node: Value) -> None:
        base, updates, *indices = node.operands
        held = self._held.get(base)
        if held is not None and self._can_overwrite(base, held, node):
            self._held[node], self._orders[node] = held, self._orders[base]
        else:
            held = self._allocate(node)
            self._draft.write(base, held)
        if not updates.size:
            return
        if node.op == "update_slice":
            region = [(start, step) for start, _, step in node.attrs["region"]]
            self._draft.write(updates, held, region).overwrites = True
            return
        self._reader.restart()
        domain, at = every_position(updates.shape, None)
        offset = held.offset(self._reader.addressed(node.shape, indices, node.attrs["axes"], at))
        guards = self._sizes.guards(self._sizes.terms(node) or self._sizes.needed(updates), at)
        value = self._reader.read(updates, at)
        write = Store(held.buffer, offset, value, node.attrs["combine"], guards)
        self._draft.add(Piece(domain, [write], [], overwrites=True), node)

    def _can_overwrite(self, base: Value, held: Held, node: Value) -> bool:
        if self._uses[base] > 1 or base.op == "stored":
            return False
        if base.op == "input":
            new = self._graph.updates.get(base)
            is_update = new is not None and under_reshapes(new) is node
            return is_update and node not in self._early
        return held.buffer.place is None and node not in self._homes

    def _nested(self, node: Value) -> None:
        self._library_results[node] = results = [
            Held(self._result_homes.get((node, n)) or Buffer(x.dtype, x.size), strides_of(x.shape))
            for n, x in enumerate(node.parts)
        ]
        add_nested(self._draft, node, results, self._plan)

    def _whole(self, node: Value) -> None:
        """Adds a library call or a host call."""
        operands = [strided(self._draft, x) for x in node.operands]
        results = []
        for number, part in enumerate(node.parts or [node.type]):
            order = self._target.result_order(node, number)
            if node.op == "host_call":
                home = self._result_homes.get((node, number))
            else:
                home = None if order or node.parts else self._homes.get(node)
            results.append(
                Held(home or Buffer(part.dtype, part.size), strides_of(part.shape, order))
            )
        self._library_results[node] = results
        if not node.parts:
            self._held[node], self._orders[node] = results[0], order_of(results[0].strides)
        self._reader.restart()
        written = [Strided(buffer, ZERO, strides) for buffer, strides in results]
        extents = self._sizes.library_extents(node)
        self._draft.add(Piece(Domain(0), [], [], operands, written, extents=extents), node)


_ALWAYS_STORED: dict[str, Callable[[Builder, Value], None]] = {
    "dot": Builder._product,
    "padded_dot": Builder._product,
    "reduce": Builder._reduction,
    "scatter": Builder._overwrite,
    "update_slice": Builder._overwrite,
    "mosaic": Builder._mosaic,
    "mix": Builder._mix,
    "pack": Builder._pack,
    "stored": Builder._stored,
    "result": Builder._result,
}
