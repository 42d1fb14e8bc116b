"""The pieces of a reduction: one, or a tree of partial sums with a piece for each level."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ir.types import ceil_div, strides_of
from ....ir.value import Value
from ..expr import INNER, Bound, Expr, Store, make, neutral, within
from ..index import ZERO, Axis, Digit, Index, of, unflatten, weighted_sum
from ..kernels import Buffer, Target
from .pieces import Domain, Draft, Piece, row_of
from .reading import Guards, Held, Position, load

# So few partial sums are not worth another level, which is another kernel.
_MAX_PARTS = 1024
_Read = Callable[[Index, Index, Guards], tuple[Expr, Index]]
"""Given a row and a term's number in it: the term, and its number in the order of memory."""


class _Terms(NamedTuple):
    read: _Read
    guards: Callable[[Index], Guards]
    """Given a term's number: the guards on sizes at run time without which it is left out."""

    def part_guards(self, chunk: int, part: Index) -> Guards:
        """The guards that fail for all `chunk` terms of a part if they fail for its first."""
        inner = Axis("term", chunk)
        pairs = zip(self.guards(part * chunk), self.guards(part * chunk + of(inner)), strict=True)
        return tuple(first for first, each in pairs if not _wraps(each.position, inner))


def _wraps(index: Index, axis: Axis) -> bool:
    return any(isinstance(x, Digit) and x.wraps and axis in x.base.axes() for x in index.atoms())


def add_reduction(draft: Draft, node: Value, held: Held, target: Target) -> None:
    (x,), kind, axes = node.operands, node.attrs["kind"], node.attrs["axes"]
    if not x.size:
        domain = Domain(node.size)
        write = Store(held.buffer, row_of(domain), neutral(kind, node.dtype))
        return draft.add(Piece(domain, [write], []), node)
    order = draft.orders[x] or tuple(range(x.ndim))
    long = [axis for axis in order if x.shape[axis] > 1]
    is_contiguous = not long or long[-1] in axes

    def position(row: Index, number: Index) -> Position:
        sizes = tuple(x.shape[axis] for axis in axes)
        reduced = iter(unflatten(number, sizes, [axes.index(a) for a in order if a in axes]))
        kept = iter(unflatten(row, node.shape, draft.orders[node]))
        return tuple(next(reduced if axis in axes else kept) for axis in range(x.ndim))

    def elements(row: Index, number: Index, guards: Guards) -> tuple[Expr, Index]:
        at = position(row, number)
        return draft.reader.read(x, at, guards), weighted_sum(at, strides_of(x.shape, order))

    def even_chunk(sizes: Sequence[int]) -> int:
        length = math.prod(sizes)
        return _even_chunk(sizes, min(target.chunk(node.size, length, is_contiguous), length))

    def counted(number: Index) -> Guards:
        box = draft.sizes.terms(node)
        return draft.sizes.guards(box, position(ZERO, number)) if box else ()

    terms = _Terms(elements, counted)
    length = x.size // node.size
    chunk = even_chunk([n for a in order if a in axes for n in draft.sizes.term_sizes(node, a)])
    while chunk < length:
        parts = ceil_div(length, chunk)
        partial = Buffer(x.dtype, node.size * parts)
        _add_level(draft, node, partial, terms, length, chunk, is_contiguous)
        draft.reader.restart()
        sums = Held(partial, (1, parts) if is_contiguous else (node.size, 1))
        terms = _Terms(_partial_sums(sums), functools.partial(terms.part_guards, chunk))
        length, chunk = parts, parts if parts <= _MAX_PARTS else even_chunk([parts])
    return _add_level(draft, node, held.buffer, terms, length, length, is_contiguous)


def _partial_sums(held: Held) -> _Read:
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
    term, element = terms.read(row, number, guards)
    for guard in (*guards, *terms.guards(number)):
        term = make("select", node.dtype, (within(guard), term, neutral(kind, node.dtype)))
    if chunk > 1:
        term = make("reduce", node.dtype, (term,), kind)
        domain = Domain(domain.rows, chunk, element)
    write = draft.store(
        node, unflatten(row, node.shape, draft.orders[node]), result, row_of(domain), term
    )
    if parts > 1:
        write = write._replace(guards=write.guards + terms.part_guards(chunk, part))
    draft.add(Piece(domain, [write], [], is_ragged=is_ragged), node)


def _even_chunk(sizes: Sequence[int], wanted: int) -> int:
    """A length near `wanted` that divides the axes evenly, so that indices need no division."""
    chunk = 1
    for size in reversed(sizes):
        part = next(n for n in range(min(size, wanted // chunk), 0, -1) if size % n == 0)
        chunk *= part
        if part < size:
            break
    return chunk if chunk > 1 and 3 * chunk > wanted else wanted
