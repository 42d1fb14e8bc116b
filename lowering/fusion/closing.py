"""Turns a body into a kernel that names no buffer, and so can be shared."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...ir.types import DType, Shape, TensorType, is_complex, strides_of
from ...ir.value import Value
from .complex_numbers import on_real_numbers
from .expr import INNER, Access, Expr, Rewriter, Store, indices_of, make, with_axes
from .extents import coarsened, common_extents, loop_extents
from .index import Axis, Index, of, split_axis, weighted_sum
from .kernels import (
    Buffer,
    HostCall,
    Kernel,
    Library,
    Loops,
    Nested,
    Parameter,
    Product,
    Strided,
    View,
)
from .planning.bodies import Body
from .planning.pieces import ROWS


class Closed(NamedTuple):
    kernel: Kernel
    arguments: list[tuple[Buffer, int]]
    """For each parameter, a buffer and the element that it points to."""


def close(body: Body, shared: dict[Hashable, Kernel]) -> Closed:
    main = body.main
    # Old and new state are one parameter. Each points to the first element that is used, so that
    # the steps of a recurrence, which differ only in that, share their kernel.
    numbers: dict[Buffer, int] = {}
    owners: dict[Buffer, int] = {}
    for buffer in body.buffers:
        numbers[buffer] = owners.setdefault(buffer.replaces or buffer, len(owners))
    lowest = [buffer.size for buffer in owners]
    accesses: list[Access | Store | Strided] = [*body.loads, *body.writes]
    accesses += [*main.operands, *main.results]
    for access in accesses:
        number = numbers[access.buffer]
        lowest[number] = max(0, min(lowest[number], access.offset.low))
    written = {numbers[buffer] for buffer in body.written}
    parameters = tuple(Parameter(x.dtype, number in written) for x, number in owners.items())

    def located(buffer: Buffer, offset: Index) -> tuple[int, Index]:
        return numbers[buffer], offset + -lowest[numbers[buffer]]

    def load(dtype: DType, at: Access) -> Expr:
        return make("load", dtype, attr=Access(*located(at.buffer, at.offset), at.guards))

    renamed = Rewriter({}, load)
    stores = tuple(
        Store(*located(x.buffer, x.offset), x.value, x.combine, x.guards)
        for x in map(renamed.store, body.writes)
    )
    extents = tuple(x._replace(value=renamed.expr(x.value)) for x in main.extents)
    # Any other store may as well run past its guards, which spares it a mask.
    guarded = tuple(x.buffer.is_short or x.combine is not None for x in body.writes)
    factors = [
        Strided(*located(x.buffer, x.offset), x.strides) for x in (*main.operands, *main.results)
    ]
    arguments = list(zip(owners, lowest, strict=True))
    if main.results:
        node = main.nodes[0]
        count = len(main.operands)
        shapes = _shapes(node.operands, main.operands) + _shapes(node.parts or [node], main.results)
        views = tuple(
            View(x.buffer, shape, x.strides, x.offset.constant)
            for x, shape in zip(factors, shapes, strict=True)
        )
        sides = views[:count], views[count:]
        if main.plans:
            return Closed(Nested(parameters, node, main.plans, *sides), arguments)
        if main.is_host_call:
            call = HostCall(parameters, **node.attrs, operands=sides[0], results=sides[1])
            return Closed(call, arguments)
        return Closed(Library(parameters, node, *sides, extents), arguments)
    rows, length, _ = body.group.domain
    skips = main.nodes[0].op == "padded_dot"
    computed = tuple(map(renamed.expr, main.computed))
    operands = *factors, *computed
    key = parameters, rows, length, stores, main.product, operands, skips, extents, guarded
    if key not in shared:
        kernel: Loops | Product
        if main.product is None:
            kernel = _loops(parameters, Axis(ROWS, rows), Axis(INNER, length), stores, guarded)
        else:
            *sizes, depth = main.product
            batch, height, width = map(Axis, "bmn", sizes)
            element = weighted_sum(map(of, (batch, height, width)), strides_of(tuple(sizes)))
            epilogue = with_axes(stores, {Axis(ROWS, rows): element})
            extents += common_extents([x.guards for x in epilogue], (batch, height, width))
            left, right, *_ = factors
            epilogue, axes = _unguarded(epilogue, guarded), (batch, height, width)
            kernel = Product(
                parameters, *axes, depth, left, right, epilogue, skips, extents, computed
            )
        has_complex = any(is_complex(x.dtype) for x in body.exprs)
        shared[key] = on_real_numbers(kernel) if has_complex else kernel
    return Closed(shared[key], arguments)


def _shapes(values: Sequence[Value | TensorType], held: Sequence[Strided]) -> list[Shape]:
    """A nested step has more buffers than its node has values, and takes those as vectors."""
    return [*(x.shape for x in values), *((x.buffer.size,) for x in held[len(values) :])]


def _loops(
    parameters: tuple[Parameter, ...],
    rows: Axis,
    terms: Axis,
    stores: Sequence[Store],
    guarded: Sequence[bool],
) -> Loops:
    stores = [
        x if keeps else x._replace(guards=tuple(map(coarsened, x.guards)))
        for x, keeps in zip(stores, guarded, strict=True)
    ]
    indices = indices_of(stores)
    (outer, row), (inner, term) = split_axis(rows, indices), split_axis(terms, indices)
    stores = with_axes(stores, {rows: row, terms: term})
    extents = loop_extents(stores, outer, inner)
    return Loops(parameters, outer, inner, _unguarded(stores, guarded), extents)


def _unguarded(stores: Sequence[Store], guarded: Sequence[bool]) -> tuple[Store, ...]:
    pairs = zip(stores, guarded, strict=True)
    return tuple(x if keeps else x._replace(guards=()) for x, keeps in pairs)
