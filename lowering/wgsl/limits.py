"""Refuses the kernels that would give a wrong result with no error from the driver."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...ir.errors import UnsupportedOpError
from ...ir.types import is_float, is_integer
from ..fusion.expr import Expr
from ..fusion.index import Index, needs_64_bits

_MAX_ITERATIONS = 65_000
"""Mesa's software driver leaves a thread's loops after 65,535 iterations of all together."""


def require_32_bits(indices: Iterable[Index], *sizes: int) -> None:
    if needs_64_bits(indices, *sizes):
        raise UnsupportedOpError(
            "this op runs over more than 2^31 positions, and WGSL's indices have 32 bits. "
            "Split it into smaller ones, or use device='cpu'."
        )


def library_iterations(exprs: Sequence[Expr]) -> int:
    """At most how often the loops of `rem_f32` and `divide_pair` run for these expressions."""
    remainders = sum(x.op == "rem" and is_float(x.dtype) for x in exprs)
    divided = (x.dtype for x in exprs if x.op in ("div", "rem"))
    return 36 * remainders + 65 * sum(is_integer(x) and x.itemsize == 8 for x in divided)


def require_short_loops(iterations: int) -> None:
    if iterations > _MAX_ITERATIONS:
        raise UnsupportedOpError(
            "this sum is fused with so many remainders and integer divisions that a driver may cut "
            "its loops short. Sum shorter rows, or use device='cpu'."
        )
