"""Values with named sizes, held in padded arrays, and the moves between ways of holding them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ...ir import ops
from ...ir.sizes import Size, Symbolic, is_symbolic
from ...ir.sizes.arithmetic import content, exact_quotient
from ...ir.sizes.dimensions import Ranges
from ...ir.sizes.expressions import as_size
from ...ir.types import FLOAT64, INT64, DType, Shape, extremes, strides_of
from ...ir.value import Operand, Value, apply
from .ops import Box, Limit, leaves_of

Factors: TypeAlias = tuple[int, ...]
"""How one axis is held: as these nested axes, each padded apart. So `[batch, length]` becomes
`[batch * length]` without moving. A plain axis has one factor."""
# A size that is not a polynomial is tried at this many points of its range, to find its greatest.
_SAMPLES = 256


class Padded(NamedTuple):
    value: Value
    axes: tuple[Factors, ...]

    @property
    def shape(self) -> Shape:
        """That of the real elements."""
        return tuple(map(math.prod, self.axes))

    def with_axis(self, value: Value, axis: int, factors: Factors) -> Padded:
        return Padded(value, (*self.axes[:axis], factors, *self.axes[axis + 1 :]))


def plain(shape: Shape) -> tuple[Factors, ...]:
    return tuple((size,) for size in shape)


def runs(factors: Iterable[int]) -> Factors:
    """Joins each static factor to the one before, since no padding lies between them."""
    joined: list[int] = []
    for factor in factors:
        if joined and not isinstance(factor, Size):
            joined[-1] *= factor
        elif factor != 1:
            joined.append(factor)
    return tuple(joined) or (1,)


def runs_of(axes: Iterable[Factors]) -> Factors:
    return runs(itertools.chain(*axes))


def fitted(x: Value, shape: Shape) -> Value:
    """Cuts or extends the end of each axis, with zeros."""
    return ops.pad(x, [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)])


class Arrays:
    """Builds padded values for one range of sizes, and notes what they need of a call."""

    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges
        self.capacities: dict[Size, int] = {}
        """The padded length for each size. A call must keep each size from 1 to that."""
        self.numbers: dict[Symbolic, Value] = {}
        """The inputs through which a call passes whatever it computes from the sizes."""

    def capacity(self, size: int) -> int:
        if not isinstance(size, Size):
            return size
        if size not in self.capacities:
            self.capacities[size] = max(1, *self._samples(size))
        return self.capacities[size]

    def _samples(self, size: Size) -> Iterable[int]:
        names = sorted(size.names)
        is_polynomial = all(atom.op == "dim" for atoms in size.terms for atom in atoms)
        count = 1 if is_polynomial else max(1, round(_SAMPLES ** (1 / len(names))) // 2)
        whole = (range(low, high + 1) for low, high in map(self._ranges.__getitem__, names))
        for point in itertools.product(*({*x[:count], *x[-count:]} for x in whole)):
            try:
                yield size.evaluate(dict(zip(names, point, strict=True)))
            except (ArithmeticError, ValueError):
                yield 0

    def capacities_of(self, sizes: Iterable[int]) -> Shape:
        return tuple(map(self.capacity, sizes))

    def padded_shape(self, axes: Iterable[Factors]) -> Shape:
        return tuple(math.prod(self.capacities_of(factors)) for factors in axes)

    def number(self, x: Any) -> Value:
        """An int64 or a float64 with no axes."""
        if not isinstance(x, Symbolic):
            return ops.constant(x, INT64)
        if x not in self.numbers:
            self.numbers[x] = ops.placeholder(FLOAT64 if type(x.example) is float else INT64)
        return self.numbers[x]

    def _sized(self, op: str, operands: Sequence[Value], sizes: Shape, **attrs: Any) -> Value:
        leaves = leaves_of(sizes)
        numbers = (self.number(as_size(leaf)) for leaf in leaves)
        return apply(op, *operands, *numbers, **attrs, leaves=leaves)

    def unpack(self, argument: Value, shape: Shape) -> Padded:
        value = self._sized("unpack", [argument], shape, extents=shape, shape=argument.shape)
        return Padded(value, plain(shape))

    def pack(self, x: Padded, shape: Shape) -> Value:
        extents = tuple(itertools.chain(*x.axes))
        apart = ops.reshape(x.value, self.capacities_of(extents))
        return self._sized("pack", [apart], (*extents, *shape), extents=extents, shape=shape)

    def box(self, x: Padded, axes: Iterable[int]) -> Box:
        """Where the real elements lie along `axes`."""
        limits: list[Limit] = []
        for axis in sorted(axes):
            sizes = self.capacities_of(x.axes[axis])
            for factor, size, unit in zip(x.axes[axis], sizes, strides_of(sizes), strict=True):
                if isinstance(factor, Size) and size > 1:
                    step = content(factor)
                    limits.append(Limit(axis, unit * step, size // step, factor // step))
        return tuple(limits)

    def masked(self, x: Padded, axes: Iterable[int], fill: Operand = 0) -> Value:
        """`x` with `fill` as the padding of `axes`."""
        if not (box := self.box(x, axes)):
            return x.value
        fill = fill if isinstance(fill, Value) else ops.constant(fill, x.value.dtype)
        return self._sized("mask", [x.value, fill], tuple(x.extent for x in box), box=box)

    def trimmed(self, x: Padded) -> Value:
        """`x`, marked so that nothing computes its padding for a reader that takes it whole."""
        box = self.box(x, range(len(x.axes)))
        extents = tuple(limit.extent for limit in box)
        return self._sized("trim", [x.value], extents, box=box) if box else x.value

    def indices(self, factors: Factors) -> Value:
        """For each position of a padded axis, the index of the real element that lies there."""
        sizes = self.capacities_of(factors)
        terms = (
            ops.positions(sizes, axis) * self.number(stride)
            for axis, stride in enumerate(strides_of(factors))
        )
        return ops.flatten(functools.reduce(ops.add, terms))

    def positions(self, index: Value, factors: Factors) -> Value:
        """The inverse of `indices`. An index out of range is clamped."""
        if not is_symbolic(factors):
            return index
        index = ops.minimum(ops.maximum(index, 0), self.number(math.prod(factors) - 1))
        terms, units = [], strides_of(self.capacities_of(factors))
        for factor, unit in zip(factors[:0:-1], units[::-1], strict=False):
            outer = index / self.number(factor)
            terms.append((index - outer * self.number(factor)) * unit)
            index = outer
        return functools.reduce(ops.add, terms, index * units[0])

    def take(self, x: Padded, axis: int, index: Value, factors: Factors) -> Padded:
        """The real elements at `index` along `axis`, which is then held as `factors`."""
        positions, box = self.positions(index, x.axes[axis]), self.box(x, [axis])
        return x.with_axis(apply("take", x.value, positions, axis=axis, box=box), axis, factors)

    def conformed(self, x: Padded, axes: Mapping[int, Factors]) -> Padded:
        """The same value, with some axes held as other factors of the same product."""
        for axis, factors in axes.items():
            if x.axes[axis] == factors:
                continue
            shape = list(x.value.shape)
            (shape[axis],) = self.padded_shape([factors])
            if x.value.op == "broadcast" and x.value.operands[0].shape[axis:][:1] in ((), (1,)):
                x = x.with_axis(ops.broadcast(x.value.operands[0], shape), axis, factors)
            elif len(factors) == len(x.axes[axis]) == 1:
                x = x.with_axis(fitted(x.value, tuple(shape)), axis, factors)
            else:
                x = self.take(x, axis, self.indices(factors), factors)
        return x

    def made_plain(self, x: Padded, axes: Iterable[int]) -> Padded:
        return self.conformed(x, {axis: (x.shape[axis],) for axis in axes})

    def aligned(self, operands: Sequence[Padded], axes: Sequence[Sequence[int]]) -> list[Padded]:
        """Holds alike the axes that go together. `axes` lists them for each operand."""
        rows = ([x.axes[a] for a in own] for x, own in zip(operands, axes, strict=True))
        chosen = [max(column, key=len) for column in zip(*rows, strict=True)]
        return [
            self.conformed(x, dict(zip(own, chosen, strict=True)))
            for x, own in zip(operands, axes, strict=True)
        ]

    def reshaped(self, x: Padded, shape: Shape) -> Padded:
        held = runs_of(x.axes)
        if (axes := _regrouped(held, shape)) is not None:
            padded = self.padded_shape(axes)
            if math.prod(padded) != x.value.size:
                x = x._replace(value=fitted(ops.flatten(x.value), (math.prod(padded),)))
            return Padded(ops.reshape(x.value, padded), axes)
        # The padding lies elsewhere in the result, so whole rows have to move.
        wanted = runs(shape)
        width = math.gcd(content(held[-1]), content(wanted[-1]))
        factors = (*wanted[:-1], wanted[-1] // width)
        rows = self.take(self.as_rows(x, width), 0, self.indices(factors), factors)
        return Padded(ops.reshape(rows.value, self.capacities_of(shape)), plain(shape))

    def as_rows(self, x: Padded, width: int) -> Padded:
        """`x` as a matrix. `width` must divide its innermost run."""
        *outer, last = runs_of(x.axes)
        value = ops.reshape(x.value, (x.value.size // width, width))
        return Padded(value, ((*outer, last // width), (width,)))


def _regrouped(held: Factors, shape: Shape) -> tuple[Factors, ...] | None:
    """How the axes of `shape` are held if no element moves, or None if they cannot be."""
    pending, axes = list(held), []
    for axis, size in reversed(list(enumerate(shape))):
        own: list[int] = []
        while size != 1:
            if not pending:
                return None
            run, is_outermost = pending.pop(), not pending
            if is_outermost and math.prod(shape[:axis]) == 1:
                own.append(size)  # It equals the run, however the two are spelled.
                break
            if not isinstance(size, Size) and (is_outermost or content(run) % size == 0):
                pending.append(run // size)
                own.append(size)
                break
            if (rest := exact_quotient(size, run)) is None:
                return None
            own.append(run)
            size = rest
        axes.append(runs(reversed(own)))
    return tuple(reversed(axes))


def neutral(kind: str, dtype: DType) -> Any:
    """The number that leaves a reduction or a scatter of this kind unchanged."""
    if kind in ("max", "min"):
        return extremes(dtype)[kind == "min"]
    return int(kind in ("prod", "mul"))
