"""Takes the padding's terms out of a `padded_dot`, where they have turned a sum into NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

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
    pointers: Sequence[Register],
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
    base = register_type(kernel.parameters[kernel.left.buffer].dtype)
    with f.loop(0, width) as column:
        size = sums.at(column.counter, base).load(base).intrinsic("fabs")
        with f.when(size.compare("ueq", math.inf)), f.loop(0, height) as row:
            place = sums.at(row.counter * stride + column.counter, base)
            with f.when(place.load(base).compare("uno", 0)):
                position = rows.position(top + row.counter)
                at = scope.inside({kernel.rows: position, kernel.columns: left + column.counter})
                a, b = (
                    pointers[x.buffer].at(at.index(x.offset), base)
                    for x in (kernel.left, kernel.right)
                )
                depth = zip(kernel.depth, kernel.left.strides, kernel.right.strides, strict=True)
                place.store(_sum(a, b, list(depth), f.constant(0, base)))


def _sum(
    a: Register, b: Register, depth: Sequence[tuple[int, int, int]], total: Register
) -> Register:
    """Adds the terms one by one. It stops at a NaN, so that a step that has diverged stays fast."""
    f, base = total.function, total.base
    if not depth:
        x = a.load(base)
        is_padding = x.compare("oeq", 0) & (x.like(1).intrinsic("copysign", x) < 0)
        return is_padding.choose(total, total + x * b.load(base))
    (size, *strides), *deeper = depth

    def goes_on() -> Register:
        return (loop.counter < size - 1) & loop.carried[0].compare("ord", 0)

    with f.loop(0, goes_on, carried=[total]) as loop:
        a, b = (x.at(loop.counter * step, base) for x, step in zip((a, b), strides, strict=True))
        loop.carried = [_sum(a, b, deeper, loop.carried[0])]
    return loop.carried[0]
