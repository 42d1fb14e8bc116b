"""Operands that are read by strides: those of a product or a library call. Others are copied."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ....ir.ops.contraction import free_axes
from ....ir.types import Shape
from ....ir.value import Value
from ..expr import Expr, Rewriter, Store, make
from ..index import ZERO, Axis, Index, Pick, axes_of, of, split_axis, unflatten
from ..kernels import Strided
from .pieces import Domain, Draft, Piece, row_of
from .reading import Held, Position, load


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
    while True:
        parts, whole = split_axis(depth, [x.attr.offset for x in reads if x.op == "load"])
        factors = [_factor(Rewriter({depth: whole}).expr(x), parts) for x in reads]
        if None not in factors:
            break
        x, at, own = sides[side := factors.index(None)]
        reads[side] = load(draft.copy(x, sum(own, ())), at)
    draft.reader.restart()
    domain = Domain(node.size)
    write = Store(held.buffer, row_of(domain), make("product", node.dtype))
    shape = batches.size, rows.size, columns.size, tuple(part.size for part in parts)
    draft.add(Piece(domain, [write], [], [x for x in factors if x], product=shape), node)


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
