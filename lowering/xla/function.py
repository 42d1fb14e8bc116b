"""A prepared graph, with its branches and loops, as a function that JAX can trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax, named_scope

from ...ir.graph import Graph
from ...ir.ops import LoopInputs
from .pipeline import prepare
from .primitives import LOWERINGS, lowers
from .quotients import divider, sensitive_quotients

NODE_SCOPE = "node"
"""With a node's position, it marks the HLO that came from that node."""


def jax_function(graph: Graph) -> Callable[..., list[Any]]:
    """From the graph's inputs to its outputs and then its updates. Trace it with 64 bits on."""

    def function(*inputs: Any) -> list[Any]:
        arrays = {entry.value: x for entry, x in zip(graph.inputs, inputs, strict=True)}
        exact = sensitive_quotients(graph.nodes)
        for position, node in enumerate(graph.nodes):
            lower = divider(node, node in exact) if node.op == "div" else LOWERINGS[node.op]
            with named_scope(f"{NODE_SCOPE}{position}"):
                arrays[node] = lower(*[arrays[x] for x in node.operands], **node.attrs)
        return [arrays[root] for root in graph.roots]

    return function


def _inner_function(graph: Graph) -> Callable[..., list[Any]]:
    return jax_function(prepare(graph, "xla"))


@lowers("cond")
def _cond(predicate: Array, *operands: Array, if_true: Graph, if_false: Graph) -> list[Array]:
    return lax.cond(predicate, _inner_function(if_true), _inner_function(if_false), *operands)


@lowers("while")
def _while(*operands: Array, body: Graph) -> list[Array]:
    step, count = _inner_function(body), len(body.outputs)
    return lax.while_loop(
        lambda carried: carried[0],
        lambda carried: step(*carried, *operands[count:]),
        list(operands[:count]),
    )


@lowers("loop")
def _loop(
    trips: Array, *operands: Array, body: Graph, length: int, reverse: bool, **counts: int
) -> list[Array]:
    step, (first, sequences, shared) = _inner_function(body), LoopInputs.of(operands, **counts)
    count, trips = len(first), jnp.minimum(trips, length)

    def trip(number: Array, values: list[Array]) -> list[Array]:
        row = trips - 1 - number if reverse else number
        rows = (lax.dynamic_index_in_dim(x, row, keepdims=False) for x in sequences)
        found = step(*values[:count], *rows, *shared)
        pairs = zip(values[count:], found[count:], strict=True)
        return [*found[:count], *(lax.dynamic_update_index_in_dim(*x, row, 0) for x in pairs)]

    stacks = [jnp.zeros((length, *x.shape), x.dtype) for x in body.outputs[count:]]
    return lax.fori_loop(0, trips, trip, [*first, *stacks])
