"""Takes out of a loop's body what nothing needs, and what is the same on every trip."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from .. import ops, traits
from ..graph import Graph
from ..ops import LoopInputs
from ..patterns import inner_graphs, under_views
from ..source import built_at
from ..value import Value, ancestors, apply
from .substitute import substitute


def prune_loops(graph: Graph) -> Graph:
    """Drops the results of each `loop` that are unused or repeated, and all that only they need.

    Capture stacks every value of a body, since it cannot know which ones a gradient will read.
    """
    if not any(node.op == "loop" or (node.parts and inner_graphs(node)) for node in graph.nodes):
        return graph
    live, replacements = set(graph.roots), dict[Value, Value]()
    used: defaultdict[Value, list[Value]] = defaultdict(list)
    for node in reversed(graph.nodes):
        if node not in live:
            continue
        needs: Sequence[Value] = node.operands
        if node.op == "result":
            used[node.operands[0]].append(node)
        elif node.op == "loop":
            with built_at(node.source):
                found, needs = _pruned(node, {x.attrs["index"] for x in used[node]})
            replacements |= {x: found[x.attrs["index"]] for x in used[node] if found}
        elif node.parts:
            old = inner_graphs(node)
            if (new := {name: prune_loops(x) for name, x in old.items()}) != old:
                with built_at(node.source):
                    replacements[node] = apply(node.op, *node.operands, **node.attrs | new)
        live.update(needs)
    return substitute(graph, replacements)


def _pruned(node: Value, used: Collection[int]) -> tuple[dict[int, Value], Sequence[Value]]:
    """A value for each used result, or none if nothing changes; and the operands that they need."""
    body: Graph = node.attrs["body"]
    inputs = LoopInputs.of([x.value for x in body.inputs], **node.attrs)
    operand_of = dict(zip(inputs.joined(), node.operands[1:], strict=True))
    count, following = len(inputs.carried), dict(zip(inputs.carried, body.outputs, strict=False))
    rows = {index: body.outputs[index] for index in sorted(used) if index >= count}
    stacked = [x for x in dict.fromkeys(rows.values()) if x not in inputs.scanned]
    needed = {*ancestors(stacked), *(inputs.carried[index] for index in used if index < count)}
    while missing := [new for old, new in following.items() if old in needed and new not in needed]:
        needed.update(ancestors(missing))
    kept = LoopInputs(*([x for x in own if x in needed] for own in inputs))
    found = {x: operand_of[x] for x in rows.values() if x in inputs.scanned}
    needs = [*found.values(), node.operands[0], *map(operand_of.__getitem__, kept.joined())]
    finals: dict[Value, Value] = {}
    if outputs := [*map(following.__getitem__, kept.carried), *stacked]:
        whole = Graph([x for x in body.inputs if x.value in needed], outputs)
        smaller = prune_loops(whole)
        if smaller is whole and kept == inputs and len(outputs) == len(body.outputs):
            return {}, node.operands
        operands = LoopInputs(*([operand_of[x] for x in own] for own in kept))
        settings = node.attrs["length"], node.attrs["reverse"], node.operands[0]
        results = ops.loop(operands, smaller, *settings)
        finals = dict(zip(kept.carried, results, strict=False))
        found |= dict(zip(stacked, results[len(finals) :], strict=True))
    return {n: found[rows[n]] if n in rows else finals[inputs.carried[n]] for n in used}, needs


def _varying_inputs(node: Value) -> int:
    return node.attrs["carried"] + node.attrs["scanned"] if node.op == "loop" else len(node.parts)


def varying_values(node: Value) -> set[Value]:
    """Those in the body of a `loop` or a `while` that each trip has to compute."""
    body: Graph = node.attrs["body"]
    varying = {entry.value for entry in body.inputs[: _varying_inputs(node)]}
    for x in body.nodes:
        # One that may never end must not run before a loop that has no trips.
        if not varying.isdisjoint(x.operands) or ops.may_never_end(x):
            varying.add(x)
    return varying


def hoist_invariants(node: Value) -> Value:
    """A `loop` or a `while` whose work that does not change is done once, before it."""
    body: Graph = node.attrs["body"]
    operands, first = node.operands[node.op == "loop" :], _varying_inputs(node)
    inputs, varying = [x.value for x in body.inputs], varying_values(node)
    read = [*body.outputs, *(y for x in body.nodes if x in varying for y in x.operands)]
    # Views and literals cost nothing where they are read, and a copy of a broadcast is large.
    bases = dict.fromkeys(under_views(x) for x in read if x not in varying)
    hoisted = [x for x in bases if x.op not in traits.LITERAL]
    outside = Graph(body.inputs[first:], hoisted).applied_to(operands[first:])
    inside = {x: ops.placeholder(x.dtype, x.shape) for x in hoisted}
    copies = {x: x for x in inputs[:first]} | inside
    for x in body.nodes:
        if x not in copies and all(y in copies for y in x.operands):
            copies[x] = x.with_operands(tuple(copies[y] for y in x.operands))
    smaller = Graph.of([*inputs[:first], *inside.values()], [copies[x] for x in body.outputs])
    leading = node.operands[: len(node.operands) - len(inputs) + first]
    with built_at(node.source):
        return apply(node.op, *leading, *outside, **node.attrs | {"body": smaller})
