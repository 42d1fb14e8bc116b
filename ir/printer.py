"""Values as text that reads like a program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .types import Array, short_name
from .value import Value

_COMMENT_COLUMN = 72
_SHOWN_ELEMENTS = 6
# Attributes that the result's type already shows.
_IMPLIED = {"shape", "dtype", "type"}


def format_nodes(nodes: Sequence[Value], names: dict[Value, str]) -> list[str]:
    """The lines that compute `nodes`. `names` comes with the inputs, and gains each node.

    Scalar constants, and broadcasts of them, get no line: they are written where they are used.
    """
    lines = []
    count, last_source = 0, None
    for node in nodes:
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
    return lines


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
    lines = str(attr).splitlines()
    if len(lines) > 1:  # An inner graph.
        return "\n".join(f"    {line}" for line in ["", *lines])
    return str(attr)


def _format_array(array: Array) -> str:
    if array.ndim == 0:
        return str(array[()])
    shown = [str(element) for element in array.flat[:_SHOWN_ELEMENTS]]
    return f"[{', '.join(shown)}{', ...' if array.size > _SHOWN_ELEMENTS else ''}]"
