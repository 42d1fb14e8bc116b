"""Kernels as text."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from ...ir.types import short_name
from .expr import Bound, Expr, roots_of, walk
from .index import Axis, of
from .kernels import HostCall, Kernel, Library, Nested, Product


def format_kernel(kernel: Kernel) -> str:
    parameters = ", ".join(f"p{n}: {short_name(x.dtype)}" for n, x in enumerate(kernel.parameters))
    if isinstance(kernel, HostCall):
        return f"({parameters}):\n# {kernel.executor} runs {kernel.target}"
    if isinstance(kernel, Nested):
        lines = [f"({parameters}): {kernel.node.op}"]
        for name, plan in zip(kernel.graph_names, kernel.plans, strict=True):
            lines += [textwrap.indent(name + format_kernel(x.kernel), "  ") for x in plan.steps]
        return "\n".join(lines)
    if isinstance(kernel, Library):
        return f"({parameters}): {kernel.node.op}"
    if isinstance(kernel, Product):
        lines = [f"({parameters}) for {_axes((kernel.batch, kernel.rows, kernel.columns))}:"]
        term = " * ".join(map(_nested, kernel.elements))
        unless = " unless it is padding" * kernel.skips_padding
        lines.append(f"  product = sum({term}{unless} for {_axes(kernel.depth_axes)})")
    else:
        lines = [f"({parameters}) for {_axes(kernel.outer + kernel.inner) or 'once'}:"]
    names: dict[Expr, str] = {}
    exprs = walk([*(x.value for x in kernel.extents), *roots_of(kernel.stores)])
    for x in exprs:
        if x.op in ("literal", "product"):
            names[x] = str(x.number) if x.op == "literal" else x.op
        else:
            names[x] = f"v{len(lines)}"
            lines.append(f"  {names[x]} = {_formula(x, names)}")
    for axis, unit, size, value in kernel.extents:
        part = of(axis) // unit % size
        lines.append(f"  stop unless {part} < {names[value]}")
    for buffer, offset, value, combine, guards in kernel.stores:
        lines.append(f"  p{buffer}[{offset}] {combine or ''}= {names[value]}{_conditions(guards)}")
    text = "\n".join(lines)
    for x in sorted(exprs, key=lambda x: -x.serial) if "pick" in text else ():
        text = text.replace(f"pick{x.serial}", f"clamp({names[x]})")
    return text


def _nested(x: Expr) -> str:
    return str(x.number) if x.op == "literal" else _formula(x, {y: _nested(y) for y in x.args})


def _axes(axes: Iterable[Axis]) -> str:
    return ", ".join(f"{axis.name} < {axis.size}" for axis in axes if axis.size > 1)


def _conditions(guards: Sequence[Bound]) -> str:
    return " if " * bool(guards) + " and ".join(f"0 <= {at} < {size}" for at, size in guards)


def _formula(x: Expr, names: dict[Expr, str]) -> str:
    if x.op == "load":
        return f"p{x.attr.buffer}[{x.attr.offset}]{_conditions(x.attr.guards)}"
    if x.op in ("index", "within"):
        return str(x.attr) if x.op == "index" else f"0 <= {x.attr.position} < {x.attr.size}"
    name = short_name(x.dtype) if x.op == "cast" else x.attr if x.op == "reduce" else x.op
    return f"{name}({', '.join(names[arg] for arg in x.args)})"
