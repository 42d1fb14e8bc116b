"""Takes the padding's terms out of a `padded_dot`, where they have turned a sum into NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...fusion.expr import Expr
from ...fusion.index import Axis
from ...fusion.kernels import Product
from ..emit.builder import Register
from ..emit.elementwise import register_type
from ..emit.scope import Scope
from ..emit.spans import Span

Block = tuple[Register, Register]
"""The first row or column of a block of the result, and how many it has."""


def leave_out_padding(
    kernel: Product,
    scope: Scope,
    spans: Sequence[Block],
    sums: Register,
    stride: int,
    rows: Span,
) -> None:
    """Mends a finished block of `sums`, whose rows are `stride` apart.

    An infinite or NaN weight is a factor in every row of its column. So if the first row is finite,
    which is all that a usual call checks, the padding has added only zeros.
    """
    f, ((top, height), (left, width)) = scope.f, spans
    base = register_type(kernel.elements[0].dtype)
    with f.loop(0, width) as column:
        size = sums.at(column.counter, base).load(base).intrinsic("fabs")
        with f.when(size.compare("ueq", math.inf)), f.loop(0, height) as row:
            place = sums.at(row.counter * stride + column.counter, base)
            with f.when(place.load(base).compare("uno", 0)):
                position = rows.position(top + row.counter)
                at = scope.inside({kernel.rows: position, kernel.columns: left + column.counter})
                place.store(_sum(at, kernel.elements, kernel.depth_axes, f.constant(0, base)))


def _sum(scope: Scope, factors: Sequence[Expr], axes: Sequence[Axis], total: Register) -> Register:
    """Adds the terms one by one. It stops at a NaN, so that a step that has diverged stays fast."""
    if not axes:
        scope.evaluate(factors)
        a, b = (scope.values[x] for x in factors)
        is_padding = a.compare("oeq", 0) & (a.like(1).intrinsic("copysign", a) < 0)
        return is_padding.choose(total, total + a * b)
    axis, *deeper = axes

    def goes_on() -> Register:
        return (loop.counter < axis.size - 1) & loop.carried[0].compare("ord", 0)

    with scope.f.loop(0, goes_on, carried=[total]) as loop:
        loop.carried = [_sum(scope.inside({axis: loop.counter}), factors, deeper, loop.carried[0])]
    return loop.carried[0]
