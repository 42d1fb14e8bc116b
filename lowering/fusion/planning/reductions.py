"""The pieces of a reduction: one, or a tree of partial sums with a piece for each level."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ....ir.types import ceil_div, strides_of
from ....ir.value import Value
from ..expr import INNER, Bound, Expr, Store, make, neutral, within
from ..index import Axis, Index, of, unflatten, weighted_sum
from ..kernels import Buffer, Target
from .pieces import Domain, Draft, Piece, row_of
from .reading import Guards, Held, load

# So few partial sums are not worth another level, which is another kernel.
_MAX_PARTS = 1024
_Terms = Callable[[Index, Index, Guards], tuple[Expr, Index]]
"""Given a row and a term's number in it: the term, and its number in the order of memory."""


def add_reduction(draft: Draft, node: Value, held: Held, target: Target) -> None:
    (x,), kind, axes = node.operands, node.attrs["kind"], node.attrs["axes"]
    if not x.size:
        domain = Domain(node.size)
        write = Store(held.buffer, row_of(domain), neutral(kind, node.dtype))
        return draft.add(Piece(domain, [write], []), node)
    order = draft.orders[x] or tuple(range(x.ndim))
    long = [axis for axis in order if x.shape[axis] > 1]
    is_contiguous = not long or long[-1] in axes

    def elements(row: Index, number: Index, guards: Guards) -> tuple[Expr, Index]:
        sizes = tuple(x.shape[axis] for axis in axes)
        reduced = iter(unflatten(number, sizes, [axes.index(a) for a in order if a in axes]))
        kept = iter(unflatten(row, node.shape, draft.orders[node]))
        at = tuple(next(reduced if axis in axes else kept) for axis in range(x.ndim))
        return draft.reader.read(x, at, guards), weighted_sum(at, strides_of(x.shape, order))

    def even_chunk(sizes: Sequence[int]) -> int:
        length = math.prod(sizes)
        return _even_chunk(sizes, min(target.chunk(node.size, length, is_contiguous), length))

    terms: _Terms = elements
    length = x.size // node.size
    chunk = even_chunk([x.shape[axis] for axis in order if axis in axes])
    while chunk < length:
        parts = ceil_div(length, chunk)
        partial = Buffer(x.dtype, node.size * parts)
        _add_level(draft, node, partial, terms, length, chunk, is_contiguous)
        draft.reader.restart()
        terms = _partial_sums(Held(partial, (1, parts) if is_contiguous else (node.size, 1)))
        length, chunk = parts, parts if parts <= _MAX_PARTS else even_chunk([parts])
    return _add_level(draft, node, held.buffer, terms, length, length, is_contiguous)


def _partial_sums(held: Held) -> _Terms:
    """`held` is indexed by a sum's number and then its row."""
    return lambda row, number, guards: (
        load(held, (number, row), guards),
        held.offset((number, row)),
    )


def _add_level(
    draft: Draft,
    node: Value,
    result: Buffer,
    terms: _Terms,
    length: int,
    chunk: int,
    is_contiguous: bool,
) -> None:
    """Reduces every `chunk` of each row's `length` terms to one element of `result`."""
    kind, parts, is_ragged = node.attrs["kind"], ceil_div(length, chunk), length % chunk > 0
    domain = Domain(node.size * parts)
    # Partial sums lie in the order of the memory that they are taken from.
    part, row = unflatten(row_of(domain), (parts, node.size), (1, 0) if is_contiguous else (0, 1))
    number = part * chunk + of(Axis(INNER, chunk))
    guards: Guards = (Bound(number, length),) if is_ragged else ()
    term, element = terms(row, number, guards)
    for guard in guards:
        term = make("select", node.dtype, (within(guard), term, neutral(kind, node.dtype)))
    if chunk > 1:
        term = make("reduce", node.dtype, (term,), kind)
        domain = Domain(domain.rows, chunk, element)
    draft.add(Piece(domain, [Store(result, row_of(domain), term)], [], is_ragged=is_ragged), node)


def _even_chunk(sizes: Sequence[int], wanted: int) -> int:
    """A length near `wanted` that divides the axes evenly, so that indices need no division."""
    chunk = 1
    for size in reversed(sizes):
        part = next(n for n in range(min(size, wanted // chunk), 0, -1) if size % n == 0)
        chunk *= part
        if part < size:
            break
    return chunk if chunk > 1 and 3 * chunk > wanted else wanted
