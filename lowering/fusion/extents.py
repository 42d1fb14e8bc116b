"""Turns guards on sizes at run time into the points at which a kernel's loops can stop."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

from ...ir.types import INT64
from .expr import Bound, Expr, Store, below, expressions, index_value, literal, make, neutral
from .index import Axis, Digit, Index, Pick, of
from .kernels import Extent


def _sides(guard: Bound) -> tuple[Index, Expr] | None:
    """`position` and `extent`, if the guard implies `position < extent` for a whole call."""
    terms = guard.position.terms
    picks = [term for term in terms if isinstance(term[0], Pick) and not term[0].value.axes]
    position = Index(0, [(atom, -factor) for atom, factor in terms if (atom, factor) not in picks])
    if len(picks) != 1 or picks[0][1] != 1 or not position.terms or position.low < 0:
        return None
    return position, index_value(Index(guard.position.constant + 1, picks))


def coarsened(guard: Bound) -> Bound:
    """An equal guard that does not divide, and so does not split a loop where its unit ends."""
    sides = _sides(guard)
    if sides is None or not isinstance(digit := sides[0].single, Digit) or digit.unit == 1:
        return guard
    period = digit.unit * digit.size
    extent = make("mul", INT64, (sides[1], literal(digit.unit, INT64)))
    return below(digit.base % period, extent, period)


def _extents(guards: Iterable[Bound]) -> Iterator[Extent]:
    """What each guard says of the most significant part of its position."""
    for position, extent in filter(None, map(_sides, guards)):
        atom, factor = position.terms[0]
        if factor > 1:
            raised = make("add", INT64, (extent, literal(factor - 1, INT64)))
            extent = make("div", INT64, (raised, literal(factor, INT64)))
        digit = atom if isinstance(atom, Digit) else Digit(of(atom), 1, atom.size)
        axis = digit.base.single
        if isinstance(axis, Axis) and axis.size % (digit.unit * digit.size) == 0:
            yield Extent(axis, digit.unit, digit.size, extent)


def common_extents(uses: Sequence[Sequence[Bound]], axes: Sequence[Axis]) -> tuple[Extent, ...]:
    """The extents of `axes` past which each of `uses` has a guard that fails."""
    tables = [{x[:3]: x.value for x in _extents(guards) if x.axis in axes} for guards in uses]
    found = []
    for key in tables[0] if tables else ():
        if all(key in table for table in tables):
            values = dict.fromkeys(table[key] for table in tables)
            found.append(Extent(*key, functools.reduce(_maximum, values)))
    return tuple(found)


def _maximum(a: Expr, b: Expr) -> Expr:
    return make("maximum", INT64, (a, b))


def loop_extents(
    stores: Sequence[Store], outer: Sequence[Axis], inner: Sequence[Axis]
) -> tuple[Extent, ...]:
    along = [x.guards for x in stores if not x.offset.axes().isdisjoint(inner)]
    along += [_term_guards(x) for x in expressions(stores) if x.op == "reduce"]
    found = *common_extents([x.guards for x in stores], outer), *common_extents(along, inner)
    return tuple(x for x in found if x.size == x.axis.size)


def _term_guards(reduction: Expr) -> tuple[Bound, ...]:
    """The guards outside which its terms are neutral."""
    (term,), guards = reduction.args, []
    while term.op == "select" and term.args[0].op == "within":
        if term.args[2] is not neutral(reduction.attr, reduction.dtype):
            break
        guards.append(term.args[0].attr)
        term = term.args[1]
    return tuple(guards)
