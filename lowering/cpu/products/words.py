"""A product's operands as words: which multiplier takes them, and how a vector of words is made."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ...fusion.expr import Expr, Rewriter, make, walk
from ...fusion.index import Axis, Index, of
from ...fusion.kernels import Product, Strided
from ..emit.builder import Register
from ..emit.elementwise import register_type, to_memory
from ..emit.scope import Scope
from ..machine import Machine
from .multipliers import Multiplier, holds, multipliers

Moves = Callable[[Index], Mapping[Axis, Index]]
"""Given a lane's number, where it lies on the axes that a vector runs along."""


class Factors(NamedTuple):
    multiplier: Multiplier
    grouped: Axis
    """The summed axis whose neighbours share a word. Loops over it count words."""
    elements: tuple[Expr, ...]
    """Those of the left and the right operand, in the multiplier's types."""

    def words_along(self, axis: Axis) -> int:
        return axis.size // (self.multiplier.terms if axis == self.grouped else 1)


def choose_factors(kernel: Product, machine: Machine, follows: int | None = None) -> Factors:
    """Groups terms that are neighbours in memory: in both operands, or in the one it `follows`."""
    narrow, total = [*map(narrowest, kernel.elements)], kernel.elements[0].dtype
    sides = (
        (kernel.left, kernel.right) if follows is None else [(kernel.left, kernel.right)[follows]]
    )
    distances = {
        axis: sorted(abs(x.strides[number]) or math.inf for x in sides)
        for number, axis in enumerate(kernel.depth_axes)
        if all(x.axis != axis for x in kernel.extents)  # A word must not hold padding.
    }
    for found in multipliers(machine, total, narrow[0].dtype, narrow[1].dtype):
        axes = [axis for axis in distances if axis.size % found.terms == 0]
        if axes and math.prod(kernel.depth) > found.terms:
            pairs = zip(narrow, found.operands, strict=True)
            elements = tuple(x if x.dtype == own else make("cast", own, (x,)) for x, own in pairs)
            return Factors(found, min(axes, key=distances.__getitem__), elements)
    return Factors(Multiplier.plain(total), kernel.depth_axes[0], kernel.elements)


def narrowest(x: Expr) -> Expr:
    while x.op == "cast" and holds(x.dtype, x.args[0].dtype):
        x = x.args[0]
    return x


def as_words(
    factor: Strided, element: Expr, own: Axis, kernel: Product, factors: Factors
) -> Strided | None:
    """The operand with its offsets in words, if memory holds those. A batch's count elements."""
    terms, number = factors.multiplier.terms, kernel.depth_axes.index(factors.grouped)
    if element.op != "load" or (terms > 1 and factor.strides[number] != 1):
        return None
    strides = [x * terms if n == number else x for n, x in enumerate(factor.strides)]
    along = {atom: x for atom, x in factor.offset.terms if own in of(atom).axes()}
    if any(x % terms for x in (*strides, *along.values())):
        return None
    steps = ((atom, x // terms if atom in along else x) for atom, x in factor.offset.terms)
    offset = Index(factor.offset.constant, steps)
    return Strided(factor.buffer, offset, tuple(x // terms for x in strides))


class Words(NamedTuple):
    """A vector of words, as expressions of the counters of loops and of `lane`."""

    parts: tuple[Expr, ...]
    """One for each term of a word, or a single one that has all terms side by side."""
    lane: Axis
    length: int
    base: str

    @staticmethod
    def of(element: Expr, factors: Factors, count: int, moves: Moves) -> Words:
        terms, grouped = factors.multiplier.terms, factors.grouped
        base = register_type(factors.multiplier.total)

        def at(lane: Index, term: Index | int) -> Expr:
            axes = dict(moves(lane))
            axes[grouped] = axes.get(grouped, of(grouped)) * terms + term
            return Rewriter(axes).expr(element)

        lane = Axis("lane", count * terms)
        joint = at(of(lane) // terms, of(lane) % terms)
        if all(x.attr.offset.stride(lane) in (0, 1) for x in walk([joint]) if x.op == "load"):
            return Words((joint,), lane, count, base)
        lane = Axis("lane", count)
        return Words(tuple(at(of(lane), term) for term in range(terms)), lane, count, base)

    def enter(self, scope: Scope) -> Scope:
        """The scope that `read` takes, or one inside it."""
        return scope.inside({self.lane: scope.f.constant(0)}, self.lane.size)

    def read(self, scope: Scope) -> Register:
        scope.evaluate(self.parts)
        parts = [to_memory(scope.values[x], x.dtype).spread(self.lane.size) for x in self.parts]
        if len(parts) > 1:
            bits = 32 // len(parts)
            parts = [x.convert("zext", "i32").apply("shl", n * bits) for n, x in enumerate(parts)]
        return functools.reduce(operator.or_, parts).regrouped(self.base, self.length)
