"""Triton has no complex type. A complex element becomes two real ones, side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from ...ir.registry import OPS
from ...ir.types import BOOL, is_complex, real_dtype
from ...ir.value import Value
from ..fusion.closing import expressions
from ..fusion.expr import Access, Expr, Rewriter, literal, make
from ..fusion.kernels import Loops, Product

KernelT = TypeVar("KernelT", Loops, Product)
_ELEMENTWISE = frozenset(("complex", "real", "imag", "abs", "cast", "select"))
_ELEMENTWISE |= {"neg", "add", "sub", "mul", "eq", "ne"}


def lacks_real_form(node: Value) -> bool:
    if not any(is_complex(x.dtype) for x in (node, *node.operands)):
        return False
    if OPS[node.op].elementwise:
        return node.op not in _ELEMENTWISE
    if node.op in ("reduce", "scatter"):
        return node.attrs.get("kind", node.attrs.get("combine")) not in ("sum", "add", "set")
    return node.op == "scan"


class _Splitter(Rewriter):
    """Each complex expression becomes `complex(real part, imaginary part)`."""

    def _rebuilt(self, old: Expr, args: Sequence[Expr]) -> Expr:
        new = super()._rebuilt(old, args)
        if not any(is_complex(x.dtype) for x in (old, *args)) or new.op == "complex":
            return new
        dtype = real_dtype(old.dtype)
        parts = [x.args if is_complex(x.dtype) else (x, x) for x in args]

        def op(name: str, *operands: Expr) -> Expr:
            return make(name, dtype, operands, old.attr)

        match old.op:
            case "real" | "imag":
                return parts[0][old.op == "imag"]
            case "abs":
                return op("hypot", *parts[0])
            case "eq" | "ne":
                both = tuple(op(old.op, *pair) for pair in zip(*parts, strict=True))
                return make("and" if old.op == "eq" else "or", BOOL, both)
            case "literal":
                pair = [literal(old.number.real, dtype), literal(old.number.imag, dtype)]
            case "load":
                buffer, offset, guards = new.attr
                pair = [
                    make("load", dtype, attr=Access(buffer, offset * 2 + i, guards)) for i in (0, 1)
                ]
            case "cast" if not is_complex(args[0].dtype):
                pair = [op("cast", args[0]), literal(0, dtype)]
            case "mul":
                (a, b), (c, d) = parts
                pair = [
                    op("sub", op("mul", a, c), op("mul", b, d)),
                    op("add", op("mul", a, d), op("mul", b, c)),
                ]
            case _:
                pair = [op(old.op, *operands) for operands in zip(*parts, strict=True)]
        return make("complex", old.dtype, tuple(pair))


def on_real_numbers(kernel: KernelT) -> KernelT:
    dtypes = [x.dtype for x in kernel.parameters] + [x.dtype for x in expressions(kernel.stores)]
    if not any(map(is_complex, dtypes)):
        return kernel
    splitter, stores = _Splitter({}), []
    for store in kernel.stores:
        offset, value = splitter.index(store.offset), splitter.expr(store.value)
        if is_complex(value.dtype):
            stores += [store._replace(offset=offset * 2 + i, value=value.args[i]) for i in (0, 1)]
        else:
            stores.append(store._replace(offset=offset, value=value))
    parameters = tuple(x._replace(dtype=real_dtype(x.dtype)) for x in kernel.parameters)
    return kernel._replace(parameters=parameters, stores=tuple(stores))
