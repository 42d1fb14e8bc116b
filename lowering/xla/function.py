"""A prepared graph as a function that JAX can trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from ...ir.graph import Graph
from .primitives import LOWERINGS
from .quotients import exact_divide, sensitive_quotients

NODE_SCOPE = "node"
"""With a node's position, it marks the HLO that came from that node."""


def jax_function(graph: Graph) -> Callable[..., list[Any]]:
    """From the graph's inputs to its outputs and then its updates. Trace it with 64 bits on."""

    def function(*inputs: Any) -> list[Any]:
        arrays = {entry.value: x for entry, x in zip(graph.inputs, inputs, strict=True)}
        exact = sensitive_quotients(graph.nodes)
        for position, node in enumerate(graph.nodes):
            lower = exact_divide if node in exact else LOWERINGS[node.op]
            with jax.named_scope(f"{NODE_SCOPE}{position}"):
                arrays[node] = lower(*[arrays[x] for x in node.operands], **node.attrs)
        return [arrays[root] for root in graph.roots]

    return function
