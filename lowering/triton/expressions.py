"""Writes the planner's scalar expressions as operations on tiles."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ...ir.types import FLOAT32, INT32, INT64
from ..fusion.expr import Bound, Expr, Store, picked, walk
from ..fusion.index import Atom, Axis, Digit, Index
from ..fusion.kernels import Extent
from . import scalars
from .code import Writer, all_of, load, store

HOLE = re.compile(r"«(-?\d+)»")
_ATOMICS = {"add": "atomic_add", "min": "atomic_min", "max": "atomic_max"}


def hole(number: int) -> str:
    """Marks a size or a stride in the source. Kernels that differ only in these share a launch."""
    return f"«{number}»"


def filled(text: str) -> str:
    return HOLE.sub(r"\1", text)


class Expressions:
    """Each axis is a variable of its own name, and parameter `n` is the pointer `pn`."""

    def __init__(self, write: Writer, masks: Mapping[Axis, str | None], wide: bool) -> None:
        self.write, self.masks, self.wide = write, dict(masks), wide
        self.names: dict[Expr | Atom, str] = {}
        self.reduce: Callable[[Expr], str] | None = None
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        outer = dict(self.names)
        with self.write.block(opening):
            yield
        self.names = outer

    def define(self, text: str, prefix: str = "v") -> str:
        name = f"{prefix}{next(self._numbers)}"
        self.write(f"{name} = {text}")
        return name

    def compute(self, roots: Iterable[Expr]) -> None:
        for x in walk(roots, self.names):
            if x.op == "literal":
                self.names[x] = scalars.literal(x.number, x.dtype)
            else:
                self.names[x] = self.define(self._formula(x))

    def _formula(self, x: Expr) -> str:
        if x.op == "load":
            return self._load(x)
        if x.op == "index":
            return f"({self.index(x.attr)}).to(tl.int64)"
        if x.op == "within":
            return all_of(self._conditions(x.attr)) or scalars.literal(True, x.dtype)
        if x.op == "reduce":
            assert self.reduce is not None
            return self.reduce(x)
        operands = [self.names[arg] for arg in x.args]
        bare = [i for i, arg in enumerate(x.args) if arg.op == "literal"]
        if len(bare) == 1 and (x.op in scalars.INFIX or x.op in scalars.COMPARISONS):
            operands[bare[0]] = _bare_number(x.args[bare[0]]) or operands[bare[0]]
        return scalars.expression(x.op, operands, x.args[-1].dtype, x.dtype)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return atom.name
        if atom not in self.names:
            if isinstance(atom, Digit):
                text = self.index(atom.base) if atom.base.single else f"({self.index(atom.base)})"
                text += f" // {hole(atom.unit)}" * (atom.unit > 1)
                text += f" % {hole(atom.size)}" * atom.wraps
            else:
                text = f"tl.minimum(tl.maximum({self.names[atom.value]}, 0), {hole(atom.size - 1)})"
                text += "" if self.wide else ".to(tl.int32)"
            self.names[atom] = self.define(text, "at")
        return self.names[atom]

    def index(self, index: Index, along: Iterable[Axis] = ()) -> str:
        """The source of an index, broadcast over the axes `along` that it does not vary with."""
        terms = [self._atom(x) + f" * {hole(f)}" * (f != 1) for x, f in index.terms]
        terms += [f"{axis.name} * 0" for axis in along if axis not in index.axes()]
        return " + ".join(terms + [hole(index.constant)] * bool(index.constant)) or "0"

    def _address(self, buffer: int, offset: Index, axes: Iterable[Axis]) -> str:
        text = self.index(offset, axes)
        if text == "0":
            return f"p{buffer}"
        return f"p{buffer} + ({text})" if " + " in text else f"p{buffer} + {text}"

    def _conditions(self, bound: Bound) -> list[str]:
        position, size = bound
        if bound.decided() is not None:
            return []
        text = self.index(position)
        lower, upper = f"{text} >= 0", f"{text} < {hole(size)}"
        return [lower] * (position.low < 0) + [upper] * (position.high >= size)

    def _load(self, x: Expr) -> str:
        buffer, offset, guards = x.attr
        if any(guard.decided() is False for guard in guards):
            return scalars.literal(0, x.dtype)
        axes = [axis for axis in self.masks if axis in x.axes]
        conditions = [text for guard in guards for text in self._conditions(guard)]
        mask = all_of([*(self.masks[axis] for axis in axes), *conditions])
        return scalars.from_memory(load(self._address(buffer, offset, axes), mask), x.dtype)

    def extent(self, extent: Extent) -> str:
        """Writes how many positions of each period of its axis a call needs."""
        self.compute([extent.value])
        text = f"tl.minimum({self.names[extent.value]}, {hole(extent.size)})"
        text += "" if self.wide else ".to(tl.int32)"
        return self.define(text + f" * {hole(extent.unit)}" * (extent.unit > 1), "end")

    def return_past(self, extent: Extent, first: str, count: int) -> None:
        """Ends the program if a call needs none of the `count` positions from `first` on."""
        end, period = self.extent(extent), hole(extent.unit * extent.size)
        place = self.define(f"({first}) % {period}", "at")
        with self.write.block(f"if ({place} >= {end}) & ({place} + {count} <= {period})"):
            self.write("return")

    def store(self, stores: Sequence[Store], always: Iterable[Axis], in_place: bool) -> None:
        """Writes the stores, each over the axes of its offset and those in `always`."""
        self.compute([*picked(i for x in stores for i in x.indices()), *(x.value for x in stores)])
        if in_place and stores:
            # The thread that stores an element need not be the one that loaded it.
            self.write("tl.debug_barrier()")
        for buffer, offset, value, combine, guards in stores:
            varying = offset.axes().union(always, *(guard.position.axes() for guard in guards))
            axes = [axis for axis in self.masks if axis in varying]
            conditions = [text for guard in guards for text in self._conditions(guard)]
            mask = all_of([*map(self.masks.get, axes), *conditions])
            address = self._address(buffer, offset, axes)
            text = scalars.to_memory(self.names[value], value.dtype)
            if combine in _ATOMICS:
                self.write(f'tl.{_ATOMICS[combine]}({address}, {text}, {mask}, sem="relaxed")')
            else:
                self.write(store(address, text, mask))


def _bare_number(x: Expr) -> str | None:
    """A literal as a plain Python number, where Triton would give that the right type and value."""
    number = x.number
    if x.dtype in (INT32, INT64):
        return str(number) if abs(int(number)) < 2**31 else None
    if x.dtype == FLOAT32 and 1e-30 < abs(number) < 1e30:
        return str(number) if np.float32(float(str(number))) == number else None
    return None
