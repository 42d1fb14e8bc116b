"""Operands that are read by strides: those of a product or a library call. Others are copied."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.ops.contraction import free_axes
from ....ir.types import Shape
from ....ir.value import Value
from ..expr import Expr, Rewriter, make
from ..index import ZERO, Axis, Index, Pick, axes_of, of, split_axis, unflatten
from ..kernels import Extent, Strided
from .pieces import Draft, Piece, every_position, row_of
from .reading import Held, Position, load
from .run_time_sizes import digit


def add_product(draft: Draft, node: Value, held: Held) -> None:
    contract, batch = node.attrs["contract"], node.attrs["batch"]
    sides, axes = [], []
    for side, (x, free) in enumerate(zip(node.operands, "mn", strict=True)):
        groups = batch[side], free_axes(x.ndim, side, contract, batch), contract[side]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        axes.append(list(map(Axis, ("b", free, "k"), sizes)))
        sides.append((x, _grouped_position(x.shape, groups, axes[side]), groups))
    (batches, rows, depth), (_, columns, _) = axes
    reads = [draft.reader.read(x, at) for x, at, _ in sides]
    limits = {digit(x, sides[0][1]): x for x in draft.sizes.terms(node)}
    uncopied = [0, 1]
    while True:
        offsets = [x.attr.offset for x in reads if x.op == "load"]
        parts, whole = split_axis(depth, [*offsets, *limits])
        split = Rewriter({depth: whole})
        factors = [_factor(split.expr(x), parts) for x in reads]
        # The sum can stop only at the end of a whole axis, which an operand's layout may cut up.
        stopped = [split.index(position).single for position in limits]
        if None not in factors and all(x in parts for x in stopped):
            break
        side = factors.index(None) if None in factors else uncopied.pop()
        x, at, own = sides[side]
        reads[side] = load(draft.copy(x, sum(own, ())), at)
    extents = tuple(
        Extent(axis, 1, axis.size, draft.sizes.value(x.extent))
        for axis, x in zip(stopped, limits.values(), strict=True)
        if isinstance(axis, Axis)
    )
    draft.reader.restart()
    domain, at = every_position(node.shape, None)
    write = draft.store(node, at, held.buffer, row_of(domain), make("product", node.dtype))
    shape = batches.size, rows.size, columns.size, tuple(part.size for part in parts)
    operands = [x for x in factors if x]
    draft.add(Piece(domain, [write], [], operands, product=shape, extents=extents), node)


def strided(draft: Draft, value: Value) -> Strided:
    if value.size:
        axes = [Axis(f"a{number}", size) for number, size in enumerate(value.shape)]
        found = _factor(draft.reader.read(value, tuple(map(of, axes))), axes)
        if found is not None and not found.offset.terms and min(found.strides, default=0) >= 0:
            return found
    buffer, strides = draft.copy(value, tuple(range(value.ndim)))
    return Strided(buffer, ZERO, strides)


def _grouped_position(shape: Shape, groups: Sequence[Shape], axes: Sequence[Axis]) -> Position:
    at: dict[int, Index] = {}
    for group, axis in zip(groups, axes, strict=True):
        at |= dict(zip(group, unflatten(of(axis), tuple(shape[a] for a in group)), strict=True))
    return tuple(at[axis] for axis in range(len(shape)))


def _factor(read: Expr, axes: Sequence[Axis]) -> Strided | None:
    """Describes a load by its strides along `axes`. None if it has guards or uneven steps."""
    if read.op != "load" or read.attr.guards:
        return None
    offset: Index = read.attr.offset
    strides = [offset.stride(axis) for axis in axes]
    rest = Index(offset.constant, [term for term in offset.terms if term[0] not in axes])
    if None in strides or any(isinstance(x, Pick) or len(axes_of(x)) > 1 for x in rest.atoms()):
        return None
    return Strided(read.attr.buffer, rest, tuple(stride or 0 for stride in strides))
