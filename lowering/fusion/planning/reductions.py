"""The pieces of a reduction: one, or partial sums and then their total."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.types import ceil_div, strides_of
from ....ir.value import Value
from ..expr import INNER, Bound, Expr, Store, make, neutral, within
from ..index import Axis, of, unflatten, weighted_sum
from ..kernels import Buffer, Target
from .pieces import Domain, Draft, Piece, row_of
from .reading import Guards, Held, load


def add_reduction(draft: Draft, node: Value, held: Held, target: Target) -> None:
    (x,), kind, axes = node.operands, node.attrs["kind"], node.attrs["axes"]
    if not x.size:
        domain = Domain(node.size)
        write = Store(held.buffer, row_of(domain), neutral(kind, node.dtype))
        return draft.add(Piece(domain, [write], []), node)
    order = draft.orders[x] or tuple(range(x.ndim))
    long = [axis for axis in order if x.shape[axis] > 1]
    length = x.size // node.size
    is_contiguous = not long or long[-1] in axes
    wanted = min(target.chunk(node.size, length, is_contiguous), length)
    chunk = _even_chunk([x.shape[axis] for axis in order if axis in axes], wanted)
    parts = ceil_div(length, chunk)
    domain = Domain(node.size * parts, chunk)
    # Partial sums lie in the order of the memory that they are taken from.
    part, row = unflatten(row_of(domain), (parts, node.size), (1, 0) if is_contiguous else (0, 1))
    term_number = part * chunk + of(Axis(INNER, chunk))
    guards: Guards = (Bound(term_number, length),) if length % chunk else ()
    summed = unflatten(
        term_number,
        tuple(x.shape[a] for a in axes),
        [axes.index(a) for a in order if a in axes],
    )
    kept, reduced = iter(unflatten(row, node.shape, draft.orders[node])), iter(summed)
    at = tuple(next(reduced if axis in axes else kept) for axis in range(x.ndim))
    term = draft.reader.read(x, at, guards)
    for guard in guards:
        term = make("select", x.dtype, (within(guard), term, neutral(kind, x.dtype)))
    domain = domain._replace(element=weighted_sum(at, strides_of(x.shape, order)))
    if parts > 1:
        partial = Held(Buffer(x.dtype, domain.rows), (1,))
        _add(draft, node, domain, partial, term)
        domain = Domain(node.size, parts)
        spacing = (1, parts) if is_contiguous else (node.size, 1)
        element = weighted_sum((of(Axis(INNER, parts)), row_of(domain)), spacing)
        domain, term = domain._replace(element=element), load(partial, (element,))
        draft.reader.restart()
    return _add(draft, node, domain, held, term)


def _add(draft: Draft, node: Value, domain: Domain, held: Held, term: Expr) -> None:
    if domain.length > 1:
        term = make("reduce", node.dtype, (term,), node.attrs["kind"])
    else:
        domain = Domain(domain.rows)
    draft.add(Piece(domain, [Store(held.buffer, row_of(domain), term)], []), node)


def _even_chunk(sizes: Sequence[int], wanted: int) -> int:
    """A length near `wanted` that divides the axes evenly, so that indices need no division."""
    chunk = 1
    for size in reversed(sizes):
        part = next(n for n in range(min(size, wanted // chunk), 0, -1) if size % n == 0)
        chunk *= part
        if part < size:
            break
    return chunk if 3 * chunk > wanted else wanted
