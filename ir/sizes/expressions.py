"""Python's arithmetic on named dimensions, as plain data.

An integer is a `Size`: a polynomial in normal form, so that `b * (s - 1) + b` is `b * s`. All else
is a `Formula`. Both are interned, and both stand in for numbers wherever the IR takes one:

- `==` asks whether two are equal for all sizes. Code that finds `n != 1` must take a path that is
  also right when n is 1.
- `<`, `bool()` and `int()` answer as for the example, and state that answer as a constraint.
"""

from __future__ import annotations

import itertools
import math
import operator
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from .facts import Facts

Monomial: TypeAlias = tuple["Formula", ...]
Terms: TypeAlias = dict[Monomial, int]
_MAX_POWER_BITS = 128
_LARGE = 1 << 20
_MAX_DIVISIONS = 16


def _power(base: float, exponent: float) -> Any:
    whole = isinstance(base, int) and isinstance(exponent, int)
    if whole and (abs(base).bit_length() - 1) * exponent > _MAX_POWER_BITS:  # type: ignore[attr-defined]
        raise OverflowError("a power of a size is too large")
    return base**exponent


_OPERATORS = "add sub mul truediv floordiv mod neg abs eq ne le lt"
_MATH = "floor ceil trunc sqrt exp expm1 log log2 log10 log1p sin cos tanh fabs"
OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS.split()},
    **{name: getattr(math, name) for name in _MATH.split()},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "pow": _power,
    "min": min,
    "max": max,
    "float": float,
    "round": round,
    "bit_length": int.bit_length,
}
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "eq": " == ",
    "ne": " != ",
    "le": " <= ",
    "lt": " < ",
    "and": " and ",
    "or": " or ",
}


class UndecidedError(TypeError):
    """Code has looked at a named size outside a capture, where nothing can be assumed of it."""


class _Assuming(threading.local):
    facts: Facts | None = None


assuming = _Assuming()
"""`assuming.facts` gathers the constraints of the capture that this thread is in."""
_interned: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class Symbolic:
    __slots__ = ("__weakref__", "example", "names", "text")
    __array_ufunc__ = None

    example: Any
    """Its value at the sizes that it was captured with."""
    names: frozenset[str]
    text: str

    def evaluate(self, sizes: Mapping[str, int]) -> Any:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.text

    def __deepcopy__(self, memo: object) -> Symbolic:
        return self

    def __bool__(self: Any) -> bool:
        return decide(self if isinstance(self.example, bool) else compute("ne", self, 0))

    def fixed(self: Any) -> Any:
        """The example's value, at the cost of the constraint that it stays so."""
        decide(self if isinstance(self.example, bool) else compute("eq", self, self.example))
        return self.example

    def __int__(self) -> int:
        return int(compute("trunc", self))

    def __float__(self) -> float:
        return float(self.fixed())

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return compute("floordiv", self, other), compute("mod", self, other)

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return compute("floordiv", other, self), compute("mod", other, self)


class Formula(Symbolic):
    """One of `OPERATIONS` on its arguments, or the dimension `("dim", (name, example))`."""

    __slots__ = ("args", "op")
    op: str
    args: tuple[Any, ...]

    def evaluate(self, sizes: Mapping[str, int]) -> Any:
        if self.op == "dim":
            return sizes[self.args[0]]
        return OPERATIONS[self.op](*[bind(x, sizes) for x in self.args])


class Size(Symbolic):
    """A sum of products of integer formulas. It is never a constant: that would be an int."""

    __slots__ = ("terms",)
    terms: Terms

    def evaluate(self, sizes: Mapping[str, int]) -> int:
        products = self.terms.items()
        return sum(n * math.prod([x.evaluate(sizes) for x in atoms]) for atoms, n in products)

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if not isinstance(other, Size | int) or self.example != example_of(other):
            return False
        return assuming.facts is not None and assuming.facts.equates(self, other)

    def __hash__(self) -> int:
        return hash(self.example)

    def __int__(self) -> int:
        return self.fixed()

    __index__ = __int__

    def bit_length(self) -> int:
        return compute("bit_length", self)


def identity(x: Any) -> Any:
    """A dict key for `x` that tells 1 from 1.0. It is valid only while `x` is alive."""
    return id(x) if isinstance(x, Symbolic) else (type(x), x)


def formula(op: str, *args: Any) -> Formula:
    """The interned formula exactly as written. `compute` is the builder that simplifies."""
    key = (op, *map(identity, args))
    if (found := _interned.get(key)) is not None:
        return found
    new = Formula()
    new.op, new.args = op, args
    if op == "dim":
        new.example, new.names, new.text = args[1], frozenset(args[:1]), args[0]
    else:
        new.example = OPERATIONS[op](*map(example_of, args))
        new.names, new.text = names_in(args), _spelled(op, args)
    return _interned.setdefault(key, new)


def _spelled(op: str, args: tuple[Any, ...]) -> str:
    if op not in _INFIX:
        return f"{op}({', '.join(map(str, args))})"
    if op in ("le", "lt") and not isinstance(args[0], Symbolic):
        return f"{args[1]} {'>=' if op == 'le' else '>'} {args[0]}"
    bare = op in ("eq", "ne", "le", "lt")
    return _INFIX[op].join(str(x) if bare else _enclosed(x) for x in args)


def _enclosed(x: Any) -> str:
    text = str(x)
    return text if text.replace(".", "").replace("_", "").isalnum() else f"({text})"


def monomial_order(atoms: Monomial) -> tuple[int, list[str]]:
    return len(atoms), [atom.text for atom in atoms]


def polynomial(terms: Terms) -> Size | int:
    kept = {atoms: n for atoms, n in terms.items() if n}
    if not any(kept):
        return kept.get((), 0)
    key = frozenset(kept.items())
    if (found := _interned.get(key)) is not None:
        return found
    new = Size()
    new.terms = {atoms: kept[atoms] for atoms in sorted(kept, key=monomial_order, reverse=True)}
    new.example = sum(n * math.prod([x.example for x in atoms]) for atoms, n in kept.items())
    new.names = names_in(itertools.chain(*kept))
    new.text = "".join(itertools.starmap(_spelled_term, new.terms.items())).removeprefix("+")
    return _interned.setdefault(key, new)


def _spelled_term(atoms: Monomial, n: int) -> str:
    factors = [abs(n)] * (abs(n) != 1 or not atoms) + list(atoms)
    text = str(factors[0]) if len(factors) == 1 and n > 0 else "*".join(map(_enclosed, factors))
    return f"{'-' if n < 0 else '+'}{text}"


def terms_of(x: Size | int) -> Terms:
    return x.terms if isinstance(x, Size) else {(): int(x)}


def as_size(atom: Formula) -> Any:
    return polynomial({(atom,): 1})


def named_dim(name: str, example: int = 2) -> int:
    """A size of at least 1. It is typed as the int that it stands in for."""
    return as_size(formula("dim", name, example))


def example_of(x: Any) -> Any:
    return x.example if isinstance(x, Symbolic) else x


def is_symbolic(sizes: Iterable[Any]) -> bool:
    return Size in map(type, sizes)


def is_unwieldy(x: Any) -> bool:
    """Whether it has too many divisions. Each layer that pads by a remainder doubles them."""
    text = str(x)
    return text.count("//") + text.count("%") > _MAX_DIVISIONS


def names_in(values: Iterable[Any]) -> frozenset[str]:
    """The names of the dimensions in `values`, and in any tuples among them."""
    names: frozenset[str] = frozenset()
    for x in values:
        if isinstance(x, Symbolic):
            names |= x.names
        elif isinstance(x, tuple):
            names |= names_in(x)
    return names


def dims_in(x: Any) -> set[Formula]:
    if isinstance(x, Formula):
        return {x} if x.op == "dim" else dims_in(x.args)
    if isinstance(x, Size):
        return dims_in(tuple(x.terms))
    return set().union(*map(dims_in, x)) if isinstance(x, tuple) else set()


def substitute(x: Any, change: Callable[[Symbolic], Any]) -> Any:
    """Replaces each symbolic number by `change` of it, also within tuples and named tuples."""
    if isinstance(x, Symbolic):
        return change(x)
    if isinstance(x, tuple):
        return getattr(x, "_make", tuple)([substitute(item, change) for item in x])
    return x


def bind(x: Any, sizes: Mapping[str, int]) -> Any:
    """`x` with plain numbers, also within tuples."""
    return substitute(x, lambda symbolic: symbolic.evaluate(sizes))


def typical(x: Any) -> Any:
    """Its value where all dimensions are large and unrelated. This is what orders strides."""
    if not isinstance(x, Symbolic):
        return x
    try:
        return x.evaluate({name: _LARGE + zlib.crc32(name.encode()) % _LARGE for name in x.names})
    except (ArithmeticError, ValueError):
        return x.example


def compute(op: str, *args: Any) -> Any:
    # An expression's operators need the algebra, and the algebra builds expressions.
    from .arithmetic import compute

    return compute(op, *args)


def maximum(a: int, b: int) -> int:
    """Unlike `max`, it does not decide which is greater, and so states no constraint."""
    return compute("max", a, b)


def minimum(a: int, b: int) -> int:
    return compute("min", a, b)


def decide(condition: Formula | bool) -> bool:
    if isinstance(condition, bool):
        return condition
    if assuming.facts is None:
        raise UndecidedError(f"whether {condition} is not known until the dimensions are bound")
    return assuming.facts.decide(condition)


def _operator(op: str, reflected: bool = False, decides: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, *others: Any) -> Any:
        args = [self, *(x.item() if isinstance(x, np.generic) else x for x in others)]
        if not isinstance(args[-1], Symbolic | int | float):
            return NotImplemented
        result = compute(op, *(reversed(args) if reflected else args))
        return decide(result) if decides else result

    return method


for _op in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Symbolic, f"__{_op}__", _operator(_op))
    setattr(Symbolic, f"__r{_op}__", _operator(_op, reflected=True))
for _op in ("neg", "abs", "floor", "ceil", "trunc"):
    setattr(Symbolic, f"__{_op}__", _operator(_op))
for _op, _mirrored in (("lt", "gt"), ("le", "ge")):
    setattr(Symbolic, f"__{_op}__", _operator(_op, decides=True))
    setattr(Symbolic, f"__{_mirrored}__", _operator(_op, reflected=True, decides=True))
