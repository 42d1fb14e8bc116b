"""What `x.shape[0]` is for a named dimension, to Python and to PyTorch's C++."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...ir import ops
from ...ir.ops.strided import Geometry
from ...ir.sizes import Symbolic, example_of
from ...ir.sizes.expressions import as_size, assuming, compute, dims_in, is_unwieldy, typical
from ...ir.sizes.facts import Facts
from ...ir.value import Value
from .. import internals
from ..context import outside_scope
from ..recording.recorder import Recorder
from .numbers import SYMBOLIC, Arithmetic, Number, set_class, unary_operator


@dataclass(eq=False)
class SizeContext:
    """What all the symbolic sizes of one capture share."""

    recorder: Recorder
    facts: Facts
    is_declared: bool = True
    """False if the sizes have named themselves. They must then do all that plain ints would."""
    wants_shape_only: bool = False
    """Set while a kernel runs only for its result's shape, so that its fast paths gain nothing."""

    def for_torch(self, expression: Any) -> Any:
        return SizeNumber(expression, self).symbolic()


class SizeNumber(Number):
    """A number that is computed from sizes alone. Branching on it constrains those sizes."""

    def __init__(self, expression: Any, context: SizeContext) -> None:
        self.expression, self._context = expression, context
        self.kind = type(example_of(expression))
        self.recorder, self.capture_id = context.recorder, 0

    @property
    def value(self) -> Value:  # type: ignore[override]
        return ops.constant(self.expression)

    @property
    def facts(self) -> Facts:
        if assuming.facts is not self._context.facts or self.recorder.completed:
            raise outside_scope()
        return self._context.facts

    @property
    def is_declared(self) -> bool:
        return self._context.is_declared

    def wrap(self, number: Any) -> SizeNumber:
        return SizeNumber(number, self._context)

    def symbolic(self) -> Any:
        return self.expression if self.is_constant() else _CLASSES[self.kind](self)

    def concrete(self, *_: object) -> Any:
        if isinstance(self.expression, Symbolic) and self.facts:
            return self.expression.fixed()
        return self.expression

    def for_comparison(self) -> Any:
        frame: Any = sys._getframe(2)
        is_lazy = internals.reasons_about_sizes(frame.f_globals.get("__name__", ""))
        return self.symbolic() if is_lazy else self.concrete()

    def fits_in_shape(self) -> bool:
        return self.is_int()

    def function(self, name: str, build: Callable[..., Value], *others: Number) -> Number:
        if not all(isinstance(x, SizeNumber) for x in others):
            return super().function(name, build, *others)
        args = [compute("float", x.expression) for x in (self, *others)]  # type: ignore[attr-defined]
        return self.wrap(compute(name, *args))

    def has_hint(self) -> bool:
        return False  # Then PyTorch calls `is_contiguous` here, instead of comparing sizes with 1.

    def is_constant(self, *_: object) -> bool:
        return not isinstance(self.expression, Symbolic)

    def is_symbolic(self) -> bool:
        return not self.is_constant()

    def maybe_as_int(self) -> Any:
        return self.expression if type(self.expression) is int else None

    def truth(self) -> Number:
        return self if self.is_bool() else self.wrap(compute("ne", self.expression, 0))

    def either_way(self, general: bool) -> bool:
        if (known := self.facts.known(self.expression)) is not None:
            return known
        is_cheap = self._context.wants_shape_only or typical(self.expression) == general
        return general if is_cheap else self.concrete()

    def statically_known_true(self, *_: object) -> bool:
        return bool(self.facts.known(self.expression))

    def sym_ite(self, if_true: Number, if_false: Number) -> Number:
        return if_true if self.concrete() else if_false

    def sym_sum(self, numbers: Sequence[Any]) -> Number:
        return functools.reduce(lambda a, b: a.add(b), numbers)

    def __repr__(self) -> str:
        return str(self.expression)

    def __getattr__(self, name: str) -> Any:
        return internals.size_node_attribute(self, name)

    wrap_int = wrap_float = wrap_bool = wrap
    guard_int = guard_float = guard_bool = guard_size_oblivious = expect_true = concrete
    int_ = bool_ = concrete
    str = _graph_repr = __repr__


def _computing(method: str, op: str, mirrored: bool = False) -> Callable[..., Number]:
    def apply(self: SizeNumber, *others: Any) -> Number:
        numbers = [*others, self] if mirrored else [self, *others]
        is_logic = op in ("and", "or", "not")
        if not all(type(x) is SizeNumber and (x.is_bool() or not is_logic) for x in numbers):
            return getattr(Number, method)(self, *others)
        args = [x.concrete() if x.is_bool() and not is_logic else x.expression for x in numbers]
        if op in ("min", "max"):
            return self.wrap(_manageable(self.facts.extreme(op, *args)))
        if op in ("truediv", "floordiv", "mod") and not self.is_declared:
            self.facts.decide(compute("ne", args[1], 0))  # Python raises even for an unused result.
        result = compute(op, *args)
        return self.wrap(_manageable(result) if op in ("truediv", "floordiv", "mod") else result)

    return apply


def _manageable(number: Any) -> Any:
    """Fixes the dimensions of a number that has grown too long to reason about."""
    if not is_unwieldy(number):
        return number
    for dim in sorted(dims_in(number), key=str):
        as_size(dim).fixed()
    return number.example


_SAME_NAME = "add sub mul truediv floordiv mod pow neg abs floor ceil trunc round eq ne lt le"
for _method, _op in {
    **{name: name for name in _SAME_NAME.split()},
    **{f"sym_{name}": name for name in ("min", "max", "and", "or", "not", "float")},
    **{f"bitwise_{name}": name for name in ("and", "or")},
}.items():
    setattr(SizeNumber, _method, _computing(_method, _op))
for _method, _op in (("gt", "lt"), ("ge", "le")):
    setattr(SizeNumber, _method, _computing(_method, _op, mirrored=True))


def _is_contiguous(view: Geometry, order: Sequence[int]) -> bool:
    moving = view.moving_axes()
    return 0 in view.shape or (view.is_dense() and moving == [x for x in order if x in moving])


def _channels_last(view: Geometry, ndim: int) -> bool:
    return len(view.shape) == ndim and _is_contiguous(view, (0, *range(2, ndim), 1))


def _like_channels_last(view: Geometry, ndim: int) -> bool:
    if len(view.shape) != ndim:
        return False
    strides = [typical(view.strides[axis]) for axis in (0, *range(2, ndim), 1)]
    is_ordered = strides == sorted(strides, reverse=True) and strides[-1] > 0
    return is_ordered and not _is_contiguous(view, range(ndim))


def _about_layout(question: Callable[[Geometry], bool]) -> Callable[..., Number]:
    """A SymNode method that assumes large sizes. `TensorMemory.note_copy` covers a size of 1."""

    def answer(self: SizeNumber, sizes: Sequence[Any], strides: Sequence[Any]) -> Number:
        shape, steps = (tuple(x.expression for x in numbers) for numbers in (sizes, strides))
        return self.wrap(question(Geometry(shape, steps)))

    return answer


for _method, _question in {
    "is_contiguous": lambda view: _is_contiguous(view, range(len(view.shape))),
    "is_channels_last_contiguous_2d": lambda view: _channels_last(view, 4),
    "is_channels_last_contiguous_3d": lambda view: _channels_last(view, 5),
    "is_channels_last_strides_2d": lambda view: _like_channels_last(view, 4),
    "is_channels_last_strides_3d": lambda view: _like_channels_last(view, 5),
    "is_non_overlapping_and_dense": Geometry.is_dense,
}.items():
    setattr(SizeNumber, _method, _about_layout(_question))


class _SizeArithmetic(Arithmetic):
    def __init__(self, node: SizeNumber) -> None:
        self.node = node
        node.recorder.symbolics.append(weakref.ref(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x.shape[0], int)` takes the branch that it takes in eager."""
        if internals.reasons_about_sizes(sys._getframe(1).f_globals.get("__name__", "")):
            return type(self)
        return self.node.kind

    __sym_float__, __sym_not__ = unary_operator("sym_float"), unary_operator("sym_not")

    def __sym_ite__(self, if_true: Any, if_false: Any) -> Any:
        return if_true if self else if_false

    def __lshift__(self: Any, count: int) -> Any:
        return self * 2**count

    def __rshift__(self: Any, count: int) -> Any:
        return self // 2**count

    def __rlshift__(self: Any, number: int) -> Any:
        return number * 2**self

    def __rrshift__(self: Any, number: int) -> Any:
        return number // 2**self


# Copied and not inherited: an object can only change to a class with the same chain of bases.
_METHODS = {
    name: member
    for name, member in (vars(Arithmetic) | vars(_SizeArithmetic)).items()
    if name not in ("__dict__", "__weakref__")
}
_CLASSES = {
    kind: type(f"Size{kind.__name__.title()}", (base,), _METHODS)
    for kind, base in zip((float, int, bool), SYMBOLIC, strict=True)
}


def adopting_sizes(cls: type, name: str) -> Callable[..., None]:
    """An `__init__` for SymInt and its like, which switches a named size to our class."""
    original = getattr(cls, name)

    def initialize(symbolic: Any, node: Any) -> None:
        if type(node) is SizeNumber:
            set_class(symbolic, _CLASSES[node.kind])
            _SizeArithmetic.__init__(symbolic, node)
        else:
            original(symbolic, node)

    return initialize


def size_of(value: Any) -> Any:
    """The expression behind a symbolic size, or None."""
    is_size = isinstance(value, SYMBOLIC) and type(value.node) is SizeNumber
    return value.node.expression if is_size else None


def as_sizes(value: Any) -> Any:
    """Unwraps symbolic sizes, also in a list, into the IR's expressions, which fit in a shape."""
    if isinstance(value, list):
        return list(map(as_sizes, value))
    return value if (size := size_of(value)) is None else size
