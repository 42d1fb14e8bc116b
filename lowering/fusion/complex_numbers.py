"""Complex arithmetic as real arithmetic, since no kernel language has a complex type.

`_split` holds the formulas. `rules` applies them to a graph, and `on_real_numbers` to a kernel.
`passes/complex_functions.py` has those that only graphs use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from ...ir import ops, traits
from ...ir.passes.rewrite import Rules
from ...ir.types import BOOL, is_complex, real_dtype
from ...ir.value import Value, apply
from .expr import Access, Expr, Rewriter, literal, make
from .kernels import Loops, Product

Number = TypeVar("Number", Value, Expr)

# The elementwise ops with a complex result that `_split` has a formula for.
_SPLIT_OPS = ("complex", "cast", "select", "neg", "add", "sub", "mul")
# The ops from complex operands to a real result. Each takes every operand's two parts.
_TO_REAL: dict[str, Callable[..., Expr]] = {
    "real": lambda z: z[0],
    "imag": lambda z: z[1],
    "abs": lambda z: make("hypot", z[0].dtype, z),
    "eq": lambda a, b: _compare("eq", "and", a, b),
    "ne": lambda a, b: _compare("ne", "or", a, b),
}
rules = Rules()
"""These leave the two parts apart, except where complex numbers are moved, stored or loaded."""


def _split(
    z: Number,
    operands: Sequence[Number],
    parts_of: Callable[[Number], Sequence[Number]],
    build: Callable[..., Number],
    zero: Number,
) -> Sequence[Number]:
    """The real and imaginary part of `z`. `build` makes a real op from its name and operands."""
    if z.op == "complex":
        return operands
    if z.op == "cast" and not is_complex(operands[0].dtype):
        return build("cast", operands[0]), zero
    parts = [parts_of(x) if is_complex(x.dtype) else (x, x) for x in operands]
    if z.op == "mul":
        (a, b), (c, d) = parts
        return (
            build("sub", build("mul", a, c), build("mul", b, d)),
            build("add", build("mul", a, d), build("mul", b, c)),
        )
    return [build(z.op, *side) for side in zip(*parts, strict=True)]


def _compare(op: str, join: str, a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    return make(join, BOOL, tuple(make(op, BOOL, pair) for pair in zip(a, b, strict=True)))


def lacks_real_form(node: Value) -> bool:
    """Whether it does complex arithmetic in a kernel that `on_real_numbers` cannot split."""
    if not any(is_complex(x.dtype) for x in (node, *node.operands)):
        return False
    if node.op in traits.ELEMENTWISE:
        return node.op not in _SPLIT_OPS and node.op not in _TO_REAL
    if node.op in ("reduce", "scatter"):
        return node.attrs.get("kind", node.attrs.get("combine")) not in ("sum", "add", "set")
    return node.op == "scan"


@rules("real", "imag")
def _from_parts_of_operands(node: Value) -> Value | None:
    (z,) = node.operands
    if z.op == "constant":
        return ops.constant(getattr(z.attrs["data"], node.op).copy(), node.dtype)
    return _parts(z)[node.op == "imag"] if z.op == "complex" or z.op in traits.MOVEMENT else None


@rules(*_SPLIT_OPS, "reduce", "scan")
def _computed_in_parts(z: Value) -> Value | None:
    if z.op == "complex":
        a, b = z.operands
        is_whole = (a.op, b.op) == ("real", "imag") and a.operands == b.operands
        return a.operands[0] if is_whole else None
    is_linear = z.attrs.get("kind", "sum") == "sum"
    return ops.make_complex(*_parts(z)) if is_complex(z.dtype) and is_linear else None


def _parts(z: Value) -> Sequence[Value]:
    dtype = real_dtype(z.dtype)

    def build(op: str, *args: Value) -> Value:
        return ops.cast(args[0], dtype) if op == "cast" else apply(op, *args, **z.attrs)

    zero = ops.full(z.shape, 0, dtype)
    return _split(z, z.operands, lambda x: (ops.real(x), ops.imag(x)), build, zero)


class _Splitter(Rewriter):
    """Turns each complex expression into `complex(real part, imaginary part)`."""

    def _rebuilt(self, old: Expr, args: Sequence[Expr]) -> Expr:
        new, dtype = super()._rebuilt(old, args), real_dtype(old.dtype)
        if not is_complex(old.dtype):
            is_of_complex = any(is_complex(x.dtype) for x in args)
            return _TO_REAL[old.op](*(x.args for x in args)) if is_of_complex else new

        def build(op: str, *operands: Expr) -> Expr:
            return make(op, dtype, operands, old.attr)

        pair: Sequence[Expr]
        if old.op == "literal":
            pair = literal(old.number.real, dtype), literal(old.number.imag, dtype)
        elif old.op == "load":
            buffer, offset, guards = new.attr
            pair = [
                make("load", dtype, attr=Access(buffer, offset * 2 + i, guards)) for i in (0, 1)
            ]
        else:
            pair = _split(old, args, lambda x: x.args, build, literal(0, dtype))
        return make("complex", old.dtype, tuple(pair))


def on_real_numbers(kernel: Loops | Product) -> Loops | Product:
    """The same kernel, which sees each complex element in memory as two adjacent real ones."""
    stores = []
    for store in map(_Splitter({}).store, kernel.stores):
        offset, value = store.offset, store.value
        if is_complex(value.dtype):
            stores += [store._replace(offset=offset * 2 + i, value=value.args[i]) for i in (0, 1)]
        else:
            stores.append(store)
    parameters = tuple(x._replace(dtype=real_dtype(x.dtype)) for x in kernel.parameters)
    return kernel._replace(parameters=parameters, stores=tuple(stores))
