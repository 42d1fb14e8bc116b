"""Evaluates a kernel's expressions inside some of its loops, each as early as it can be."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence

from ....ir.types import DType, is_float
from ...fusion.expr import Access, Bound, Expr, Store, roots_of, walk
from ...fusion.index import Atom, Axis, Digit, Index, Pick
from .builder import Function, Register
from .elementwise import combine, compute, from_memory, memory_type, register_type, to_memory


class Scope:
    def __init__(self, f: Function, pointers: Sequence[Register] = ()) -> None:
        self.f, self.pointers = f, pointers
        self.values: dict[Expr, Register] = {}
        self._counters: dict[Axis, Register] = {}
        self._atoms: dict[Atom, Register] = {}
        self._vector: Axis | None = None
        self.lanes = 1

    def inside(self, counters: Mapping[Axis, Register], lanes: int = 1) -> Scope:
        """The scope of a loop's body. With `lanes`, its one counter starts a vector that long."""
        inner = copy.copy(self)
        inner.values, inner._atoms = dict(self.values), dict(self._atoms)
        inner._counters = {**self._counters, **counters}
        if lanes > 1:
            (inner._vector,), inner.lanes = counters, lanes
        return inner

    def evaluate(self, roots: Iterable[Expr]) -> None:
        """Emits the parts of `roots` whose loop counters and reductions this scope has."""
        values, bound = self.values, self._counters.keys()
        for x in walk(roots, values):
            is_ready = bound >= x.axes and all(arg in values for arg in x.args)
            if is_ready and x.op not in ("reduce", "product"):
                values[x] = self._compute(x)

    def _compute(self, x: Expr) -> Register:
        if x.op == "literal":
            number = float(x.number) if is_float(x.dtype) else int(x.number)
            return self.f.constant(number, register_type(x.dtype))
        if x.op == "load":
            return from_memory(self._load(x.attr, memory_type(x.dtype)), x.dtype)
        if x.op == "index":
            return self.index(x.attr)
        if x.op == "within":
            return self._holds(x.attr)
        return compute(x.op, x.dtype, x.args[-1].dtype, *[self.values[arg] for arg in x.args])

    def index(self, index: Index, first_lane: bool = False) -> Register:
        """Emits `index` for every lane or, if it is linear in the lane, for the `first_lane`."""
        terms = [
            (self._counters[atom] if first_lane and isinstance(atom, Axis) else self._atom(atom))
            * factor
            for atom, factor in index.terms
        ]
        if not terms:
            return self.f.constant(index.constant)
        return functools.reduce(operator.add, sorted(terms, key=lambda x: x.lanes)) + index.constant

    def _atom(self, atom: Atom) -> Register:
        if atom not in self._atoms:
            if isinstance(atom, Pick):
                picked = self.values[atom.value]
                value = picked.intrinsic("smax", 0).intrinsic("smin", atom.size - 1)
            elif isinstance(atom, Digit):
                value = self._digit(atom)
            elif atom == self._vector:
                value = self._counters[atom] + self.f.counting(self.lanes)
            else:
                value = self._counters[atom]
            self._atoms[atom] = value
        return self._atoms[atom]

    def _digit(self, digit: Digit) -> Register:
        value = self.index(digit.base)
        is_short = value.lanes > 1 and digit.base.high < 1 << 31  # Vectors divide only in 32 bits.
        value = (value.convert("trunc", "i32") if is_short else value) // digit.unit
        value = value % digit.size if digit.wraps else value
        return value.convert("zext", "i64") if is_short else value

    def _holds(self, bound: Bound) -> Register:
        position = self.index(bound.position)
        fits_32_bits = max(-bound.position.low, bound.position.high, bound.size) < 1 << 31
        if position.lanes > 1 and fits_32_bits:
            position = position.convert("trunc", "i32")
        return position.compare("ult", bound.size)

    def _mask(self, guards: Sequence[Bound]) -> Register | None:
        return functools.reduce(operator.and_, map(self._holds, guards)) if guards else None

    def _stride(self, offset: Index) -> int | None:
        return 0 if self._vector is None else offset.stride(self._vector)

    def _load(self, access: Access, base: str) -> Register:
        f, stride, lanes = self.f, self._stride(access.offset), self.lanes
        mask = self._mask(access.guards)
        is_uniform = mask is None or mask.lanes == 1
        # A plain load starts from one scalar address. Any other is a gather.
        maskable = (0, 1) if is_uniform else (1,)
        is_plain = stride is not None if mask is None else stride in maskable
        pointer = self.pointers[access.buffer].at(self.index(access.offset, is_plain), base)
        if mask is not None and is_uniform and is_plain:
            # Out of bounds it reads a dummy slot instead, which takes no branch.
            loaded = mask.choose(pointer, f.allocate(base, lanes)).load(
                base, lanes if stride else 1
            )
            return f.emit(f"freeze {loaded}", base, loaded.lanes)
        if is_plain and mask is None:
            assert stride is not None
            if stride in (0, 1):
                return pointer.load(base, lanes if stride else 1)
            if stride == 2:  # One part of complex numbers. Neither load passes the last of them.
                low, high = (pointer.at(n, base).load(base, lanes) for n in (0, lanes - 1))
                return low.shuffle(high, [n + (n >= lanes) for n in range(0, 2 * lanes, 2)])
            return f.join([pointer.at(lane * stride, base).load(base) for lane in range(lanes)])
        mask = f.constant(True, "i1", lanes) if mask is None else mask.spread(lanes)
        return masked_load(pointer if is_plain else pointer.spread(lanes), mask, base)

    def store(self, store: Store) -> None:
        dtype, stride = store.value.dtype, self._stride(store.offset)
        value = self.values[store.value].spread(1 if stride == 0 else self.lanes)
        start, base = self.index(store.offset, stride is not None), memory_type(dtype)
        pointer = self.pointers[store.buffer].at(start, base)
        mask = self._mask(store.guards)
        if mask is not None and mask.lanes > 1:
            if stride != 1:
                pointer = self.pointers[store.buffer].at(self.index(store.offset), base)
                pointer = pointer.spread(self.lanes)
            return _write(pointer, value.spread(self.lanes), dtype, store.combine, mask)
        with self.f.when(mask):
            if stride in (0, 1):
                _write(pointer, value, dtype, store.combine)
            for lane in () if stride in (0, 1) else range(self.lanes):
                place = pointer.lane(lane) if stride is None else pointer.at(lane * stride, base)
                _write(place, value.lane(lane), dtype, store.combine)
        return None

    def run(self, stores: Sequence[Store]) -> None:
        self.evaluate(roots_of(stores))
        pending = [*stores]
        while pending:
            if len(pending) > 1 and self._interleave(*pending[:2]):
                self._store_pair(pending.pop(0), pending.pop(0))
            else:
                self.store(pending.pop(0))

    def _interleave(self, a: Store, b: Store) -> bool:
        """Whether the two fill a run of memory in turns, as the parts of complex numbers do."""
        is_plain = not (a.guards or b.guards or a.combine or b.combine)
        is_next = a.buffer == b.buffer and a.offset + 1 == b.offset
        return is_plain and is_next and self._stride(a.offset) == 2

    def _store_pair(self, a: Store, b: Store) -> None:
        first, second = (self.values[x.value].spread(self.lanes) for x in (a, b))
        picks = [lane + side for lane in range(self.lanes) for side in (0, self.lanes)]
        dtype, start = a.value.dtype, self.index(a.offset, first_lane=True)
        pointer = self.pointers[a.buffer].at(start, memory_type(dtype))
        _write(pointer, first.shuffle(second, picks), dtype, None)


def masked_load(pointer: Register, mask: Register, base: str) -> Register:
    """Loads a vector from one address, or gathers from one per lane. Masked lanes are zero."""
    f = pointer.function
    zero = f.constant(0, base, mask.lanes)
    kind = "load" if pointer.lanes == 1 else "gather"
    name = f"llvm.masked.{kind}.{zero.mangled}.{pointer.mangled}"
    return f.call(name, [pointer, f.constant(1, "i32"), mask, zero], base, mask.lanes)


def _write(
    pointer: Register, value: Register, dtype: DType, kind: str | None, mask: Register | None = None
) -> None:
    """With a `mask`, it writes a vector to one address, or scatters it to one per lane."""
    base, f = memory_type(dtype), pointer.function
    if kind is not None and kind != "set":
        old = pointer.load(base, value.lanes) if mask is None else masked_load(pointer, mask, base)
        value = combine(kind, dtype, from_memory(old, dtype), value)
    value = to_memory(value, dtype)
    if mask is None:
        pointer.store(value)
    else:
        how = "store" if pointer.lanes == 1 else "scatter"
        name = f"llvm.masked.{how}.{value.mangled}.{pointer.mangled}"
        f.call(name, [value, pointer, f.constant(1, "i32"), mask])
