"""Integer arithmetic on loop counters: what views become.

An index is a constant plus multiples of atoms, and every atom lies in `range(atom.size)`. Division
rounds down, and is simplified by those ranges, so that a reshape and its inverse cancel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from ...ir.types import Shape, ceil_div, strides_of

if TYPE_CHECKING:
    from .expr import Expr

INT32_LIMIT = 2**31 - 2**20
"""The largest 32-bit index, less room for the part of a last tile that lies past the end."""
# Equal layers, and the elements of one tile, ask for the same few indices again and again.
_remembered = functools.lru_cache(maxsize=2048)


class Axis(NamedTuple):
    """A loop counter."""

    name: str
    size: int

    def __str__(self) -> str:
        return self.name


class Digit(NamedTuple):
    """`base // unit % size`. The base is never negative."""

    base: Index
    unit: int
    size: int

    @property
    def wraps(self) -> bool:
        """Whether the `% size` changes anything."""
        return self.base.high // self.unit >= self.size

    def __str__(self) -> str:
        base = self.base if self.base.single else f"({self.base})"
        return f"({base}{f' // {self.unit}' * (self.unit > 1)}{f' % {self.size}' * self.wraps})"


class Pick(NamedTuple):
    """A computed int64, clamped to `range(size)`."""

    value: Expr
    size: int

    def __str__(self) -> str:
        return f"pick{self.value.serial}"


Atom: TypeAlias = Axis | Digit | Pick


class Index:
    __slots__ = ("_hash", "constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: Iterable[tuple[Atom, int]] = ()) -> None:
        """No atom may be given twice."""
        kept = [(atom, factor) for atom, factor in terms if factor and atom.size > 1]
        if len(kept) > 1:
            kept.sort(key=lambda term: -abs(term[1]))
            if len({abs(factor) for _, factor in kept}) < len(kept):
                kept.sort(key=lambda term: (-abs(term[1]), str(term[0])))
        self.constant, self.terms = constant, tuple(kept)
        self.low = self.high = constant
        for atom, factor in kept:
            if factor > 0:
                self.high += factor * (atom.size - 1)
            else:
                self.low += factor * (atom.size - 1)
        self._hash = hash((constant, self.terms))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Index)
            and self.constant == other.constant
            and self.terms == other.terms
        )

    @_remembered
    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, Index):
            return weighted_sum((self, other), (1, 1))
        return Index(self.constant + other, self.terms) if other else self

    @_remembered
    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        return Index(self.constant * factor, [(atom, f * factor) for atom, f in self.terms])

    @_remembered
    def __floordiv__(self, unit: int) -> Index:
        if unit == 1:
            return self
        whole, rest = _separate(self, unit)
        if rest.high < unit:
            return whole
        if (found := _coarse_and_fine(rest, unit)) is not None:
            return whole + found[1] // (unit // found[0])
        atom = rest.single
        if isinstance(atom, Digit) and (atom.size % unit == 0 or not atom.wraps):
            return whole + of(Digit(atom.base, atom.unit * unit, ceil_div(atom.size, unit)))
        return whole + of(Digit(rest, unit, rest.high // unit + 1))

    @_remembered
    def __mod__(self, size: int) -> Index:
        rest = _separate(self, size)[1]
        if rest.high < size:
            return rest
        if (found := _coarse_and_fine(rest, size)) is not None:
            step, coarse, fine = found
            return coarse % (size // step) * step + fine
        atom = rest.single
        if isinstance(atom, Digit) and (atom.size % size == 0 or not atom.wraps):
            return of(Digit(atom.base, atom.unit, size))
        return of(Digit(rest, 1, size))

    @property
    def single(self) -> Atom | None:
        """The atom that this equals, if there is one."""
        if len(self.terms) == 1 and not self.constant and self.terms[0][1] == 1:
            return self.terms[0][0]
        return None

    def atoms(self) -> Iterator[Atom]:
        """All of its atoms, including those nested in digits."""
        for atom, _ in self.terms:
            yield atom
            if isinstance(atom, Digit):
                yield from atom.base.atoms()

    @_remembered
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*[axes_of(atom) for atom, _ in self.terms])

    def stride(self, axis: Axis) -> int | None:
        """How much it grows with each step of `axis`, or None if that varies."""
        found = 0
        for atom, factor in self.terms:
            if atom == axis:
                found = factor
            elif not isinstance(atom, Axis) and axis in axes_of(atom):
                return None
        return found

    def replace(self, new: Callable[[Axis | Pick], Index]) -> Index:
        parts = []
        for atom, _ in self.terms:
            if isinstance(atom, Digit):
                quotient = atom.base.replace(new) // atom.unit
                parts.append(quotient % atom.size if atom.wraps else quotient)
            else:
                parts.append(new(atom))
        return weighted_sum(parts, [factor for _, factor in self.terms], self.constant)

    def __str__(self) -> str:
        parts = [str(atom) if f == 1 else f"{f} * {atom}" for atom, f in self.terms]
        if self.constant or not parts:
            parts.append(str(self.constant))
        return " + ".join(parts).replace("+ -", "- ")

    __repr__ = __str__


ZERO = Index()


@_remembered
def of(atom: Atom) -> Index:
    return Index(0, ((atom, 1),))


def axes_of(atom: Atom) -> frozenset[Axis]:
    if isinstance(atom, Axis):
        return frozenset((atom,))
    return atom.base.axes() if isinstance(atom, Digit) else atom.value.axes


def weighted_sum(parts: Iterable[Index], weights: Iterable[int], constant: int = 0) -> Index:
    return _weighted_sum(tuple(parts), tuple(weights), constant)


@_remembered
def _weighted_sum(parts: tuple[Index, ...], weights: Shape, constant: int) -> Index:
    terms: dict[Atom, int] = {}
    for part, weight in zip(parts, weights, strict=True):
        constant += part.constant * weight
        for atom, factor in part.terms:
            terms[atom] = terms.get(atom, 0) + factor * weight
    digits = [(atom, f) for atom, f in terms.items() if f and isinstance(atom, Digit)]
    for lower, factor in digits:
        for upper, above in digits:
            adjacent = upper.unit == lower.unit * lower.size and above == factor * lower.size
            if adjacent and upper.base == lower.base:
                del terms[lower], terms[upper]
                joined = lower.base // lower.unit % (lower.size * upper.size)
                return weighted_sum((Index(constant, terms.items()), joined), (1, factor))
    return Index(constant, terms.items())


def _separate(index: Index, unit: int) -> tuple[Index, Index]:
    """`whole` and `rest` with `index == whole * unit + rest` and `0 <= rest.low < unit`."""
    rest = Index(index.constant, [term for term in index.terms if term[1] % unit])
    carried = rest.low // unit
    whole = Index(carried, [(atom, f // unit) for atom, f in index.terms if f % unit == 0])
    return whole, rest + -carried * unit


def _coarse_and_fine(index: Index, unit: int) -> tuple[int, Index, Index] | None:
    """A divisor `step` of `unit`, with `index == coarse * step + fine` and `fine < step`."""
    for _, factor in index.terms:
        if (step := math.gcd(factor, unit)) > 1:
            coarse, fine = _separate(index, step)
            if fine.high < step:
                return step, coarse, fine
    return None


def needs_64_bits(indices: Iterable[Index], *sizes: int) -> bool:
    found = [*indices]
    found += [x.base for index in found for x in index.atoms() if isinstance(x, Digit)]
    return max([*sizes, *(x.high - min(x.low, 0) for x in found)]) > INT32_LIMIT


def unflatten(flat: Index, shape: Shape, order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """The position of element number `flat` in a dense array."""
    total = math.prod(shape)
    return tuple(
        ZERO if size == 1 else flat // unit if unit * size == total else flat // unit % size
        for size, unit in zip(shape, strides_of(shape, order), strict=True)
    )


def split_axis(axis: Axis, indices: Iterable[Index]) -> tuple[tuple[Axis, ...], Index]:
    """Splits a loop so that `indices` need no division: `i // 8` and `i % 8` become two loops.

    Returns the new axes, the outermost first, and `axis` in terms of them.
    """
    cuts = {
        cut
        for index in indices
        for atom in index.atoms()
        if isinstance(atom, Digit) and atom.base.single == axis
        for cut in (atom.unit, atom.unit * atom.size)
    }
    sizes, below = [], 1
    for cut in sorted(cuts | {axis.size}):
        if cut > below and cut % below == 0 and axis.size % cut == 0:
            sizes.append(cut // below)
            below = cut
    shape = tuple(reversed(sizes))
    parts = tuple(Axis(f"{axis.name}{number}", size) for number, size in enumerate(shape))
    return parts, weighted_sum(map(of, parts), strides_of(shape))
