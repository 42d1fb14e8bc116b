"""Finds the scale and the zero point that a group of a quantized weight's terms share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....ir.types import FLOAT32, INT8, INT32, is_float
from ...fusion.expr import Expr, literal, make
from ...fusion.index import Axis
from .words import narrowest

_MIN_GROUP = 8


class Scaled(NamedTuple):
    """An operand that is `levels * unit * scale` wherever `zero` is 0."""

    levels: Expr
    unit: float
    scale: Expr
    zero: Expr | None
    outer: int
    """How many of the loops over the terms those two depend on, from the outermost."""


def find_scaled(element: Expr, loops: Sequence[Sequence[Axis]]) -> Scaled | None:
    if element.op != "mul" or element.dtype != FLOAT32:
        return None
    for levels, scale in (element.args, element.args[::-1]):
        levels, zero = _without_zero_point(levels)
        shared = scale.axes if zero is None else scale.axes | zero.axes
        outer = max((n for n, axes in enumerate(loops, 1) if shared & {*axes}), default=0)
        group = math.prod(axis.size for axes in loops[outer:] for axis in axes)
        if group >= _MIN_GROUP and levels.op == "cast" and not is_float(levels.args[0].dtype):
            return Scaled(*_left_in_place(levels), scale, zero, outer)
    return None


def _left_in_place(levels: Expr) -> tuple[Expr, float]:
    """Masks a word's top bits in place of shifting them down, since few ports can shift."""
    narrow = narrowest(levels.args[0])
    top = narrow.args[0] if narrow.op == "cast" and narrow.dtype == INT8 else narrow
    if top.op == "shift_right" and top.dtype == INT32 and top.args[1].op == "literal":
        word, below = top.args[0], int(top.args[1].number)
        if 0 < 32 - below <= 8:  # They fit a byte, so no cast has changed them.
            masked = make("and", INT32, (word, literal(-(1 << below), INT32)))
            return make("cast", FLOAT32, (masked,)), 2.0**-below
    return levels, 1.0


def _without_zero_point(x: Expr) -> tuple[Expr, Expr | None]:
    if x.op == "sub":
        return x.args[0], narrowest(x.args[1])
    if x.op != "cast":
        return x, None
    levels, zero = _without_zero_point(x.args[0])
    return make("cast", x.dtype, (levels,)), zero
