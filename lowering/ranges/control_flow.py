"""Branches and loops on padded operands. Their graphs are padded alike, and take the same sizes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...ir import ops
from ...ir.graph import Graph
from ...ir.passes import simplify
from ...ir.patterns import inner_graphs
from ...ir.types import Shape
from ...ir.value import Value, ancestors, apply
from .arrays import Arrays, Padded, plain


def pad_control_flow(
    node: Value,
    operands: Sequence[Padded],
    arrays: Arrays,
    resolved: Callable[[Any], Any],
    padded: Callable[[Sequence[Value], Mapping[Value, Padded]], list[Padded]],
) -> list[Padded]:
    """`padded` gives the padded forms of some values, from those of the inputs that they read."""

    def held_as(x: Padded, shape: Shape) -> Value:
        return arrays.trimmed(arrays.conformed(x, dict(enumerate(plain(resolved(shape))))))

    bodies = {}
    for name, graph in inner_graphs(node).items():
        inputs = {}
        for x in (entry.value for entry in graph.inputs):
            shape = resolved(x.shape)
            inputs[x] = Padded(ops.placeholder(x.dtype, arrays.capacities_of(shape)), plain(shape))
        pairs = zip(padded(graph.outputs, inputs), graph.outputs, strict=True)
        bodies[name] = [x.value for x in inputs.values()], [held_as(x, y.shape) for x, y in pairs]
    read = set(ancestors(x for _, outputs in bodies.values() for x in outputs))
    numbers = [x for x in arrays.numbers.values() if x in read]
    attrs = node.attrs | {
        name: simplify(Graph.of([*inputs, *numbers], outputs))
        for name, (inputs, outputs) in bodies.items()
    }
    if node.op == "loop":
        attrs["length"] = arrays.capacity(resolved(attrs["length"]))
    given = [held_as(x, y.shape) for x, y in zip(operands, node.operands, strict=True)]
    found = ops.results(apply(node.op, *given, *numbers, **attrs))
    return [Padded(x, plain(resolved(y.shape))) for x, y in zip(found, node.parts, strict=True)]
