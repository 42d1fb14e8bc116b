"""Operands that are read by strides: those of a product or a library call. Others are copied."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.ops.contraction import free_axes
from ....ir.types import Shape
from ....ir.value import Value
from ..expr import Expr, Rewriter, make, walk
from ..index import ZERO, Axis, Index, Pick, axes_of, of, split_axis, unflatten
from ..kernels import Extent, Strided
from .pieces import Draft, Piece, every_position, row_of
from .reading import Held, Position, load
from .run_time_sizes import digit


def add_product(draft: Draft, node: Value, held: Held, computes: bool) -> None:
    """If it `computes`, an operand may be an expression of strided loads."""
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
        offsets = [index for x in (walk(reads) if computes else reads) for index in x.indices()]
        parts, whole = split_axis(depth, [*offsets, *limits])
        split = Rewriter({depth: whole})
        elements = tuple(map(split.expr, reads))
        factors = [loads_of(x, parts) if computes or x.op == "load" else [] for x in elements]
        # The sum can stop only at the end of a whole axis, which an operand's layout may cut up.
        stopped = [split.index(position).single for position in limits]
        if all(factors) and all(x in parts for x in stopped):
            break
        side = factors.index([]) if [] in factors else uncopied.pop()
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
    (left, *with_left), (right, *with_right) = factors
    piece = Piece(domain, [write], [], [left, right, *with_left, *with_right], product=shape)
    piece.extents, piece.computed = extents, elements if any(x.args for x in elements) else ()
    draft.add(piece, node)


def loads_of(element: Expr, axes: Sequence[Axis]) -> list[Strided]:
    """Those of a product's operand, the largest first. Empty unless all step evenly on `axes`."""
    loads = []
    for x in walk([element]):
        if x.op == "load" and (found := _factor(x, axes)) is not None:
            loads.append((x.attr.offset.low - x.attr.offset.high, found))
        elif x.indices() and (x.op != "index" or x.args or None in map(x.attr.stride, axes)):
            return []
    return [found for _, found in sorted(loads, key=lambda pair: pair[0])]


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
