"""Sizes at run time as expressions, and the guards and offsets that are made of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from ....ir.sizes import Formula, Size
from ....ir.sizes.arithmetic import content
from ....ir.types import INT64, Shape
from ....ir.value import Value
from ...ranges import boxes
from ...ranges.liveness import Liveness
from ...ranges.ops import Box, Limit, is_leaf
from ..expr import Bound, Expr, below, index_value, literal, make, pick
from ..index import ZERO, Axis, Index
from ..kernels import ATTENTION_AXES, LINE_AXES, Extent


def _op(op: str, a: Expr, b: Expr) -> Expr:
    return make(op, INT64, (a, b))


class RunTimeSizes:
    def __init__(self, live: Liveness, load_number: Callable[[Value], Expr]) -> None:
        self._live, self._load_number = live, load_number

    def value(self, size: int) -> Expr:
        if not isinstance(size, Size):
            return literal(size, INT64)
        terms = []
        for atoms, factor in size.terms.items():
            factors = [
                *map(self._atom, atoms),
                *[literal(factor, INT64)] * (factor != 1 or not atoms),
            ]
            terms.append(functools.reduce(functools.partial(_op, "mul"), factors))
        return functools.reduce(functools.partial(_op, "add"), terms)

    def _atom(self, atom: Formula) -> Expr:
        if is_leaf(atom):
            return self._load_number(self._live.numbers[atom])
        a, b = map(self.value, atom.args)
        if atom.op in ("min", "max"):
            return _op(f"{atom.op}imum", a, b)
        # A kernel's division rounds toward zero, and Python's down.
        rest = _op("rem", _op("add", _op("rem", a, b), b), b)
        return rest if atom.op == "mod" else _op("div", _op("sub", a, rest), b)

    def guards(self, box: Box, at: Sequence[Index]) -> tuple[Bound, ...]:
        """They hold where the position `at` is in the box."""
        return tuple(below(digit(x, at), self.value(x.extent), x.size) for x in box)

    def needed(self, node: Value) -> Box:
        return self._live.needed.get(node, ())

    def terms(self, node: Value) -> Box:
        return self._live.terms.get(node, ())

    def library_extents(self, node: Value) -> tuple[Extent, ...]:
        if node.op not in ("scan", "argsort"):
            box = [
                x._replace(unit=1, size=x.period, extent=x.extent * x.unit)
                for x in self.terms(node)
            ]
            axes = {x.axis: Axis(ATTENTION_AXES[x.axis], x.size) for x in box}
        else:
            axis, shape = node.attrs["axis"], node.shape
            lines = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
            box = [*boxes.reshaped(self.needed(node), shape, lines)] if node.size else []
            axes = dict(enumerate(map(Axis, LINE_AXES, lines)))
        return tuple(Extent(axes[x.axis], x.unit, x.size, self.value(x.extent)) for x in box)

    def term_sizes(self, reduction: Value, axis: int) -> list[int]:
        """A reduced axis as nested ones, the outermost first, cut where its padding repeats."""
        periods = {x.period for x in self.terms(reduction) if x.axis == axis}
        cuts = sorted({*periods, reduction.operands[0].shape[axis]}, reverse=True)
        return [outer // inner for outer, inner in itertools.pairwise([*cuts, 1])]

    def dense(self, node: Value, at: Sequence[Index]) -> tuple[Index, tuple[Bound, ...]]:
        """Where a `pack` writes or an `unpack` reads, and the guards under which it may."""
        extents: Shape = node.attrs["extents"]
        offset, run = ZERO, ZERO
        # `run` counts along the axes since the last named one, whose strides are multiples of
        # `stride`. It has `count` positions if all are real, and `length` in the padded array.
        count = length = stride = greatest_stride = 1
        for axis in reversed(range(node.ndim)):
            run += at[axis] * length
            count, length = count * extents[axis], length * node.shape[axis]
            if isinstance(extents[axis], Size) or axis == 0:
                unit = content(stride)
                if isinstance(stride, Size) and run != ZERO:
                    scaled = _op("mul", index_value(run), self.value(stride // unit))
                    run = pick(scaled, (length - 1) * (greatest_stride // unit) + 1)
                offset += run * unit
                stride, greatest_stride = stride * count, greatest_stride * length
                run, count, length = ZERO, 1, 1
        sizes = enumerate(zip(node.shape, extents, strict=True))
        box = tuple(Limit(a, 1, size, n) for a, (size, n) in sizes if isinstance(n, Size))
        return offset, self.guards(box, at)


def digit(limit: Limit, at: Sequence[Index]) -> Index:
    """What `limit` compares with its extent, at a position."""
    return at[limit.axis] // limit.unit % limit.size
