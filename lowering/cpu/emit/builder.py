"""Writes LLVM IR as text, which is several times faster than building llvmlite's objects."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

FLOATS = ("float", "double")
_MANGLED = {"float": "f32", "double": "f64", "half": "f16", "ptr": "p0"}
# Calls out of a unit load the callee's address: ours by `nonlazybind`, and LLVM's own by this flag.
# The loader aborts on a direct call that is too far, and reserves no memory for a stub's address.
_CALLS_BY_ADDRESS = '!llvm.module.flags = !{!0}\n!0 = !{i32 7, !"RtLibUseGOT", i32 1}'


def type_name(base: str, lanes: int) -> str:
    return base if lanes == 1 else f"<{lanes} x {base}>"


def _operator(instruction: str) -> Callable[[Register, Operand], Register]:
    return lambda self, other: self.apply(instruction, other)


class Register:
    """An SSA value of `lanes` elements of the LLVM type `base`.

    Operators emit an instruction. They take Python numbers, broadcast a scalar to the lanes of a
    vector, and compare integers as signed.
    """

    __slots__ = ("base", "function", "lanes", "name", "type")

    def __init__(self, function: Function, name: str, base: str, lanes: int = 1) -> None:
        self.function, self.name, self.base, self.lanes = function, name, base, lanes
        self.type = type_name(base, lanes)

    @property
    def mangled(self) -> str:
        return f"v{self.lanes}" * (self.lanes > 1) + _MANGLED.get(self.base, self.base)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, number: float) -> Register:
        """A constant of this register's type."""
        return self.function.constant(number, self.base, self.lanes)

    def spread(self, lanes: int) -> Register:
        if self.lanes == lanes:
            return self
        if not self.name.startswith("%"):
            return Register(self.function, f"splat ({self})", self.base, lanes)
        vector, emit = type_name(self.base, lanes), self.function.emit
        first = emit(f"insertelement {vector} poison, {self}, i32 0", self.base, lanes)
        mask = f"<{lanes} x i32> zeroinitializer"
        return emit(f"shufflevector {first}, {vector} poison, {mask}", self.base, lanes)

    def alike(self, *others: Operand) -> list[Register]:
        """This register and `others`, all broadcast to the same number of lanes."""
        found = [self, *(x if isinstance(x, Register) else self.like(x) for x in others)]
        lanes = max([x.lanes for x in found])
        return [x.spread(lanes) for x in found]

    def apply(self, instruction: str, other: Operand, base: str | None = None) -> Register:
        a, b = self, other if isinstance(other, Register) else self.like(other)
        if a.lanes != b.lanes:
            a, b = a.alike(b)
        return self.function.emit(f"{instruction} {a}, {b.name}", base or a.base, a.lanes)

    def _arithmetic(self, name: str, other: Operand) -> Register:
        return self.apply(f"f{name}" if self.base in FLOATS else name, other)

    def __add__(self, other: Operand) -> Register:
        return self if other == 0 and self.base == "i64" else self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Register:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Register:
        return self if other == 1 else self._arithmetic("mul", other)

    def __floordiv__(self, other: Register | int) -> Register:
        """Unsigned division, like `%`: both operands must be non-negative."""
        return self if other == 1 else self.apply("udiv", other)

    __truediv__, __mod__ = _operator("fdiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")

    def __neg__(self) -> Register:
        if self.base in FLOATS:
            return self.function.emit(f"fneg {self}", self.base, self.lanes)
        return self.like(0) - self

    def compare(self, predicate: str, other: Operand) -> Register:
        return self.apply(f"{'fcmp' if self.base in FLOATS else 'icmp'} {predicate}", other, "i1")

    def __lt__(self, other: Operand) -> Register:
        return self.compare("olt" if self.base in FLOATS else "slt", other)

    def __gt__(self, other: Operand) -> Register:
        return self.compare("ogt" if self.base in FLOATS else "sgt", other)

    def choose(self, if_true: Operand, if_false: Operand) -> Register:
        typed = if_true if isinstance(if_true, Register) else if_false
        assert isinstance(typed, Register)
        _, a, b = typed.spread(max(self.lanes, typed.lanes)).alike(if_true, if_false)
        return self.function.emit(f"select {self}, {a}, {b}", a.base, a.lanes)

    def convert(self, instruction: str, base: str) -> Register:
        text = f"{instruction} {self} to {type_name(base, self.lanes)}"
        return self.function.emit(text, base, self.lanes)

    def regrouped(self, base: str, lanes: int) -> Register:
        """The same bits, as `lanes` elements of another width."""
        if (base, lanes) == (self.base, self.lanes):
            return self
        return self.function.emit(f"bitcast {self} to {type_name(base, lanes)}", base, lanes)

    def intrinsic(self, name: str, *others: Operand) -> Register:
        operands = self.alike(*others)
        first = operands[0]
        return self.function.call(f"llvm.{name}.{first.mangled}", operands, first.base, first.lanes)

    def reduce(self, name: str) -> Register:
        """Combines the lanes of an integer vector, by `add` or `or` for example."""
        return self.function.call(f"llvm.vector.reduce.{name}.{self.mangled}", [self], self.base)

    def lane(self, number: int) -> Register:
        if self.lanes == 1:
            return self
        return self.function.emit(f"extractelement {self}, i32 {number}", self.base)

    def shuffle(self, other: Register, picks: Sequence[int]) -> Register:
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.function.emit(f"shufflevector {self}, {other}, {mask}", self.base, len(picks))

    def at(self, offset: Register | int, base: str) -> Register:
        """This pointer, moved by `offset` elements."""
        if offset == 0:
            return self
        index = offset if isinstance(offset, Register) else self.function.constant(offset)
        return self.function.emit(f"getelementptr {base}, {self}, {index}", "ptr", index.lanes)

    def load(self, base: str, lanes: int = 1) -> Register:
        return self.function.emit(f"load {type_name(base, lanes)}, {self}, align 1", base, lanes)

    def store(self, value: Register) -> None:
        self.function.lines.append(f"store {value}, {self}, align 1")


Operand: TypeAlias = Register | float


def product(factors: Sequence[Register | int]) -> Register | int:
    """An int if all of the factors are."""
    total: Register | int = math.prod(x for x in factors if isinstance(x, int))
    for factor in factors:
        total = factor * total if isinstance(factor, Register) else total
    return total


def digits(number: Register, sizes: Sequence[Register | int]) -> list[Register]:
    """The position of element `number` in a dense array of these sizes."""
    found = []
    for size in sizes[:0:-1]:
        found.append(number % size)
        number //= size
    return [number, *reversed(found)]


class Loop:
    counter: Register
    carried: list[Register]
    """Loop-carried values. The body assigns the next ones; after the loop they are its results."""


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[str]) -> None:
        self.module, self.name = module, name
        self.parameters = [Register(self, f"%p{n}", base) for n, base in enumerate(parameters)]
        self.lines: list[str] = []
        self._entry: list[str] = []
        self._block = "entry"

    def emit(self, text: str, base: str, lanes: int = 1) -> Register:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        return Register(self, name, base, lanes)

    def constant(self, number: float, base: str = "i64", lanes: int = 1) -> Register:
        if base == "float":
            number = struct.unpack("f", struct.pack("f", number))[0]
        if base in FLOATS:
            text = f"0x{struct.pack('>d', number).hex()}"
        elif base == "i1":
            text = "true" if number else "false"
        else:
            half = 1 << (int(base[1:]) - 1)
            text = str((int(number) + half) % (2 * half) - half)
        return Register(self, text, base).spread(lanes)

    def register(self, value: Register | int) -> Register:
        return value if isinstance(value, Register) else self.constant(value)

    def counting(self, lanes: int) -> Register:
        """The vector of the lane numbers: 0, 1, 2 and so on."""
        return Register(self, f"<{', '.join(f'i64 {n}' for n in range(lanes))}>", "i64", lanes)

    def join(self, scalars: Sequence[Register]) -> Register:
        if len(scalars) == 1:
            return scalars[0]
        vector = Register(self, "poison", scalars[0].base, len(scalars))
        for number, x in enumerate(scalars):
            vector = self.emit(f"insertelement {vector}, {x}, i32 {number}", x.base, vector.lanes)
        return vector

    def allocate(self, base: str, count: int) -> Register:
        name = f"%a{len(self._entry)}"
        self._entry.append(f"{name} = alloca [{count} x {base}], align 64")
        return Register(self, name, "ptr")

    def call(
        self, name: str, arguments: Sequence[Register], base: str = "void", lanes: int = 1
    ) -> Register:
        """Calls a function of this module, an external one, or a pointer in the register `name`."""
        result = type_name(base, lanes)
        if not name.startswith("%"):
            self.module.declare(name, result, [x.type for x in arguments])
            name = f"@{name}"
        text = f"call {result} {name}({', '.join(map(str, arguments))})"
        if base != "void":
            return self.emit(text, base, lanes)
        self.lines.append(text)
        return Register(self, "", base)

    def call_shared(self, key: Hashable, write: Callable[[Function], None], *xs: Register) -> None:
        """Calls the module's helper function for `key`. `write` emits its body on the first use."""
        names = self.module.shared
        if key not in names:
            names[key] = f"{type(key).__name__.lower()}{len(names)}"
            write(self.module.function(names[key], [x.base for x in xs]))
        self.call(names[key], xs)

    def _start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self._block = label

    @contextlib.contextmanager
    def when(self, condition: Register | None) -> Iterator[None]:
        """Runs the body only if `condition` holds. With None it always runs, and has no branch."""
        if condition is None:
            yield
            return
        label = f"b{len(self.lines)}"
        self.lines.append(f"br {condition}, label %{label}, label %{label}.end")
        self._start_block(label)
        yield
        self.lines.append(f"br label %{label}.end")
        self._start_block(f"{label}.end")

    @contextlib.contextmanager
    def loop(
        self,
        start: Register | int,
        stop: Register | int | Callable[[], Register],
        step: int = 1,
        carried: Sequence[Register] = (),
    ) -> Iterator[Loop]:
        """A do-while loop, whose body always runs once. A callable `stop` emits the condition."""
        loop = Loop()
        loop.counter, loop.carried = self.register(start), list(carried)
        if isinstance(start, int) and isinstance(stop, int) and start + step >= stop:
            yield loop
            return
        label, before, initial = f"b{len(self.lines)}", self._block, [loop.counter, *carried]
        self.lines.append(f"br label %{label}")
        self._start_block(label)
        first = len(self.lines)
        counter, *loop.carried = [
            self.emit(f"phi {x.type} [{x.name}, %{before}]", x.base, x.lanes) for x in initial
        ]
        loop.counter = counter
        yield loop
        following = counter.apply("add nsw", step)
        again = stop() if callable(stop) else following < stop
        for line, value in enumerate([following, *loop.carried], first):
            self.lines[line] += f", [{value.name}, %{self._block}]"
        self.lines.append(f"br {again}, label %{label}, label %{label}.end")
        self._start_block(f"{label}.end")

    def __str__(self) -> str:
        head = f"define void @{self.name}({', '.join(map(str, self.parameters))}) #0 {{\nentry:"
        return "\n".join([head, *self._entry, *self.lines, "ret void\n}"])


class Module:
    """Its functions come out in units, which are compiled apart and may call earlier ones."""

    def __init__(self, vector_bytes: int) -> None:
        self._functions: dict[str, Function] = {}
        self.shared: dict[Hashable, str] = {}
        self._declarations: dict[str, str] = {}
        self._vector_bits = vector_bytes * 8

    def function(self, name: str, parameters: Sequence[str]) -> Function:
        self._functions[name] = function = Function(self, name, parameters)
        return function

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        if name not in self._functions and name not in self._declarations:
            bind = "" if name.startswith("llvm.") else " nonlazybind"
            self._declarations[name] = f"declare {result} @{name}({', '.join(parameters)}){bind}"

    @property
    def line_count(self) -> int:
        return sum(len(function.lines) for function in self._functions.values())

    def take_unit(self) -> str:
        """The text of the functions since the last unit, which must all be finished."""
        text, self._functions, self._declarations = str(self), {}, {}
        return text

    def __str__(self) -> str:
        widths = (f'"{x}-vector-width"="{self._vector_bits}"' for x in ("prefer", "min-legal"))
        # Stack probes make a frame that overflows the stack fault, and not skip the guard page.
        probes = '"probe-stack"="inline-asm"'
        attributes = f"attributes #0 = {{ nounwind {probes} {' '.join(widths)} }}"
        functions = *self._declarations.values(), *map(str, self._functions.values())
        return "\n".join([*functions, attributes, _CALLS_BY_ADDRESS])
