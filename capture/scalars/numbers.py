"""Symbolic Python numbers: what `.item()` gives, and what optimizers see as hyperparameters.

They subclass torch's symbolic types because only those pass through its C++ as scalar arguments.
"""

from __future__ import annotations

import functools
import numbers
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...ir import ops
from ...ir.errors import CaptureError
from ...ir.program.origins import Found, NumberOrigin, Seed, is_a
from ...ir.types import BOOL, FLOAT64, INT64, is_complex, is_float
from ...ir.value import Value, elementwise
from ..context import active, outside_scope
from ..frames import user_source
from ..recording.host_values import no_value
from ..recording.recorder import Recorder
from .math_functions import FUNCTIONS, TESTS

SYMBOLIC = (torch.SymFloat, torch.SymInt, torch.SymBool)
_RELATIONS = "eq", "ne", "lt", "le", "gt", "ge"
set_class = vars(object)["__class__"].__set__


class Number:
    """A 0-d float64, int64 or bool value. Its methods are the protocol of torch's SymNode."""

    is_numpy = False
    """Whether eager has one of NumPy's scalars here."""

    def __init__(self, value: Value, recorder: Recorder, capture_id: int) -> None:
        if is_complex(value.dtype):
            raise CaptureError(
                "a complex .item() cannot be captured. Keep the value as a tensor.", user_source()
            )
        self.kind: type = bool if value.dtype == BOOL else float if is_float(value.dtype) else int
        self.value = ops.cast(value, np.dtype(self.kind))
        self.recorder, self.capture_id = recorder, capture_id

    def like(self, value: Value) -> Number:
        if active.recorder is not self.recorder:
            raise outside_scope(self.value.source)
        return Number(value, self.recorder, self.capture_id)

    def symbolic(self) -> Any:
        """The object that user code gets."""
        symbolic = _CLASSES[self.kind](self)
        self.recorder.symbolics.append(weakref.ref(symbolic))
        return symbolic

    @property
    def python_type(self) -> type:
        return self.value.dtype.type if self.is_numpy else self.kind

    def concrete(self, *_: object) -> Any:
        """A plain number, at the cost of a guard. Raises if it depends on tensor data."""
        if active.recorder is not self.recorder:
            raise no_value(self.capture_id, self.value.source)
        return self.recorder.concrete(self.value, self.capture_id)

    def for_comparison(self) -> Any:
        """The result of a comparison: a plain, guarded bool if the host knows it, else symbolic."""
        return self.concrete() if self.has_hint() else self.symbolic()

    def compare(self, relation: str, number: Any) -> Any:
        """With a plain number. A float's answer is kept, since it is guarded the first time."""
        answers = self.recorder.host_values.answers
        question = self.value, relation, number
        if question in answers and active.recorder is self.recorder:
            return answers[question]
        result = getattr(self, relation)(self.wrap(number))
        answer = result.for_comparison()
        if self.is_float() and result.has_hint():
            answers[question] = answer
        return answer

    def fits_in_shape(self) -> bool:
        return False

    def function(self, name: str, build: Callable[..., Value], *others: Number) -> Number:
        """Applies `math`'s function `name`, which `build` expresses in the IR."""
        return self.combine(build, *others, to_float=True)

    def combine(
        self, build: Callable[..., Value], *others: Number, to_float: bool = False
    ) -> Number:
        operands = [self.value, *(other.value for other in others)]
        floating = to_float or any(x.dtype == FLOAT64 for x in operands)
        return self.like(build(*(ops.cast(x, FLOAT64 if floating else INT64) for x in operands)))

    def wrap(self, number: float) -> Number:
        return self.like(ops.constant(number))

    def is_float(self) -> bool:
        return self.kind is float

    def is_int(self) -> bool:
        return self.kind is int

    def is_bool(self) -> bool:
        return self.kind is bool

    def has_hint(self) -> bool:
        return self.recorder.host_values.peek(self.value) is not None

    def _unknown(self, *_: object) -> bool:
        return False

    def either_way(self, general: bool) -> bool:
        """Answers a branch in PyTorch whose `general` side is right for all values, if slower."""
        return self.concrete() if self.has_hint() else general

    def guard_or_false(self, *_: object) -> bool:
        return self.either_way(False)

    def guard_or_true(self, *_: object) -> bool:
        return self.either_way(True)

    def maybe_as_int(self) -> None:
        return None

    def clone(self) -> Number:
        return self

    def truth(self) -> Number:
        return self.combine(lambda x: ops.ne(x, 0))

    def sym_not(self) -> Number:
        return self.like(~self.value)

    def sym_and(self, other: Number) -> Number:
        return self.like(self.value & other.value)

    def sym_or(self, other: Number) -> Number:
        return self.like(self.value | other.value)

    def __repr__(self) -> str:
        return f"CapturedNumber({self.capture_id})"

    wrap_int = wrap_float = wrap_bool = wrap
    guard_int = guard_float = guard_bool = guard_size_oblivious = expect_true = concrete
    int_ = bool_ = concrete
    is_nested_int = is_constant = statically_known_true = _unknown
    str = _graph_repr = __repr__


def _node_method(build: Callable[..., Value], to_float: bool = False) -> Callable[..., Number]:
    return lambda self, *others: self.combine(build, *others, to_float=to_float)


def _whole(rounding: Callable[[Value], Value]) -> Callable[..., Number]:
    return _node_method(lambda x: ops.cast(rounding(x), INT64) if x.dtype == FLOAT64 else x)


def _power(base: Number, exponent: Number) -> Number:
    if base.is_float() or exponent.is_float():
        return base.combine(ops.power, exponent)
    count = exponent.concrete()  # Its sign decides the result's type.
    if count < 0:
        return base.combine(ops.power, exponent, to_float=True)
    result = base.wrap(1)
    for digit in f"{count:b}":
        result = result.combine(ops.mul, result)
        result = result.combine(ops.mul, base) if digit == "1" else result
    return result


def _bitwise(op: str) -> Callable[..., Number]:
    def method(a: Number, b: Number) -> Number:
        if a.is_bool() and b.is_bool():
            return a.like(elementwise(op, a.value, b.value))
        if a.is_float() or b.is_float():
            raise TypeError(f"unsupported operand type for bitwise {op}: 'float'")
        return a.combine(lambda x, y: elementwise(op, x, y), b)

    return method


_ARITHMETIC = {
    "add": _node_method(ops.add),
    "sub": _node_method(ops.sub),
    "mul": _node_method(ops.mul),
    "truediv": _node_method(ops.div, to_float=True),
    "floordiv": _node_method(ops.floor_divide),
    "mod": _node_method(ops.floor_remainder),
    "pow": _power,
    **{f"bitwise_{op}": _bitwise(op) for op in ("and", "or", "xor")},
}
_COMPARISONS = {
    "eq": _node_method(ops.eq),
    "ne": _node_method(ops.ne),
    "lt": _node_method(ops.lt),
    "le": _node_method(ops.le),
    "gt": _node_method(lambda a, b: ops.lt(b, a)),
    "ge": _node_method(lambda a, b: ops.le(b, a)),
    # Python's max and min keep the first argument unless the second beats it, as NaN never does.
    "sym_max": _node_method(lambda a, b: ops.select(b > a, b, a)),
    "sym_min": _node_method(lambda a, b: ops.select(b < a, b, a)),
}
_UNARY = {
    "neg": _node_method(ops.neg),
    "abs": _node_method(ops.absolute),
    "floor": _whole(ops.floor),
    "ceil": _whole(ops.ceil),
    "trunc": _whole(ops.trunc),
    "round": _whole(ops.round_even),
    "sym_float": _node_method(lambda x: x, to_float=True),
}
for _name, _method in (_ARITHMETIC | _COMPARISONS | _UNARY).items():
    setattr(Number, _name, _method)


def as_number(operand: object, like: Number) -> Number | None:
    if isinstance(operand, SYMBOLIC):
        return number_of(operand)
    if isinstance(operand, numbers.Integral):
        return like.wrap(operand if isinstance(operand, bool) else int(operand))
    return like.wrap(float(operand)) if isinstance(operand, numbers.Real) else None


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def recorded(self: Arithmetic, operand: object) -> Any:
        if name in _RELATIONS and type(self.node) is Number and type(operand) in (int, float):
            return self.node.compare(name, operand)
        other = as_number(operand, self.node)
        if other is None:
            return NotImplemented
        result = getattr(other, name)(self.node) if reflected else getattr(self.node, name)(other)
        if result.is_bool():
            return result.for_comparison()
        return _as_numpy(result.symbolic(), _is_numpy(self) or _is_numpy(operand))

    return recorded


def _is_numpy(value: Any) -> bool:
    number = number_of(value)
    return isinstance(value, np.generic) if number is None else number.is_numpy


def _as_numpy(symbolic: Any, is_numpy: bool = True) -> Any:
    if is_numpy and (number := number_of(symbolic)) is not None and not number.fits_in_shape():
        number.is_numpy = True
    return symbolic


def unary_operator(name: str) -> Callable[[Arithmetic], Any]:
    keeps_type = name in ("neg", "abs")
    return lambda self: _as_numpy(
        getattr(self.node, name)().symbolic(), keeps_type and _is_numpy(self)
    )


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "absolute": abs,
}


class Arithmetic:
    """Python's operators for a symbolic number. Each records its operation on `node`."""

    node: Any

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__
        plain = [x.item() if isinstance(x, np.generic) else x for x in operands]
        if method == "__call__" and not options and all(as_number(x, self.node) for x in plain):
            if name in _UFUNCS:
                return _as_numpy(_UFUNCS[name](*plain))
            if name in ("maximum", "minimum"):
                pair: list[Any] = [as_number(x, self.node) for x in plain]
                return _as_numpy(pair[0].combine(getattr(ops, name), pair[1]).symbolic())
            if 1 in FUNCTIONS.get(name, ()):
                return _as_numpy(self.node.function(name, FUNCTIONS[name][1]).symbolic())
            if name in TESTS:
                return self.node.combine(TESTS[name], to_float=True).for_comparison()
        concrete = (x.node.concrete() if number_of(x) else x for x in operands)
        return getattr(ufunc, method)(*concrete, **options)

    def __divmod__(self: Any, other: object) -> Any:
        return self // other, self % other

    def __pos__(self) -> Any:
        return self

    def __round__(self, ndigits: Any = None) -> Any:
        if ndigits is None:
            return self.node.round().symbolic()
        if not self.node.is_float():
            return self if ndigits >= 0 else round(self / 10**-ndigits) * 10**-ndigits
        scale = 10.0**ndigits
        return self.node.combine(lambda x: ops.round_even(x * scale) / scale).symbolic()

    def __bool__(self) -> bool:
        return self.node.truth().concrete()

    def __float__(self) -> float:
        return float(self.node.concrete())

    def __int__(self) -> int:
        return int(self.node.trunc().concrete())

    def __hash__(self) -> int:
        return hash(self.node.concrete())

    def __format__(self, spec: str) -> str:
        return format(self.node.concrete(), spec)

    def __str__(self) -> str:
        return str(self.node.concrete())

    def __repr__(self) -> str:
        return repr(self.node.concrete() if self.node.recorder.shows_values else self.node)

    def __deepcopy__(self, memo: object) -> Any:
        return self


for _name in _ARITHMETIC:
    _magic = _name.removeprefix("bitwise_")
    setattr(Arithmetic, f"__{_magic}__", _operator(_name))
    setattr(Arithmetic, f"__r{_magic}__", _operator(_name, reflected=True))
for _name in _COMPARISONS:
    setattr(Arithmetic, f"__{_name}__", _operator(_name))
for _name in ("neg", "abs", "floor", "ceil", "trunc"):
    setattr(Arithmetic, f"__{_name}__", unary_operator(_name))

_CLASSES = {
    kind: type(f"Captured{kind.__name__.title()}", (Arithmetic, base), {})
    for kind, base in zip((float, int, bool), SYMBOLIC, strict=True)
}


_KEEP_VALUES_APART = ("input", "add", "sub", "mul", "neg")


class NumberInputs:
    """The Python numbers that each call passes to the graph, such as a learning rate."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._origins: dict[Value, NumberOrigin] = {}

    def add(self, origin: NumberOrigin, current: float) -> Number:
        """A new input. The host knows its `current` value, so Python may branch on it."""
        recorder, placeholder = self._recorder, ops.placeholder(origin.dtype)
        self._origins[placeholder] = origin
        recorder.host_values.offer(placeholder, ops.constant(current, origin.dtype).attrs["data"])
        if isinstance(origin, Found):
            recorder.host_values.from_python_state[placeholder] = origin.label
        return Number(placeholder, recorder, next(recorder.ids))

    def current(self, placeholder: Value) -> Any:
        return (
            self._recorder.host_values.peek(placeholder) if placeholder in self._origins else None
        )

    def fixed_ints(self) -> dict[str, int]:
        """By label, the ints in slots of which a capture serves only one value."""
        pending, seen = [*self._recorder.host_values.fixed_ints], set()
        while pending:
            # Not through a remainder or a quotient, which many values share.
            if (value := pending.pop()) not in seen and value.op in _KEEP_VALUES_APART:
                seen.add(value)
                pending += value.operands
        origins = ((x, origin) for x, origin in self._origins.items() if x in seen)
        return {y.label: int(self.current(x)) for x, y in origins if isinstance(y, Found)}

    def origins(self) -> dict[Value, NumberOrigin]:
        """Where a call finds each input, the random seed included, in the order of first use."""
        seed = self._recorder.randomness.seed
        origins = self._origins if seed is None else {**self._origins, seed: Seed()}
        return dict(sorted(origins.items(), key=lambda item: item[0].serial))


def _refuse_op(cls: type, *_: Any, **__: Any) -> Any:
    raise outside_scope()


@functools.cache
def _expired(cls: type) -> type:
    return type(cls.__name__, (cls,), {"__torch_function__": classmethod(_refuse_op)})


def expire(symbolic: Any) -> None:
    """Makes torch refuse the number after its capture. Its kernels would silently read a NaN."""
    cls: Any = type(symbolic)
    set_class(symbolic, _expired(cls))


def number_of(value: Any) -> Number | None:
    return value.node if is_a(value, SYMBOLIC) and isinstance(value.node, Number) else None


def own_number(symbolic: Any, recorder: Recorder) -> Number:
    """The Number behind `symbolic`, which must belong to this capture."""
    number = number_of(symbolic)
    if number is None or number.recorder is not recorder:
        raise outside_scope()
    return number


def for_shape(value: Any) -> Any:
    """Makes a symbolic number plain, for use as a size or an axis, unless it is a named size."""
    number = number_of(value)
    return value if number is None or number.fits_in_shape() else number.concrete()
