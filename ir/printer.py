"""A graph as text that reads like a program."""

from __future__ import annotations

from typing import Any

import numpy as np

from .graph import Graph
from .types import Array, short_name
from .value import Value

_COMMENT_COLUMN = 72
_SHOWN_ELEMENTS = 6
# Attributes that the result's type already shows.
_IMPLIED = {"shape", "dtype", "type"}


def format_graph(graph: Graph) -> str:
    """Scalar constants, and broadcasts of them, are written where they are used."""
    names = {entry.value: f"%{entry.name}" for entry in graph.inputs}
    lines = ["graph("]
    lines += [f"  {entry.role} %{entry.name}: {entry.value.type}" for entry in graph.inputs]
    lines.append("):")
    count, last_source = 0, None
    for node in graph.nodes:
        operands = [names.get(operand, "%undefined") for operand in node.operands]
        if node.op == "constant" and node.ndim == 0:
            names[node] = _format_array(node.attrs["data"])
        elif node.op == "broadcast" and not operands[0].startswith("%"):
            names[node] = operands[0]
        elif node.op == "result":
            names[node] = f"{operands[0]}.{node.attrs['index']}"
        else:
            names[node] = f"%{count}"
            count += 1
            line = f"  {names[node]}: {_format_type(node)} = {_format_call(node, operands)}"
            if node.source is not None and str(node.source) != str(last_source):
                line = f"{line:<{_COMMENT_COLUMN}}  # {node.source}"
            lines.append(line)
            last_source = node.source
    lines += [f"  check {names[check.passed]} else {check.message!r}" for check in graph.checks]
    lines += [f"  update {names[state]} <- {names[new]}" for state, new in graph.updates.items()]
    lines.append(f"  return {', '.join(names[output] for output in graph.outputs)}".rstrip())
    return "\n".join(lines)


def _format_type(node: Value) -> str:
    return f"({', '.join(map(str, node.parts))})" if node.parts else str(node.type)


def _format_call(node: Value, operands: list[str]) -> str:
    attrs = [f"{key}={_format_attr(x)}" for key, x in node.attrs.items() if key not in _IMPLIED]
    return f"{node.op}({', '.join(operands + attrs)})"


def _format_attr(attr: Any) -> str:
    if isinstance(attr, np.ndarray):
        return _format_array(attr)
    if isinstance(attr, np.dtype):
        return short_name(attr)
    if isinstance(attr, Graph):
        return "\n".join(f"    {line}" for line in ["", *format_graph(attr).splitlines()])
    return str(attr)


def _format_array(array: Array) -> str:
    if array.ndim == 0:
        return str(array[()])
    shown = [str(element) for element in array.flat[:_SHOWN_ELEMENTS]]
    return f"[{', '.join(shown)}{', ...' if array.size > _SHOWN_ELEMENTS else ''}]"
