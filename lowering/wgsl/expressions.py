"""Writes the planner's scalar expressions, loads and stores as statements of one thread."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ...ir.types import INT32, INT64, DType, is_float
from ..fusion.expr import Bound, Expr, Store, index_value, pick, roots_of, walk
from ..fusion.index import Atom, Axis, Digit, Index, needs_64_bits, of, unflatten
from ..fusion.kernels import Extent
from .code import Writer
from .limits import require_32_bits
from .scalars import Scalars
from .target import Target


class Expressions:
    """Each axis is an `i32` variable of its own name."""

    def __init__(self, target: Target) -> None:
        self.write, self.scalars = Writer(), Scalars(target)
        self.names: dict[Expr | Atom, str] = {}
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def block(self, opening: str) -> Iterator[None]:
        outer = dict(self.names)
        with self.write.block(opening):
            yield
        self.names = outer

    def define(self, text: str, prefix: str = "v", keyword: str = "let") -> str:
        name = f"{prefix}{next(self._numbers)}"
        self.write(f"{keyword} {name} = {text};")
        return name

    def split(self, whole: Axis, axes: Sequence[Axis]) -> None:
        """Defines nested axes, the outermost first, from the variable that counts through them."""
        for axis, at in zip(axes, unflatten(of(whole), tuple(x.size for x in axes)), strict=True):
            self.write(f"let {axis.name} = {self.index(at)};")

    def compute(self, roots: Iterable[Expr]) -> None:
        for x in walk(roots, self.names):
            self.names[x] = self.define(self._formula(x))

    def _formula(self, x: Expr) -> str:
        if x.op == "literal":
            return self.scalars.literal(x.number, x.dtype)
        if x.op == "load":
            # Its guards are not needed: WebGPU makes a load out of bounds harmless.
            return self.load(x.attr.buffer, self.index(x.attr.offset), x.dtype)
        if x.op == "index":
            return self._index_value(x.attr)
        if x.op == "within":
            return self._holds([x.attr])
        operands = [self.names[arg] for arg in x.args]
        return self.scalars.expression(x.op, operands, x.args[-1].dtype, x.dtype)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis):
            return atom.name
        if atom not in self.names:
            if isinstance(atom, Digit):
                text = f"u32({self.index(atom.base)})" + f" / {atom.unit}u" * (atom.unit > 1)
                text = f"i32({text}{f' % {atom.size}u' * atom.wraps})"
            else:
                clamp = "clamp_pair" if self.scalars.is_pair(INT64) else "clamp_i64"
                text = f"{clamp}({self.names[atom.value]}, {atom.size - 1})"
            self.names[atom] = self.define(text, "at")
        return self.names[atom]

    def index(self, index: Index) -> str:
        require_32_bits([index], -index.low, index.high)
        terms = [self._atom(x) + f" * {f}" * (f != 1) for x, f in index.terms]
        return " + ".join(terms + [f"{index.constant}i"] * bool(index.constant)) or "0i"

    def _index_value(self, index: Index) -> str:
        """As an int64. A value, unlike an address, may need more than 32 bits."""
        scalars = self.scalars
        if not needs_64_bits([index], -index.low, index.high):
            return scalars.cast(self.index(index), INT32, INT64)
        total = self.define(scalars.literal(index.constant, INT64))
        for atom, factor in index.terms:
            wide = scalars.cast(self._atom(atom), INT32, INT64)
            term = self.define(scalars.combine("mul", wide, scalars.literal(factor, INT64), INT64))
            total = self.define(scalars.combine("add", total, term, INT64))
        return total

    def _holds(self, bounds: Sequence[Bound]) -> str:
        # As an unsigned number, a negative position is past any size.
        tests = [f"(u32({self.index(x.position)}) < {x.size}u)" for x in bounds if not x.decided()]
        return " & ".join(tests) or "true"

    def extent(self, extent: Extent) -> str:
        """Writes how many positions of each period of its axis a call needs."""
        end = pick(extent.value, extent.size + 1) * extent.unit
        self.compute(index_value(end).args)
        return self.define(self.index(end), "end")

    def load(self, buffer: int, offset: str, dtype: DType) -> str:
        at = self.define(f"table.p{buffer} + {offset}", "at")
        if dtype.itemsize == 8:
            bits = f"vec2u(get{buffer}({at} * 2), get{buffer}({at} * 2 + 1))"
        elif dtype.itemsize == 4:
            bits = f"get{buffer}({at})"
        else:
            word, shift = _part_of_word(at, dtype)
            bits = f"(get{buffer}({word}) >> {shift})"
        return self.scalars.from_bits(bits, dtype)

    def store(self, stores: Sequence[Store]) -> None:
        self.compute(roots_of(stores))
        for store in stores:
            if store.guards:
                with self.block(f"if {self._holds(store.guards)}"):
                    self._store(store)
            else:
                self._store(store)

    def _store(self, store: Store) -> None:
        buffer, offset, value, combine, _ = store
        dtype, write = value.dtype, self.write
        at = self.define(f"table.p{buffer} + {self.index(offset)}", "at")
        bits = self.define(self.scalars.to_bits(self.names[value], dtype))
        is_set, is_integer_sum = combine in (None, "set"), combine == "add" and not is_float(dtype)
        if is_set and dtype.itemsize == 8:
            write(f"put{buffer}({at} * 2, {bits}.x);", f"put{buffer}({at} * 2 + 1, {bits}.y);")
        elif is_set and dtype.itemsize == 4:
            write(f"put{buffer}({at}, {bits});")
        elif is_set:  # Other threads write the rest of the word.
            word, shift = _part_of_word(at, dtype)
            write(f"put_bits{buffer}({word}, {_mask(dtype)} << {shift}, {bits} << {shift});")
        elif is_integer_sum and dtype.itemsize == 8:
            low = self.define(f"add{buffer}({at} * 2, {bits}.x) + {bits}.x")
            write(f"add{buffer}({at} * 2 + 1, {bits}.y + u32({low} < {bits}.x));")
        elif is_integer_sum and dtype.itemsize == 4:
            write(f"add{buffer}({at}, {bits});")
        else:
            self._compare_and_swap(store, at)

    def _compare_and_swap(self, store: Store, at: str) -> None:
        (buffer, _, value, combine, _), scalars = store, self.scalars
        assert combine is not None and value.dtype.itemsize <= 4
        dtype, (word, shift) = value.dtype, _part_of_word(at, value.dtype)
        with self.block("loop"):
            old = self.define(f"get{buffer}({word})")
            held = self.define(scalars.from_bits(f"({old} >> {shift})", dtype))
            new = self.define(scalars.combine(combine, held, self.names[value], dtype))
            bits = (
                f"insertBits({old}, {scalars.to_bits(new, dtype)}, {shift}, {dtype.itemsize * 8})"
            )
            self.write(f"if swap{buffer}({word}, {old}, {bits}) {{ break; }}")


def _part_of_word(at: str, dtype: DType) -> tuple[str, str]:
    """The word that holds element `at`, and the number of its first bit there."""
    count = 4 // dtype.itemsize
    return f"{at} >> {count // 2}u", f"(u32({at} & {count - 1}) * {dtype.itemsize * 8}u)"


def _mask(dtype: DType) -> str:
    return f"{256**dtype.itemsize - 1}u"
