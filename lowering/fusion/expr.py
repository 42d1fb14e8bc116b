"""Scalar expressions: what a kernel computes for one element. Equal ones are one object.

| op | args | attr |
| --- | --- | --- |
| an elementwise IR op | its operands | None; a cast's type is `dtype` |
| `fma` | a, b and c, for `a * b + c` | None. Only `mix` gives it. |
| `literal` | | the value's bytes; see `number` |
| `index` | | an `Index`, as an int64 |
| `within` | | a `Bound`, as a bool |
| `load` | | an `Access` |
| `reduce` | the term, for each position on the inner axes | sum, prod, max or min |
| `product` | | None. The finished element of the kernel's matrix product. |

The `args` of `index`, `within` and `load` are the values of the `Pick`s in their indices.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...ir.types import BOOL, INT64, DType, extremes
from .index import Axis, Index, Pick, of

INNER = "j"
"""The names of the axes that `reduce` runs over start with this."""


class Bound(NamedTuple):
    """`0 <= position < size`."""

    position: Index
    size: int

    def decided(self) -> bool | None:
        """Whether it holds, or None if that depends on the position."""
        if self.position.high < 0 or self.position.low >= self.size:
            return False
        return True if self.position.low >= 0 and self.position.high < self.size else None


class Access(NamedTuple):
    buffer: Any
    """A `Buffer` while planning, and the number of a parameter in a finished kernel."""
    offset: Index
    """In elements."""
    guards: tuple[Bound, ...] = ()
    """Unless all hold, memory must not be touched, and the value does not matter."""


class Store(NamedTuple):
    buffer: Any
    """As in `Access`."""
    offset: Index
    value: Expr
    combine: str | None = None
    """For a scatter, whose offsets may collide: set, add, mul, min or max."""
    guards: tuple[Bound, ...] = ()
    """Unless all hold, memory must not be touched. Only sizes at run time give it any."""

    def indices(self) -> tuple[Index, ...]:
        return (self.offset, *[guard.position for guard in self.guards])


class Expr:
    __slots__ = ("__weakref__", "args", "attr", "axes", "dtype", "op", "serial")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    attr: Any
    axes: frozenset[Axis]
    """The axes that the value varies along."""
    serial: int
    """Counts expressions as they are made, so it is greater than that of each argument."""

    @property
    def number(self) -> Any:
        """A literal's value, as a NumPy scalar."""
        return np.frombuffer(self.attr, self.dtype)[0]

    def indices(self) -> tuple[Index, ...]:
        return _indices(self.op, self.attr)


def _indices(op: str, attr: Any) -> tuple[Index, ...]:
    if op == "load":
        return (attr.offset, *[guard.position for guard in attr.guards])
    return (attr,) if op == "index" else (attr.position,) if op == "within" else ()


_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_serials = itertools.count()
_NO_AXES: frozenset[Axis] = frozenset()


def make(op: str, dtype: DType, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
    if op == "select" and args[0].op == "literal":
        return args[1] if args[0].number else args[2]
    key = op, dtype, args, attr
    if (found := _interned.get(key)) is not None:
        return found
    new = Expr()
    new.op, new.dtype, new.attr, new.serial = op, dtype, attr, next(_serials)
    if indices := _indices(op, attr):
        new.args = picked(indices)
        new.axes = _NO_AXES.union(*[index.axes() for index in indices])
    else:
        new.args, new.axes = args, _NO_AXES
        for arg in args:
            new.axes = arg.axes if new.axes <= arg.axes else new.axes | arg.axes
        if op == "reduce":
            new.axes = frozenset(axis for axis in new.axes if not axis.name.startswith(INNER))
    _interned[key] = new
    return new


def picked(indices: Iterable[Index]) -> tuple[Expr, ...]:
    return tuple([x.value for index in indices for x in index.atoms() if isinstance(x, Pick)])


def roots_of(stores: Sequence[Store]) -> list[Expr]:
    """The stored values, and the computed indices in the stores' offsets and guards."""
    return [*(x.value for x in stores), *picked(i for x in stores for i in x.indices())]


def expressions(stores: Sequence[Store]) -> list[Expr]:
    """Every expression that the stores need, arguments first."""
    return walk(roots_of(stores))


def indices_of(stores: Sequence[Store]) -> list[Index]:
    own = [index for store in stores for index in store.indices()]
    return own + [index for x in expressions(stores) for index in x.indices()]


def reduction_rounds(stores: Sequence[Store]) -> list[list[Expr]]:
    """The reductions, grouped so that each group needs only the results of earlier ones."""
    rounds: dict[Expr, int] = {}
    for x in expressions(stores):
        rounds[x] = max((rounds[arg] for arg in x.args), default=0) + (x.op == "reduce")
    return [
        [x for x, found in rounds.items() if x.op == "reduce" and found == number]
        for number in range(1, max(rounds.values()) + 1)
    ]


def literal(number: Any, dtype: DType) -> Expr:
    return make("literal", dtype, attr=np.array(number, dtype).tobytes())


def neutral(kind: str, dtype: DType) -> Expr:
    """What a reduction of no elements gives."""
    if kind in ("sum", "prod"):
        return literal(kind == "prod", dtype)
    return literal(extremes(dtype)[kind == "min"], dtype)


def within(bound: Bound) -> Expr:
    decided = bound.decided()
    return make("within", BOOL, attr=bound) if decided is None else literal(decided, BOOL)


def index_value(index: Index) -> Expr:
    return make("index", INT64, attr=index) if index.terms else literal(index.constant, INT64)


def pick(value: Expr, size: int) -> Index:
    if value.op == "literal":
        return Index(min(max(int(value.number), 0), size - 1))
    if value.op == "index" and Bound(value.attr, size).decided():
        return value.attr
    return of(Pick(value, size))


def below(position: Index, extent: Expr, size: int) -> Bound:
    """`position < extent`, for a position in `range(size)` and an extent known at run time."""
    return Bound(pick(extent, size + 1) + position * -1 + -1, size)


def walk(roots: Iterable[Expr], known: Container[Any] = ()) -> list[Expr]:
    """`roots` and what they need, except the `known`: arguments first, in a repeatable order."""
    done: dict[Expr, None] = {}
    stack, waiting, parents = [], iter(roots), []
    while True:
        for x in waiting:
            if x not in done and x not in known:
                stack.append(waiting)
                parents.append(x)
                waiting = iter(x.args)
                break
        else:
            if not stack:
                return list(done)
            done[parents.pop()], waiting = None, stack.pop()


class Rewriter:
    """Rebuilds expressions with other axes, and with something else for each load."""

    def __init__(
        self,
        axes: Mapping[Axis, Index],
        load: Callable[[DType, Access], Expr] = lambda dtype, at: make("load", dtype, attr=at),
    ) -> None:
        self._axes, self._load = axes, load
        self._exprs: dict[Expr, Expr] = {}
        self._indices: dict[Index, Index] = {}

    def index(self, index: Index) -> Index:
        if index not in self._indices:
            self._indices[index] = index.replace(self._atom)
        return self._indices[index]

    def _atom(self, atom: Axis | Pick) -> Index:
        if isinstance(atom, Pick):
            return pick(self.expr(atom.value), atom.size)
        return self._axes.get(atom) or of(atom)

    def expr(self, root: Expr) -> Expr:
        done = self._exprs
        for x in () if root in done else walk([root], done):
            done[x] = self._rebuilt(x, [done[arg] for arg in x.args])
        return done[root]

    def store(self, store: Store) -> Store:
        buffer, offset, value, combine, guards = store
        return Store(buffer, self.index(offset), self.expr(value), combine, self._guards(guards))

    def _guards(self, guards: Sequence[Bound]) -> tuple[Bound, ...]:
        return tuple(Bound(self.index(position), size) for position, size in guards)

    def _rebuilt(self, old: Expr, args: Sequence[Expr]) -> Expr:
        if old.op == "load":
            buffer, offset, guards = old.attr
            return self._load(old.dtype, Access(buffer, self.index(offset), self._guards(guards)))
        if old.op == "index":
            return index_value(self.index(old.attr))
        if old.op == "within":
            return within(Bound(self.index(old.attr.position), old.attr.size))
        return make(old.op, old.dtype, tuple(args), old.attr) if args else old


def with_axes(stores: Sequence[Store], axes: Mapping[Axis, Index]) -> tuple[Store, ...]:
    """The stores with each of `axes` replaced by its index."""
    return tuple(map(Rewriter(axes).store, stores))
