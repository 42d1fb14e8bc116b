"""Chooses which values of a forward pass are kept for its backward pass, by a minimum cut.

Each forward value that the backward pass needs is either kept, at the price of its bytes, or
computed again from its operands, at the price of that work. The backward pass then needs those
operands in turn. The cheapest choice is a minimum cut between the forward and the backward pass.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import networkx as nx

from .. import ops, traits
from ..graph import Graph, Input, Role
from ..sizes import example_of
from ..value import Value, ancestors
from ..verifier import verified
from .pipeline import simplify
from .substitute import substitute

# Prices are integers, since rounding can make a maximum flow miss its cut.
_PER_BYTE = 16
# Keeping a view takes a copy, which keeping its base does not.
_PER_BYTE_OF_VIEW = 17
# To recompute one element. So keeping a float32 costs as much as 32 cheap ops, or 8 such as exp.
_CHEAP, _COSTLY = 2, 8

_FORWARD, _BACKWARD = "forward", "backward"
T = TypeVar("T")


class Passes(NamedTuple):
    forward: Graph
    """Its last outputs are the kept values."""
    backward: Graph
    """Its last inputs stand for `reread`, and then for the kept values."""
    reread: list[Value]
    """The inputs of the forward pass that the backward pass reads again, without a copy."""
    kept: list[Value]


def checkpoint(
    forward: Graph, backward: Graph, shared: int, rereadable: Container[Value], recompute: bool
) -> Passes:
    """Chooses anew the last `shared` outputs of `forward`, which are the last inputs of `backward`.

    `rereadable` has the inputs of `forward` that are unchanged when `backward` runs, and so cost
    nothing to keep. Without `recompute`, only views and constants are computed again.
    """
    results, reads = _last(forward.outputs, shared)
    own, placeholders = _last(backward.inputs, shared)
    stored = _cut(reads, rereadable, recompute)
    stand_ins = {value: ops.placeholder(value.dtype, value.shape) for value in stored}
    inputs = [Input(x, Role.ARGUMENT, f"kept{i}") for i, x in enumerate(stand_ins.values())]
    links = {entry.value: value for entry, value in zip(placeholders, reads, strict=True)}
    # This builds each recomputed value just before its first use, so that few are alive at once.
    backward = simplify(substitute(replace(backward, inputs=[*own, *inputs]), links | stand_ins))

    used = set(ancestors(backward.roots))
    entries = {x: entry for x, entry in zip(stored, inputs, strict=True) if entry.value in used}
    reread = [value for value in entries if value in rereadable]
    kept = [value for value in entries if value not in rereadable]
    forward = replace(forward, outputs=[*results, *kept])
    backward = replace(backward, inputs=[*own, *(entries[value] for value in (*reread, *kept))])
    return Passes(verified("checkpoint", forward), verified("checkpoint", backward), reread, kept)


def _last(items: Sequence[T], count: int) -> tuple[Sequence[T], Sequence[T]]:
    return items[: len(items) - count], items[len(items) - count :]


def _is_view(value: Value) -> bool:
    return value.op in traits.VIEW or value.op == "strided_read"


def _price_of_recomputing(value: Value, recompute: bool) -> int | None:
    """None for what is never repeated: products, reductions, random draws, foreign kernels."""
    if _is_view(value) or value.op in traits.LITERAL or value.op == "size":
        return 0
    size = example_of(value.size)
    if recompute and (value.op in traits.CHEAP or value.op in traits.MOVEMENT):
        return _CHEAP * size
    return _COSTLY * size if recompute and value.op in traits.ELEMENTWISE else None


def _cut(reads: Sequence[Value], rereadable: Container[Value], recompute: bool) -> list[Value]:
    """The values from which `reads` are made again most cheaply, in program order."""
    prices: dict[Value, int | None] = {}
    neighbours: nx.Graph[Value] = nx.Graph()
    stored, pending = [], list(reads)
    while pending:
        value = pending.pop()
        if value in prices:
            continue
        prices[value] = _price_of_recomputing(value, recompute)
        if value in rereadable:
            stored.append(value)
            continue
        neighbours.add_node(value)
        if prices[value] is not None:
            pending += value.operands
            neighbours.add_edges_from((value, x) for x in value.operands if x not in rereadable)
    # Products and reductions break the graph into small parts, so the whole is about linear.
    needed = set(reads)
    for part in nx.connected_components(neighbours):
        stored += _cut_part(part, prices, needed)
    return sorted(stored, key=lambda value: value.serial)


def _cut_part(part: set[Value], prices: dict[Value, int | None], needed: set[Value]) -> list[Value]:
    """The values to keep from one connected part of the forward pass.

    Each value is an edge from `(value, "made")` to `value`, and cutting that edge keeps it. Cutting
    the edge from the forward pass recomputes it. An edge with no stated capacity cannot be cut.
    """
    if all(prices[value] is None for value in part):
        return list(part)
    network: nx.DiGraph[Hashable] = nx.DiGraph()
    for value in part:
        made, price = (value, "made"), prices[value]
        per_byte = _PER_BYTE_OF_VIEW if _is_view(value) else _PER_BYTE
        network.add_edge(made, value, capacity=per_byte * example_of(value.type.nbytes) + 1)
        if price is None:
            network.add_edge(_FORWARD, made)
        else:
            network.add_edge(_FORWARD, made, capacity=price)
            network.add_edges_from((x, made) for x in value.operands if x in part)
        if value in needed:
            network.add_edge(value, _BACKWARD)
    _, (before, after) = nx.minimum_cut(network, _FORWARD, _BACKWARD)
    return [value for value in part if (value, "made") in before and value in after]
