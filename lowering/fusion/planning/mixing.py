"""Multiplies a small block of expressions by a constant matrix along each of its axes."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from ....ir.types import Shape
from ..expr import Expr, literal, make
from ..ops import Matrix

_Term = tuple[float, Expr]


def mix_all(block: Mapping[Shape, Expr], matrix: Matrix) -> dict[Shape, Expr]:
    """Each round mixes the first axis and moves it to the end."""
    for _ in next(iter(block)):
        block = {
            (*rest, number): _combination(row, [block[n, *rest] for n in range(len(row))])
            for rest in dict.fromkeys(corner[1:] for corner in block)
            for number, row in enumerate(matrix)
        }
    return dict(block)


@functools.cache
def _alike(row: tuple[float, ...]) -> list[list[int]]:
    """The positions of the factors other than 0, grouped by their magnitude."""
    alike: dict[float, list[int]] = {}
    for number, factor in enumerate(row):
        if factor:
            alike.setdefault(abs(factor), []).append(number)
    return [*alike.values()]


_factor = functools.cache(literal)


def _combination(row: tuple[float, ...], values: Sequence[Expr]) -> Expr:
    """The dot product, grouped so that rows which differ only in signs share partial sums."""
    halves: tuple[list[_Term], list[_Term]] = [], []
    for numbers in _alike(row):
        lead = row[numbers[0]]
        sign, total = _sum([(row[n] / lead, values[n]) for n in numbers])
        halves[numbers[0] % 2].append((sign * lead, total))
    return _scaled(*_sum([_sum(half) for half in halves if half]))


def _scaled(factor: float, x: Expr) -> Expr:
    return x if factor == 1 else make("mul", x.dtype, (_factor(factor, x.dtype), x))


def _sum(terms: Sequence[_Term]) -> _Term:
    if len(terms) == 1:
        return terms[0]
    (lead, total), *others = sorted(terms, key=lambda term: abs(term[0]) != 1)
    if others:
        lead, total = lead / abs(lead), _scaled(abs(lead), total)
    for factor, value in others:
        if abs(factor) == 1:
            total = make("add" if factor == lead else "sub", total.dtype, (total, value))
        else:
            total = make("fma", total.dtype, (_factor(factor * lead, total.dtype), value, total))
    return lead, total
