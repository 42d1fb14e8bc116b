"""A piece is the work that puts one value into memory. Grouping then joins pieces."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ....ir.ops import may_never_end
from ....ir.types import Order, Shape, strides_of
from ....ir.value import Value
from ...ranges.liveness import Liveness
from ..expr import Expr, Store
from ..index import ZERO, Axis, Index, of, unflatten
from ..kernels import Buffer, Extent, Plan, Strided
from .reading import Held, Position, Reader

ROWS = "i"


class Domain(NamedTuple):
    """The positions that a piece runs at."""

    rows: int
    length: int = 1
    element: Index = ZERO
    """If `length` is over 1, each position's number in the order of memory."""


@dataclass(eq=False)
class Piece:
    domain: Domain
    writes: list[Store]
    nodes: list[Value]
    """The nodes that it computes. The first is the one whose value it stores."""
    operands: list[Strided] = field(default_factory=list)
    results: list[Strided] = field(default_factory=list)
    product: tuple[int, int, int, Shape] | None = None
    """The batch, rows, columns and depth."""
    computed: tuple[Expr, ...] = ()
    """As in `Product`. All of their loads are among `operands`, after the two largest."""
    overwrites: bool = False
    """Whether it changes some elements of a buffer that is already full."""
    early: bool = False
    """Whether it should run as soon as it can."""
    is_ragged: bool = False
    """Whether it is a reduction whose last part is short, and so has positions past its terms."""
    extents: tuple[Extent, ...] = ()
    """Where the terms of a product or of attention end."""
    plans: tuple[Plan, ...] = ()
    """Those of a branch or a loop."""

    @property
    def is_host_call(self) -> bool:
        return self.nodes[0].op == "host_call"

    @property
    def may_raise(self) -> bool:
        return may_raise(self.nodes[0])


def may_raise(node: Value) -> bool:
    """Whether a call can end in its step: in a host call, or by a signal in an endless loop."""
    return node.op == "host_call" or may_never_end(node)


class Draft:
    """A plan in the making: its pieces so far, and each value's buffer and order of axes."""

    def __init__(self, live: Liveness) -> None:
        self.pieces: list[Piece] = []
        self.reader = Reader(live)
        self.sizes = self.reader.sizes
        self.orders: dict[Value, Order] = {}
        self._copies: dict[tuple[Value, Shape], Held] = {}

    def add(self, piece: Piece, node: Value) -> None:
        piece.nodes = list(dict.fromkeys([node, *self.reader.visited]))
        piece.early |= piece.domain.rows * piece.domain.length == 1
        self.pieces.append(piece)

    def store(self, node: Value, at: Position, buffer: Buffer, offset: Index, x: Expr) -> Store:
        """Stores `x`, which is the node's element at `at`, wherever that is needed."""
        return Store(buffer, offset, x, guards=self.sizes.guards(self.sizes.needed(node), at))

    def write(self, value: Value, held: Held, region: Sequence[tuple[int, int]] = ()) -> Piece:
        """Writes `value` into `held`, at a start and with a step for each axis."""
        self.reader.restart()
        domain, at = every_position(value.shape, order_of(held.strides))
        there = [i * step + start for i, (start, step) in zip(at, region, strict=False)] or at
        write = self.store(value, at, held.buffer, held.offset(there), self.reader.read(value, at))
        self.add(Piece(domain, [write], []), value)
        return self.pieces[-1]

    def copy(self, value: Value, order: Shape) -> Held:
        if (value, order) not in self._copies:
            held = Held(Buffer(value.dtype, value.size), strides_of(value.shape, order))
            self._copies[value, order] = held
            if value.size:
                self.write(value, held)
        return self._copies[value, order]


def row_of(domain: Domain) -> Index:
    return of(Axis(ROWS, domain.rows))


def every_position(shape: Shape, order: Order) -> tuple[Domain, Position]:
    domain = Domain(math.prod(shape))
    return domain, unflatten(row_of(domain), shape, order)


def order_of(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
