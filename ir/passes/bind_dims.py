"""Gives named dimensions their sizes, so that back ends only ever see static shapes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..errors import InvalidGraphError
from ..graph import Graph
from ..source import built_at, origin
from ..types import NamedDim
from ..value import Value, apply, results


def bind_dims(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    def bound(attr: Any) -> Any:
        if isinstance(attr, NamedDim):
            if missing := set(attr.names) - set(sizes):
                raise InvalidGraphError(f"no size was given for the dimension '{min(missing)}'")
            return attr.bind(sizes)
        if isinstance(attr, tuple):
            return getattr(attr, "_make", tuple)(map(bound, attr))
        return bind_dims(attr, sizes) if isinstance(attr, Graph) else attr

    new: dict[Value, Value] = {}
    with built_at(None):
        for node in [*(entry.value for entry in graph.inputs), *graph.nodes]:
            origin.source = node.source
            operands = [new[operand] for operand in node.operands]
            if node.op == "result":
                new[node] = results(operands[0])[node.attrs["index"]]
            else:
                attrs = {name: bound(attr) for name, attr in node.attrs.items()}
                new[node] = apply(node.op, *operands, **attrs)
    mapped = graph.map_roots(new.__getitem__)
    return replace(
        mapped,
        inputs=[replace(entry, value=new[entry.value]) for entry in graph.inputs],
        updates={new[state]: value for state, value in mapped.updates.items()},
    )
