"""Finds the scale and the zero point that a group of a quantized weight's terms share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....ir.types import FLOAT32, is_float
from ...fusion.expr import Expr, make
from ...fusion.index import Axis
from .words import narrowest

_MIN_GROUP = 8


class Scaled(NamedTuple):
    """An operand that is `levels * scale` wherever `zero` is 0."""

    levels: Expr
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
            return Scaled(levels, scale, zero, outer)
    return None


def _without_zero_point(x: Expr) -> tuple[Expr, Expr | None]:
    if x.op == "sub":
        return x.args[0], narrowest(x.args[1])
    if x.op != "cast":
        return x, None
    levels, zero = _without_zero_point(x.args[0])
    return make("cast", x.dtype, (levels,)), zero
