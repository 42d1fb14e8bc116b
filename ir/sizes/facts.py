"""What one capture has assumed about its named dimensions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from ..source import Source
from ..temporary import temporarily
from .arithmetic import Bounds, are_integers, bounds, compute, negation
from .expressions import (
    Formula,
    Size,
    Symbolic,
    as_size,
    assuming,
    example_of,
    is_unwieldy,
    terms_of,
)


class Facts:
    def __init__(self, locate: Callable[[], Source | None] = lambda: None) -> None:
        self.constraints: dict[Formula, Source | None] = {}
        self._locate = locate
        self._bounds: dict[Formula, Bounds] = {}
        self._replacements: dict[Formula, Size | int] = {}
        """The equalities among the constraints, each solved for one atom."""
        self._after_replacing: dict[tuple[Formula, frozenset[Formula]], Size | int] = {}
        self._fixed: set[str] = set()
        """The dimensions that have to stay as they are in the example."""
        self._known: dict[Formula, bool | None] = {}
        self._decides_equality = False

    def decide(self, condition: Formula | bool) -> bool:
        """Answers as for the example, and adds the constraint that every call has that answer."""
        if (answer := self.known(condition)) is not None:
            return answer
        assert isinstance(condition, Formula)
        self._assume(condition if condition.example else negation(condition))
        return condition.example

    def known(self, condition: Formula | bool) -> bool | None:
        """What follows from the constraints so far. None if that cannot be shown."""
        if not isinstance(condition, Formula):
            return condition
        if condition not in self._known:
            self._known[condition] = self._derive(condition)
        return self._known[condition]

    def bounds(self, x: Size | int) -> Bounds:
        return bounds(x, self._bounds)

    def extreme(self, op: str, a: Any, b: Any) -> Any:
        """The "min" or "max" of two numbers: just one of them, if the constraints tell which."""
        if type(example_of(a)) is type(example_of(b)):
            for small, large in ((a, b), (b, a)):
                if self.known(compute("le", small, large)):
                    return small if op == "min" else large
        return compute(op, a, b)

    def equates(self, a: Size | int, b: Size | int) -> bool:
        decides, self._decides_equality = self._decides_equality, False
        try:
            return bool((self.decide if decides else self.known)(compute("eq", a, b)))
        finally:
            self._decides_equality = decides

    @contextlib.contextmanager
    def deciding_equality(self) -> Iterator[None]:
        """Meanwhile, sizes that are equal in the example are equal, by a new constraint."""
        self._decides_equality = True
        try:
            yield
        finally:
            self._decides_equality = False

    def _derive(self, condition: Formula) -> bool | None:
        op, args = condition.op, condition.args
        if condition.names <= self._fixed:
            return condition.example
        if (condition if condition.example else negation(condition)) in self.constraints:
            return condition.example
        if op in ("and", "or"):
            answers, decisive = list(map(self.known, args)), op == "or"
            return decisive if decisive in answers else None if None in answers else not decisive
        if op not in ("eq", "ne", "le") or not are_integers(args):
            return None
        for room in (args[1] - args[0], self._replaced(args[1] - args[0])):
            low, high = bounds(room, self._bounds)
            if low == high or high < 0 or low > 0 or (op == "le" and low == 0):
                return condition.example
        return None

    def _assume(self, condition: Any) -> None:
        if self.known(condition):
            return
        if condition.op == "and":
            for part in condition.args:
                self._assume(part)
            return
        self.constraints[condition] = self._locate()
        self._known.clear()
        if condition.op in ("eq", "ne", "le") and are_integers(condition.args):
            self._narrow(condition.op, *condition.args)
            if condition.op == "eq":
                self._solve(condition.args[0] - condition.args[1])

    def _narrow(self, op: str, a: Size | int, b: Size | int) -> None:
        varying, limit = (a, b) if isinstance(b, int) else (b, a)
        (atoms, n), *others = terms_of(varying).items()
        if not isinstance(limit, int) or others or n != 1 or len(atoms) != 1:
            return
        low, high = bounds(varying, self._bounds)
        if op == "ne":
            low, high = low + (low == limit), high - (high == limit)
        else:
            low = max(low, limit) if op == "eq" or varying is b else low
            high = min(high, limit) if op == "eq" or varying is a else high
        self._bounds[atoms[0]] = low, high

    def _solve(self, zero: Any) -> None:
        zero = self._replaced(zero)
        terms = terms_of(zero)
        for atoms, n in sorted(terms.items(), key=lambda term: str(term[0]).count("(")):
            alone = len(atoms) == 1 and sum(atoms[0] in other for other in terms) == 1
            if alone and abs(n) == 1:
                (atom,) = atoms
                self._replacements[atom] = value = as_size(atom) - zero * n
                self._after_replacing.clear()
                if atom.op == "dim" and isinstance(value, int):
                    self._fixed |= atom.names
                if atom.op == "mod":
                    top, bottom = atom.args
                    self._solve(top - bottom * (top // bottom) - value)
                return

    def _replaced(self, x: Any, open_atoms: frozenset[Formula] = frozenset()) -> Any:
        """Applies the equalities to `x`. `open_atoms` stops `n == 2*(n//2)` from recursing."""
        if not isinstance(x, Symbolic) or not self._replacements:
            return x
        if x.names <= self._fixed:
            return x.example
        if isinstance(x, Size):
            return sum(
                math.prod((self._replaced(atom, open_atoms) for atom in atoms), start=n)
                for atoms, n in x.terms.items()
            )
        assert isinstance(x, Formula)
        if (x, open_atoms) not in self._after_replacing:
            # Equalities of remainders lead to each other, and would expand without end.
            found = self._replaced_atom(x, open_atoms)
            self._after_replacing[x, open_atoms] = as_size(x) if is_unwieldy(found) else found
        return self._after_replacing[x, open_atoms]

    def _replaced_atom(self, x: Formula, open_atoms: frozenset[Formula]) -> Any:
        if x in self._replacements and x not in open_atoms:
            return self._replaced(self._replacements[x], open_atoms | {x})
        if x.op == "dim":
            return as_size(x)
        return compute(x.op, *(self._replaced(arg, open_atoms) for arg in x.args))


@contextlib.contextmanager
def sizes_as_in_example() -> Iterator[None]:
    """Meanwhile, named sizes compare as their examples do, and no capture gains a constraint."""
    facts = Facts()
    with temporarily(assuming, "facts", facts), facts.deciding_equality():
        yield
