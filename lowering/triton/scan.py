"""Running sums, products and extremes along one axis."""

from __future__ import annotations

from ...ir.types import ceil_div
from ...ir.value import Value
from ..fusion.expr import neutral
from ..fusion.index import Axis, needs_64_bits, of, unflatten, weighted_sum
from ..fusion.kernels import PlacedView, Work
from . import scalars
from .code import Code, Writer, load, next_power_of_two, store
from .expressions import Expressions, filled
from .program import KernelCall, kernel_call

_TILE = 1024
_COALESCED = 16


def scan(node: Value, operand: PlacedView, result: PlacedView, work: Work) -> KernelCall:
    """A program walks along its rows, and carries the last element of each tile to the next."""
    kind, axis, dtype = node.attrs["kind"], node.attrs["axis"], node.dtype
    rows, terms = Axis("x", node.size // node.shape[axis]), Axis("j", node.shape[axis])
    at = list(unflatten(of(rows), node.shape[:axis] + node.shape[axis + 1 :]))
    at.insert(axis, of(terms))
    source, destination = (weighted_sum(at, x.strides) for x in (operand, result))
    side_by_side = min(next_power_of_two(result.strides[axis]), _COALESCED)
    span = min(next_power_of_two(terms.size), _TILE // side_by_side)
    height = min(next_power_of_two(rows.size), _TILE // span)
    wide, combine = scalars.accumulator_type(dtype), scalars.COMBINERS[kind]
    write = Writer()
    out = Expressions(write, {}, needs_64_bits([source, destination], node.size))
    widen = ".to(tl.int64)" * out.wide
    write(
        f"x = tl.program_id(0){widen} * {height} + tl.arange(0, {height})[:, None]",
        f"lanes = tl.arange(0, {span})[None, :]{widen}",
        f"neutral = {scalars.literal(neutral(kind, dtype).number, wide, f'[{height}, 1]')}",
        "carry = neutral",
    )
    with write.block(f"for start in range(0, {terms.size}, {span})"):
        write("j = start + lanes", f"inside = (x < {rows.size}) & (j < {terms.size})")
        loaded = load(f"values + ({out.index(source, (rows, terms))})", "inside")
        stored = scalars.to_memory(scalars.cast("running", wide, dtype), dtype)
        write(
            f"tile = {scalars.from_memory(loaded, dtype)}",
            f"own = tl.associative_scan({scalars.cast('tile', dtype, wide)}, 1, {combine})",
            f"running = {combine}(carry, own)",
            store(f"results + ({out.index(destination, (rows, terms))})", stored, "inside"),
            f"last = tl.where(lanes == {span - 1}, running, neutral)",
            f"carry = tl.reduce(last, 1, {combine})[:, None]",
        )
    code = Code(f"scan_{kind}", (("values", dtype), ("results", dtype)), filled(write.text()))
    places = [operand.place, result.place]
    return kernel_call(code, ceil_div(rows.size, height), places, [result.place], work)
