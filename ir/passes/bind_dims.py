"""Gives named dimensions their sizes, so that back ends only ever see static shapes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .. import ops, traits
from ..errors import InvalidGraphError
from ..graph import Graph
from ..ops import resampling, strided  # noqa: F401  (They define the deferred ops.)
from ..patterns import inner_graphs
from ..registry import OPS
from ..sizes.expressions import Symbolic, substitute
from ..source import built_at, origin
from ..value import Value, apply, results
from ..verifier import verified
from .pipeline import simplify

# At some sizes these ops do nothing. Their builders then return the operand, as `apply` does not.
_BUILDERS: dict[str, Callable[..., Value]] = {
    "broadcast": ops.broadcast,
    "slice": ops.slice_region,
    "update_slice": ops.update_slice,
    "reverse": ops.reverse,
    "pad": lambda x, fill, padding: ops.pad(x, padding, fill),
}


def bind_dims(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """A simplified graph with the same inputs and outputs."""
    return simplify(verified("bind dimensions", with_sizes(graph, sizes)))


def with_sizes(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Infers each node's type anew, and so raises if the graph is not valid at these sizes."""

    def evaluate(number: Symbolic) -> Any:
        if missing := number.names - sizes.keys():
            raise InvalidGraphError(f"no size was given for the dimension '{min(missing)}'")
        return number.evaluate(sizes)

    new: dict[Value, Value] = {}
    with built_at(None):
        for node in [*(entry.value for entry in graph.inputs), *graph.nodes]:
            origin.source = node.source
            operands = [new[operand] for operand in node.operands]
            try:
                attrs = {name: substitute(attr, evaluate) for name, attr in node.attrs.items()}
                attrs |= {name: bind_dims(x, sizes) for name, x in inner_graphs(node).items()}
            except (ArithmeticError, ValueError) as error:
                raise InvalidGraphError(f"{error}, with {dict(sizes)}", node.source) from None
            new[node] = rebuilt(node.op, operands, attrs)
    mapped = graph.map_roots(new.__getitem__)
    return replace(
        mapped,
        inputs=[replace(entry, value=new[entry.value]) for entry in graph.inputs],
        updates={new[state]: value for state, value in mapped.updates.items()},
    )


def rebuilt(op: str, operands: list[Value], attrs: dict[str, Any]) -> Value:
    """A node whose operands and attributes have no named sizes left."""
    if op == "result":
        return results(operands[0])[attrs["index"]]
    node = apply(op, *operands, **attrs)
    if op in traits.DEFERRED:
        return OPS[op].expand(*operands, **attrs)  # type: ignore[misc]
    return _BUILDERS[op](*operands, **attrs) if op in _BUILDERS else node
