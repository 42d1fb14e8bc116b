"""SSA values. A value is the op that defines it, so building one needs no builder object."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from .errors import InvalidGraphError
from .registry import OPS, define
from .sizes.expressions import Symbolic, assuming
from .source import Source, origin
from .traits import DEFERRED
from .types import Array, DType, Shape, TensorType, is_integer

Scalar: TypeAlias = bool | int | float | complex
_serials = itertools.count()


def _operator(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: elementwise(op, self, other)


def _reflected(op: str) -> Callable[[Value, Operand], Value]:
    return lambda self, other: elementwise(op, other, self)


class Value:
    """An immutable op application. `==` is identity; the other operators build ops."""

    __slots__ = ("attrs", "op", "operands", "parts", "serial", "source", "type")

    def __init__(
        self,
        op: str,
        operands: tuple[Value, ...],
        attrs: dict[str, Any],
        type: TensorType,
        parts: tuple[TensorType, ...] = (),
        source: Source | None = None,
    ) -> None:
        self.op, self.operands, self.attrs, self.type = op, operands, attrs, type
        # The result types of an op that has several. Only `result` may use such a value.
        self.parts = parts
        self.source = source
        # Operands are older than their users, so sorting by serial gives a valid order.
        self.serial = next(_serials)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> int:
        return self.type.size

    def with_operands(self, operands: tuple[Value, ...]) -> Value:
        """The same op on other operands of the same types."""
        return Value(self.op, operands, self.attrs, self.type, self.parts, self.source)

    def __repr__(self) -> str:
        return f"<{self.op}: {self.type}>"

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth value; use ops.select, or test `is None`")

    def __neg__(self) -> Value:
        return elementwise("neg", self)

    def __invert__(self) -> Value:
        return elementwise("not", self)

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __lt__, __gt__ = _operator("lt"), _reflected("lt")
    __le__, __ge__ = _operator("le"), _reflected("le")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")


Operand: TypeAlias = Value | Scalar


def _infer(op: str, types: list[TensorType], attrs: dict[str, Any]) -> Any:
    try:
        return OPS[op].infer(*types, **attrs)
    except InvalidGraphError:
        if assuming.facts is None:
            raise
    # Two named sizes may be equal although they are spelled differently.
    with assuming.facts.deciding_equality():
        return OPS[op].infer(*types, **attrs)


def apply(op: str, /, *operands: Value, **attrs: Any) -> Value:
    """Builds one op, checking its operands."""
    try:
        inferred = _infer(op, [operand.type for operand in operands], attrs)
    except InvalidGraphError as error:
        types = ", ".join(str(operand.type) for operand in operands)
        raise InvalidGraphError(f"{op}({types}) {attrs or ''}: {error}", origin.source) from None
    if isinstance(inferred, list):
        return Value(op, operands, attrs, inferred[0], tuple(inferred), origin.source)
    return Value(op, operands, attrs, inferred, (), origin.source)


def results(value: Value) -> tuple[Value, ...]:
    """The results of an op that has several."""
    return tuple(
        Value("result", (value,), {"index": index}, part, (), value.source)
        for index, part in enumerate(value.parts)
    )


def constant(data: Scalar | Array | Sequence[Any], dtype: DType | None = None) -> Value:
    """Out-of-range integers wrap and out-of-range floats become infinite, as in a cast."""
    if isinstance(data, Symbolic):
        return apply("size", number=data, dtype=dtype or np.dtype(type(data.example)))
    array = np.array(data)
    if dtype is not None and array.dtype != dtype:
        if array.dtype == object and not is_integer(dtype):
            array = array.astype(float)  # An int too wide for 64 bits.
        with np.errstate(all="ignore"):
            array = array.astype(dtype)
    array.flags.writeable = False
    return apply("constant", data=array)


# A number that is computed from named dimensions. Binding them makes it a constant.
define(
    "size",
    lambda *, number, dtype: TensorType(dtype, ()),
    expand=lambda *, number, dtype: constant(number, dtype),
    traits=[DEFERRED],
)


def broadcast(value: Value, shape: Iterable[int]) -> Value:
    """NumPy's broadcasting: aligns the last axes and repeats those of size 1."""
    shape = tuple(shape)
    if value.shape == shape:
        return value
    if 0 < value.ndim < len(shape):
        value = apply("reshape", value, shape=(1,) * (len(shape) - value.ndim) + value.shape)
    return value if value.shape == shape else apply("broadcast", value, shape=shape)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that `shapes` broadcast to. A mismatch is left for `broadcast` to report."""
    if len(set(shapes)) == 1:
        return shapes[0]
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)[::-1]


def elementwise(op: str, *operands: Operand) -> Value:
    """Builds an elementwise op with explicit broadcasts. Numbers take the last value's type."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    shape, dtype = common_shape([value.shape for value in values]), values[-1].dtype
    return apply(
        op, *[broadcast(x if isinstance(x, Value) else constant(x, dtype), shape) for x in operands]
    )


def ancestors(roots: Iterable[Value]) -> list[Value]:
    """`roots` and all they depend on, operands before their users."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for operand in pending.pop().operands:
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=lambda value: value.serial)
