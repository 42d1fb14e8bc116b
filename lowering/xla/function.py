"""A prepared graph as a function that JAX can trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...ir.graph import Graph
from ...ir.value import Value
from . import control_flow as control_flow
from .primitives import LOWERINGS
from .quotients import exact_divide, sensitive_quotients


def is_lowered(node: Value) -> bool:
    return node.op in LOWERINGS


def jax_function(graph: Graph) -> Callable[..., list[Any]]:
    """From the graph's inputs to its outputs and then its updates. Trace it with 64 bits on."""

    def function(*inputs: Any) -> list[Any]:
        arrays = {entry.value: x for entry, x in zip(graph.inputs, inputs, strict=True)}
        exact = sensitive_quotients(graph.nodes)
        for node in graph.nodes:
            lower = exact_divide if node in exact else LOWERINGS[node.op]
            arrays[node] = lower(*[arrays[x] for x in node.operands], **node.attrs)
        return [arrays[root] for root in graph.roots]

    return function
