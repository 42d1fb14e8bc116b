"""Builds expressions in normal form. Each identity here holds for all dimensions of 1 or more."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .expressions import (
    OPERATIONS,
    Formula,
    Monomial,
    Size,
    Symbolic,
    Terms,
    as_size,
    decide,
    formula,
    identity,
    polynomial,
    substitute,
    terms_of,
)

Bounds = tuple[float, float]
_MAX_REMEMBERED = 1 << 14
_MAX_EXPANDED_POWER = 8
_MAX_PERIOD = 256
# Each entry keeps its arguments alive, since its key holds their ids.
_remembered: dict[Any, tuple[Any, Any]] = {}


def are_integers(args: Iterable[Any]) -> bool:
    return all(isinstance(x, Size | int) for x in args)


def compute(op: str, *args: Any) -> Any:
    """`OPERATIONS[op]` on numbers that may be symbolic. A comparison is not decided."""
    key = (op, *map(identity, args))
    if (found := _remembered.get(key)) is not None:
        return found[0]
    if not any(isinstance(x, Symbolic) for x in args):
        return OPERATIONS[op](*args)
    if are_integers(args) and op in _ON_INTEGERS:
        if op == "pow":  # It may state a constraint, so it is not remembered.
            return _power(*args)
        result = _ON_INTEGERS[op](*args)
    else:
        result = _LOGIC[op](*args) if op in _LOGIC else _opaque(op, *args)
    if len(_remembered) > _MAX_REMEMBERED:
        _remembered.clear()
    _remembered[key] = result, args
    return result


def _opaque(op: str, *args: Any) -> Any:
    if op in ("min", "max") and not are_integers(args):
        args = tuple(compute("float", x) for x in args)  # The result is a float, whichever wins.
    if op in ("floor", "ceil", "trunc", "round") and (whole := _whole(args[0])) is not None:
        return whole
    new = formula(op, *args)
    return as_size(new) if type(new.example) is int else new


def _whole(x: Any) -> Any:
    """The integer that a float such as `n * 2.0` equals, as when an image is scaled up."""
    if isinstance(x, Size | int):
        return x
    if isinstance(x, float):
        return int(x) if x.is_integer() and abs(x) <= 1 << 20 else None
    if x.op not in ("float", "mul") or any(part is None for part in map(_whole, x.args)):
        return None
    return math.prod(map(_whole, x.args))


def _add(a: Size | int, b: Size | int, sign: int = 1) -> Size | int:
    terms = dict(terms_of(a))
    for atoms, n in terms_of(b).items():
        terms[atoms] = terms.get(atoms, 0) + sign * n
    return polynomial(terms)


def _multiply(a: Size | int, b: Size | int) -> Size | int:
    terms: Terms = collections.defaultdict(int)
    for left, m in terms_of(a).items():
        for right, n in terms_of(b).items():
            terms[tuple(sorted(left + right, key=str))] += m * n
    return polynomial(terms)


def _power(base: Any, exponent: Any) -> Any:
    if not decide(compute("le", 0, exponent)):
        return compute("pow", compute("float", base), exponent)
    if isinstance(exponent, int) and exponent <= _MAX_EXPANDED_POWER:
        return math.prod([base] * exponent)
    return _opaque("pow", base, exponent)


def _without(atoms: Monomial, removed: Monomial) -> Monomial | None:
    rest = list(atoms)
    for atom in removed:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def content(x: Size | int) -> int:
    """The greatest int that divides each of its terms."""
    return math.gcd(*terms_of(x).values())


def partly_bound(x: Any, sizes: Mapping[str, int]) -> Any:
    """`x` with numbers for some of its dimensions, also within tuples."""

    def rebuilt(number: Any) -> Any:
        if not isinstance(number, Symbolic) or number.names.isdisjoint(sizes):
            return number
        if isinstance(number, Size):
            products = number.terms.items()
            return sum(math.prod(map(atom, atoms), start=n) for atoms, n in products)
        assert isinstance(number, Formula)
        if number.op == "dim":
            return sizes[number.args[0]]
        return compute(number.op, *map(rebuilt, number.args))

    def atom(factor: Formula) -> Any:
        return as_size(factor) if factor.names.isdisjoint(sizes) else rebuilt(factor)

    return substitute(x, rebuilt)


def exact_quotient(a: Any, b: Any) -> Any:
    """`a / b` if that is a polynomial with whole coefficients, and else None."""
    quotient: Size | int = 0
    leading, factor = next(iter(terms_of(b).items()))
    while isinstance(a, Size) or a:
        atoms, n = next(iter(terms_of(a).items()))
        if (rest := _without(atoms, leading)) is None or n % factor:
            return None
        part = polynomial({rest: n // factor})
        quotient, a = _add(quotient, part), _add(a, _multiply(part, b), -1)
    return quotient


def _floor_divide(a: Any, b: Any) -> Any:
    if (exact := exact_quotient(a, b)) is not None:
        return exact
    if isinstance(b, int) and b < 0:
        return -a // -b
    a, b = _cancelled(a, b)
    if isinstance(b, Size) or isinstance(a, int):
        return _opaque("floordiv", a, b) if isinstance(b, Size) else a // b
    whole = polynomial({atoms: n // b for atoms, n in a.terms.items()})
    rest = polynomial({atoms: n % b for atoms, n in a.terms.items()})
    if isinstance(rest, int):
        return whole
    atom, offset = _shifted_atom(rest)
    if atom is not None and atom.op == "floordiv" and isinstance(atom.args[1], int):
        inner, divisor = atom.args  # One strided convolution after another.
        return whole + (inner + offset * divisor) // (divisor * b)
    return whole + _opaque("floordiv", rest, b)


def _remainder(a: Any, b: Any) -> Any:
    if exact_quotient(a, b) is not None:
        return 0
    if isinstance(b, int) and b > 0:
        a = polynomial({atoms: n % b for atoms, n in a.terms.items()})
    if not isinstance(a, Size) and not isinstance(b, Size):
        return a % b
    top, bottom = _cancelled(a, b)
    common = exact_quotient(b, bottom)
    return common * (_opaque("mod", top, bottom) if common == 1 else top % bottom)


def _cancelled(*values: Size | int) -> list[Any]:
    """`values`, each divided by the greatest positive monomial that divides them all."""
    terms = [item for x in values for item in terms_of(x).items() if item[1]]
    common: Monomial = ()
    for atom in terms[0][0]:
        shared = all(_without(atoms, (*common, atom)) is not None for atoms, _ in terms)
        if shared and _atom_bounds(atom, {}, {})[0] >= 1:
            common += (atom,)
    factor = polynomial({common: math.gcd(*(n for _, n in terms))})
    return [exact_quotient(x, factor) for x in values]


def _shifted_atom(x: Size) -> tuple[Formula | None, int]:
    """Splits `x` as `atom + offset`. The atom is None if `x` has another form."""
    (atoms, n), *others = (item for item in x.terms.items() if item[0])
    return (atoms[0] if n == len(atoms) == 1 and not others else None), x.terms.get((), 0)


def _atom_bounds(
    atom: Formula, known: Mapping[Formula, Bounds], done: dict[Formula, Bounds]
) -> Bounds:
    if atom in done:
        return done[atom]
    low, high = (1 if atom.op == "dim" else -math.inf), math.inf
    if atom.op in ("floordiv", "mod", "min", "max"):
        (a_low, a_high), (b_low, b_high) = (_bounds(x, known, done) for x in atom.args)
        if atom.op in ("min", "max"):
            low, high = OPERATIONS[atom.op](a_low, b_low), OPERATIONS[atom.op](a_high, b_high)
        elif b_low >= 1 and atom.op == "mod":
            low, high = 0, b_high - 1
        elif b_low >= 1 and a_low >= 0:
            low = 0 if b_high == math.inf else a_low // b_high
            high = a_high if a_high == math.inf else a_high // b_low
    stated = known.get(atom, (low, high))
    return done.setdefault(atom, (max(low, stated[0]), min(high, stated[1])))


def _period(x: Size | int) -> int | None:
    """A step of its one dimension that always changes `x` by the same amount, if one is known."""
    periods = []
    for atoms in filter(None, terms_of(x)):
        atom = atoms[0]
        divides = atom.op in ("floordiv", "mod") and are_integers(atom.args)
        if len(atoms) == 1 and atom.op == "dim":
            continue
        if len(atoms) > 1 or not divides or not isinstance(atom.args[1], int):
            return None
        if (inner := _remember(_period, atom.args[0])) is None:
            return None
        periods.append(inner * abs(atom.args[1]))
    return math.lcm(*periods)


def bounds(x: Size | int, known: Mapping[Formula, Bounds]) -> Bounds:
    """A lower and an upper bound on `x`, which need not be tight."""
    return _bounds(x, known, {})


def _bounds(x: Size | int, known: Mapping[Formula, Bounds], done: dict[Formula, Bounds]) -> Bounds:
    """`done` has the atoms so far. Each layer that pads uses its input's size several times."""
    if isinstance(x, int):
        return x, x
    low, high = _bounds_by_terms(x, known, done)
    least, most = _remember(_bounds_by_period, x)
    return max(low, least), min(high, most)


def _bounds_by_period(x: Size) -> Bounds:
    if len(x.names) != 1 or not 1 < (period := _remember(_period, x) or 0) <= _MAX_PERIOD:
        return -math.inf, math.inf
    values = _first_values(x, period + 1, {})
    return (
        min(values) if values[-1] >= values[0] else -math.inf,
        max(values) if values[-1] <= values[0] else math.inf,
    )


def _first_values(x: Size | int, count: int, done: dict[Formula, Any]) -> Any:
    """For an `x` with a period: its values where its dimension is 1 to `count`, as an array."""
    total = np.zeros(count, object)
    for atoms, n in terms_of(x).items():
        for atom in (atom for atom in atoms if atom not in done):
            if atom.op == "dim":
                done[atom] = np.arange(1, count + 1).astype(object)
            else:
                top, bottom = atom.args
                done[atom] = OPERATIONS[atom.op](_first_values(top, count, done), bottom)
        total += math.prod(map(done.__getitem__, atoms), start=n)
    return total


def _remember(function: Callable[[Any], Any], x: Size | int) -> Any:
    if (found := _remembered.get(key := (function, identity(x)))) is None:
        found = _remembered[key] = function(x), x
    return found[0]


def _bounds_by_terms(
    x: Size, known: Mapping[Formula, Bounds], done: dict[Formula, Bounds]
) -> Bounds:
    """Each atom is written as its least value plus an excess, which shows `b*s - b >= 0`."""
    ranges = {atom: _atom_bounds(atom, known, done) for atoms in x.terms for atom in atoms}
    if any(low == -math.inf for low, _ in ranges.values()):
        return -math.inf, math.inf
    shifted = sum(
        math.prod((as_size(atom) + int(ranges[atom][0]) for atom in atoms), start=n)
        for atoms, n in x.terms.items()
    )
    low = high = terms_of(shifted).get((), 0)
    for atoms, n in terms_of(shifted).items():
        excesses = [ranges[atom][1] - ranges[atom][0] for atom in atoms]
        if atoms and all(excesses):
            reach: Any = n * math.prod(excesses)
            low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


def _sides(difference: Size) -> tuple[Any, Any]:
    positive = polynomial({atoms: n for atoms, n in difference.terms.items() if n > 0})
    return positive, _add(positive, difference, -1)


def _at_most(a: Any, b: Any) -> Formula | bool:
    room = b - a
    low, high = bounds(room, {})
    if low >= 0 or high < 0:
        return low >= 0
    factor = math.gcd(*(n for atoms, n in room.terms.items() if atoms))
    (room,) = _cancelled(polynomial({atoms: n // factor for atoms, n in room.terms.items()}))
    if isinstance(room, int):
        return room >= 0
    for sign in (1, -1):
        atom, offset = _shifted_atom(sign * room)
        if atom is not None and atom.op == "floordiv" and isinstance(atom.args[1], int):
            inner, divisor = atom.args
            if sign == 1:
                return _at_most(-offset * divisor, inner)
            return _at_most(inner, (1 - offset) * divisor - 1)
    return formula("le", *reversed(_sides(room)))


def _equal(a: Any, b: Any) -> Formula | bool:
    difference = a - b
    low, high = bounds(difference, {})
    if low > 0 or high < 0 or isinstance(difference, int):
        return low == high == 0
    (difference,) = _cancelled(difference)
    if isinstance(difference, int):
        return difference == 0
    if difference.terms.get((), 0) % math.gcd(*(n for x, n in difference.terms.items() if x)):
        return False
    is_negative = next(iter(difference.terms.values())) < 0
    return formula("eq", *_sides(-difference if is_negative else difference))


def _choices(op: str, x: Size | int) -> list[Size | int]:
    """What `x` is the "min" or the "max" of, through any nesting of that op."""
    atom, offset = _shifted_atom(x) if isinstance(x, Size) else (None, 0)
    if atom is None or atom.op != op or offset:
        return [x]
    return [choice for arg in atom.args for choice in _choices(op, arg)]


def _is_among(small: Size | int, large: Size | int) -> bool:
    """Whether `small <= large` by their form alone, as `min(a, b) <= max(a, c)` is."""
    return all(
        set(map(identity, _choices("min", x))) & set(map(identity, _choices("max", y)))
        for x in _choices("max", small)
        for y in _choices("min", large)
    )


def _extreme(op: str) -> Callable[[Any, Any], Any]:
    def choose(a: Any, b: Any) -> Any:
        for small, large in ((a, b), (b, a)):
            if _is_among(small, large) or _at_most(small, large) is True:
                return small if op == "min" else large
        return _opaque(op, *sorted((a, b), key=str, reverse=True))

    return choose


def negation(condition: Any) -> Any:
    if not isinstance(condition, Formula):
        return not condition
    op, args = condition.op, condition.args
    if op in ("eq", "ne"):
        return formula("ne" if op == "eq" else "eq", *args)
    if op == "le" and are_integers(args):
        return _at_most(args[1] + 1, args[0])
    if op in ("and", "or"):
        return formula("or" if op == "and" else "and", *map(negation, args))
    return args[0] if op == "not" else formula("not", condition)


def _connective(op: str) -> Callable[[Any, Any], Any]:
    def connect(a: Any, b: Any) -> Any:
        for plain, other in ((a, b), (b, a)):
            if not isinstance(plain, Symbolic):
                return other if bool(plain) == (op == "and") else bool(plain)
        return a if a is b else formula(op, a, b)

    return connect


_LOGIC: dict[str, Callable[..., Any]] = {
    "not": negation,
    "and": _connective("and"),
    "or": _connective("or"),
}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": lambda a, b: _add(a, b, -1),
    "neg": lambda a: _add(0, a, -1),
    "mul": _multiply,
    "floordiv": _floor_divide,
    "mod": _remainder,
    "pow": _power,
    "abs": lambda a: _extreme("max")(a, -a),
    "min": _extreme("min"),
    "max": _extreme("max"),
    "le": _at_most,
    "lt": lambda a, b: _at_most(a + 1, b),
    "eq": _equal,
    "ne": lambda a, b: negation(_equal(a, b)),
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), lambda a: a),
}
