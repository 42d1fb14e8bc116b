"""Expressions as JSON's lists and numbers. Decoding only ever calls `OPERATIONS`."""

from __future__ import annotations

import math
from typing import Any

from .expressions import OPERATIONS, Formula, Size, Symbolic, Terms, formula, polynomial

MAX_DEPTH, MAX_PARTS, MAX_DEGREE = 64, 4096, 16


def encode(x: Any) -> Any:
    """`["sum", [factor, atom...]...]`, `["dim", name, example]` or `[op, argument...]`."""
    if isinstance(x, Size):
        return ["sum", *([n, *map(encode, atoms)] for atoms, n in x.terms.items())]
    if isinstance(x, Formula):
        return [x.op, *map(encode, x.args)]
    return ["real", repr(x)] if isinstance(x, float) and not math.isfinite(x) else x


def decode(data: Any) -> Any:
    """Raises ValueError for anything that `encode` does not give."""
    try:
        return _Decoder().read(data, 0)
    except (TypeError, ArithmeticError, LookupError) as error:
        raise ValueError(f"a size expression is malformed: {error}") from None


def _is_int(x: Any) -> bool:
    return type(x) is int and abs(x) < 1 << 64


class _Decoder:
    def __init__(self) -> None:
        self._parts = 0

    def read(self, data: Any, depth: int) -> Any:
        self._parts += 1
        if depth > MAX_DEPTH or self._parts > MAX_PARTS:
            raise ValueError("a size expression is too large")
        if _is_int(data) or isinstance(data, bool | float):
            return data
        match data:
            case ["real", "inf" | "-inf" | "nan" as spelled]:
                return float(spelled)
            case ["dim", str(name), size] if name.isidentifier() and _is_int(size) and size > 0:
                return formula("dim", name, size)
            case ["sum", *terms]:
                return self._checked(polynomial(self._terms(terms, depth)))
            case [str(op), *args] if op in OPERATIONS and 1 <= len(args) <= 2 - (op == "round"):
                return self._checked(formula(op, *[self.read(x, depth + 1) for x in args]))
        raise ValueError("a size expression is malformed")

    def _terms(self, data: list[Any], depth: int) -> Terms:
        terms: Terms = {}
        for n, *factors in data:
            self._parts += 1
            atoms = [self.read(x, depth + 1) for x in factors]
            whole = all(isinstance(x, Formula) and _is_int(x.example) for x in atoms)
            if not whole or not _is_int(n) or len(atoms) > MAX_DEGREE or self._parts > MAX_PARTS:
                raise ValueError("a size expression has a malformed term")
            terms[tuple(sorted(atoms, key=str))] = n
        return terms

    @staticmethod
    def _checked(x: Any) -> Any:
        if isinstance(x, Symbolic) and not (_is_int(x.example) or type(x.example) in (bool, float)):
            raise ValueError("a size expression is out of range")
        return x
