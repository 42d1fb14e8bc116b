"""Turns a value at a position into a scalar expression. Views become index arithmetic here."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ....ir import traits
from ....ir.types import INT32, INT64, Array, Shape, strides_of
from ....ir.value import Value
from ...ranges.liveness import Liveness
from ..expr import Access, Bound, Expr, index_value, literal, make, pick, within
from ..index import ZERO, Index, unflatten, weighted_sum
from ..kernels import Buffer, Place, Space
from .run_time_sizes import RunTimeSizes

Position = tuple[Index, ...]
Guards = tuple[Bound, ...]


class Held(NamedTuple):
    """A value in memory."""

    buffer: Buffer
    strides: Shape

    def offset(self, position: Sequence[Index]) -> Index:
        return weighted_sum(position, self.strides)


class Reader:
    def __init__(self, live: Liveness) -> None:
        self.held: dict[Value, Held] = {}
        self.sizes = RunTimeSizes(live, lambda number: load(self.held[number], ()))
        self.constants: list[Array] = []
        self.visited: dict[Value, None] = {}
        """The nodes computed since `restart`."""
        self._known: dict[Hashable, Expr] = {}

    def restart(self) -> None:
        self.visited, self._known = {}, {}

    def read(self, value: Value, at: Position, guards: Guards = ()) -> Expr:
        """`at` is inside the value wherever all `guards` hold."""
        key = value, at, guards
        if key not in self._known:
            held = self.held.get(value)
            self._known[key] = load(held, at, guards) if held else self.compute(value, at, guards)
        return self._known[key]

    def compute(self, node: Value, at: Position, guards: Guards = ()) -> Expr:
        """The node's element from those of its operands, even if the node is held in memory."""
        if node.op in traits.ELEMENTWISE:
            self.visited[node] = None
            return make(
                node.op, node.dtype, tuple([self.read(x, at, guards) for x in node.operands])
            )
        if node.op in INLINED:
            return INLINED[node.op](self, node, at, guards)
        return self.read(node.operands[0], _through_view(node, at), guards)

    def _constant(self, node: Value, at: Position, guards: Guards) -> Expr:
        data = node.attrs["data"]
        if data.size == 1:
            return literal(data.reshape(()), node.dtype)
        if node.dtype in (INT32, INT64) and (steps := _progression(data)) is not None:
            value = index_value(weighted_sum(at, steps, int(data.flat[0])))
            return value if node.dtype == INT64 else make("cast", INT32, (value,))
        buffer = Buffer(node.dtype, node.size, Place(Space.CONSTANT, len(self.constants)))
        self.constants.append(np.ascontiguousarray(data))
        self.held[node] = Held(buffer, strides_of(node.shape))  # Later reads load it from here.
        return load(self.held[node], at, guards)

    def _choose(
        self, bounds: Sequence[Bound], x: Value, at: Position, guards: Guards, other: Expr
    ) -> Expr:
        if not x.size or any(bound.decided() is False for bound in bounds):
            return other
        open_bounds = tuple(bound for bound in bounds if bound.decided() is None)
        chosen = self.read(x, at, guards + open_bounds)
        for bound in open_bounds:
            chosen = make("select", x.dtype, (within(bound), chosen, other))
        return chosen

    def _concat(self, node: Value, at: Position, guards: Guards) -> Expr:
        self.visited[node] = None
        axis, start = node.attrs["axis"], 0
        result: Expr | None = None
        for part in node.operands:
            bound = Bound(at[axis] + -start, part.shape[axis])
            inside = (*at[:axis], bound.position, *at[axis + 1 :])
            start += bound.size
            if result is not None:
                result = self._choose([bound], part, inside, guards, result)
            elif part.size and bound.decided() is not False:
                result = self.read(part, inside, guards if bound.decided() else (*guards, bound))
        return literal(0, node.dtype) if result is None else result

    def _pad(self, node: Value, at: Position, guards: Guards) -> Expr:
        self.visited[node] = None
        (x, fill), bounds, inside = node.operands, [], []
        for index, size, (before, after, between) in zip(
            at, x.shape, node.attrs["padding"], strict=True
        ):
            shifted = index + -before
            inside.append(shifted // (between + 1))
            if before or after:
                bounds.append(Bound(inside[-1], size))
            if between:
                bounds.append(Bound(shifted % (between + 1), 1))
        return self._choose(bounds, x, tuple(inside), guards, self.read(fill, ()))

    def _gather(self, node: Value, at: Position, guards: Guards) -> Expr:
        self.visited[node] = None
        x, *indices = node.operands
        if not x.size:
            return literal(0, node.dtype)
        return self.read(
            x, self.addressed(x.shape, indices, node.attrs["axes"], at, guards), guards
        )

    def _take(self, node: Value, at: Position, guards: Guards) -> Expr:
        self.visited[node] = None
        (x, index), axis = node.operands, node.attrs["axis"]
        picked = pick(self.read(index, (at[axis],), guards), x.shape[axis])
        return self.read(x, (*at[:axis], picked, *at[axis + 1 :]), guards)

    def _mask(self, node: Value, at: Position, guards: Guards) -> Expr:
        (x, fill), inside = node.operands, self.sizes.guards(node.attrs["box"], at)
        return self._choose(inside, x, at, guards, self.read(fill, ()))

    def _unpack(self, node: Value, at: Position, guards: Guards) -> Expr:
        buffer, (offset, inside) = self.held[node.operands[0]].buffer, self.sizes.dense(node, at)
        return make("load", node.dtype, attr=Access(buffer, offset, guards + inside))

    def addressed(
        self, shape: Shape, indices: Sequence[Value], axes: Shape, at: Position, guards: Guards = ()
    ) -> Position:
        """Where a gather reads, or a scatter writes."""
        rank = indices[0].ndim
        picks = {
            axis: pick(self.read(index, at[:rank], guards), shape[axis])
            for axis, index in zip(axes, indices, strict=True)
        }
        rest = iter(at[rank:])
        return tuple(picks[axis] if axis in picks else next(rest) for axis in range(len(shape)))


INLINED: dict[str, Callable[[Reader, Value, Position, Guards], Expr]] = {
    "constant": Reader._constant,
    "iota": lambda reader, node, at, guards: index_value(at[0]),
    "concat": Reader._concat,
    "pad": Reader._pad,
    "gather": Reader._gather,
    "take": Reader._take,
    "mask": Reader._mask,
    "unpack": Reader._unpack,
}
"""The ops that can be computed where they are read, besides views and elementwise ones."""


def load(held: Held, at: Position, guards: Guards = ()) -> Expr:
    offset = held.offset(at)
    is_safe = Bound(offset, held.buffer.size).decided()
    return make(
        "load", held.buffer.dtype, attr=Access(held.buffer, offset, () if is_safe else guards)
    )


def _progression(data: Array) -> list[int] | None:
    """The step along each axis, if the elements are evenly spaced, as a folded `iota`'s are."""
    first = int(data.flat[0])
    units = zip(data.shape, strides_of(data.shape), strict=True)
    steps = [int(data.flat[unit]) - first if size > 1 else 0 for size, unit in units]
    if max(map(abs, (first, *steps))) >= 1 << 24:
        return None
    expected = first + np.tensordot(steps, np.indices(data.shape), 1)
    return steps if np.array_equal(data, expected) else None


def _reshaped(at: Position, shape: Shape, old: Shape) -> Position:
    """Maps each run of axes apart, so that a guarded index out of range disturbs no other."""
    if 0 in old:
        return (ZERO,) * len(old)
    found: list[Index] = []
    start = 0
    for end in range(1, len(shape) + 1):
        size, count, covered = math.prod(shape[start:end]), 0, 1
        while covered < size:
            covered *= old[len(found) + count]
            count += 1
        if covered == size:
            flat = weighted_sum(at[start:end], strides_of(shape[start:end]))
            found += unflatten(flat, old[len(found) : len(found) + count])
            start = end
    return (*found, *[ZERO] * (len(old) - len(found)))


def _through_view(node: Value, at: Position) -> Position:
    (x,), attrs = node.operands, node.attrs
    match node.op:
        case "reshape":
            return _reshaped(at, node.shape, x.shape)
        case "transpose":
            return tuple(at[attrs["order"].index(axis)] for axis in range(x.ndim))
        case "broadcast":
            return tuple(ZERO if size == 1 else i for size, i in zip(x.shape, at, strict=False))
        case "slice":
            region = zip(at, attrs["region"], strict=True)
            return tuple(index * step + start for index, (start, _, step) in region)
        case "reverse":
            flipped = attrs["axes"]
            return tuple(i * -1 + (x.shape[a] - 1) if a in flipped else i for a, i in enumerate(at))
        case "windows":
            first, rank = attrs["first"], len(attrs["sliding"])
            slid = (
                weighted_sum((at[first + axis], at[first + rank + axis]), (step, gap), start)
                for axis, ((_, step, _, gap), start) in enumerate(
                    zip(attrs["sliding"], attrs["starts"], strict=True)
                )
            )
            return (*at[:first], *slid, *at[first + 2 * rank :])
        case "stored":
            return at
    raise AssertionError(f"{node.op} is neither held in memory nor a view")
