"""Ends a graph's loops once they have done more work than a word in memory allows."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir import cost, ops
from ...ir.graph import Graph, Input, Role
from ...ir.source import built_at
from ...ir.types import INT64, TensorType
from ...ir.value import Value
from ...ir.verifier import verified

LIMIT_TYPE = TensorType(INT64, (2,))
"""Its first element is the limit. The second is there so that XLA cannot tell which is read."""
STOPPED = -1
_WORK_PER_PASS = 1000


def has_loops(graph: Graph) -> bool:
    return any(map(ops.may_never_end, graph.nodes))


def with_work_limit(graph: Graph) -> Graph:
    """Adds the limit as the last state, and the work that the loops did as the last output.

    That output is STOPPED if a loop was cut short, and then no state is changed.
    """
    limit = ops.placeholder(*LIMIT_TYPE)
    copies, work = _limited(graph, limit, ops.constant(0, INT64))
    stopped = ops.eq(work, STOPPED)
    updates = {x: ops.select(stopped, x, copies[new]) for x, new in graph.updates.items()}
    inputs = [*graph.inputs, Input(limit, Role.STATE, "work limit")]
    outputs = [*(copies[output] for output in graph.outputs), work]
    return verified("limit the work of loops", Graph(inputs, outputs, updates))


def _limited(graph: Graph, limit: Value, work: Value) -> tuple[dict[Value, Value], Value]:
    """A copy of each value, and the work after the graph. It passes through each loop in turn."""
    copies = {entry.value: entry.value for entry in graph.inputs}
    replaced: dict[Value, Sequence[Value]] = {}
    for node in graph.nodes:
        if node.op == "result" and node.operands[0] in replaced:
            copies[node] = replaced[node.operands[0]][node.attrs["index"]]
            continue
        operands = tuple(copies[x] for x in node.operands)
        if ops.may_never_end(node):
            with built_at(node.source):
                *replaced[node], work = _LIMITED[node.op](node, operands, limit, work)
        else:
            copies[node] = node.with_operands(operands)
    return copies, work


def _own_inputs() -> tuple[Value, Value, list[Input]]:
    work, limit = ops.placeholder(INT64), ops.placeholder(*LIMIT_TYPE)
    return work, limit, [Input(work, Role.ARGUMENT, "work"), Input(limit, Role.ARGUMENT, "limit")]


def _branch(node: Value, operands: Sequence[Value], limit: Value, work: Value) -> Sequence[Value]:
    def limited(branch: Graph) -> Graph:
        before, own_limit, added = _own_inputs()
        copies, after = _limited(branch, own_limit, before)
        return Graph([*branch.inputs, *added], [*(copies[x] for x in branch.outputs), after])

    branches = limited(node.attrs["if_true"]), limited(node.attrs["if_false"])
    return ops.cond(operands[0], [*operands[1:], work, limit], *branches)


def _while(node: Value, operands: Sequence[Value], limit: Value, work: Value) -> Sequence[Value]:
    body: Graph = node.attrs["body"]
    count, (before, own_limit, added) = len(body.outputs), _own_inputs()
    copies, within = _limited(body, own_limit, before)
    again, *carried = (copies[output] for output in body.outputs)
    after = within + (_WORK_PER_PASS + sum(map(cost.flops, body.nodes)))
    # The index is always 0. As it depends on the pass, the read cannot move out of the loop.
    allowed = ops.gather(own_limit, [ops.cast(after < 0, INT64)], [0])
    stopped = ops.eq(within, STOPPED) | (again & (allowed < after))
    limited = Graph(
        [*body.inputs[:count], added[0], *body.inputs[count:], added[1]],
        [again & ~stopped, *carried, ops.select(stopped, STOPPED, after)],
    )
    starts = operands[0] & ops.ne(work, STOPPED)
    return ops.while_loop([starts, *operands[1:count], work, *operands[count:], limit], limited)


def _loop(node: Value, operands: Sequence[Value], limit: Value, work: Value) -> Sequence[Value]:
    body: Graph = node.attrs["body"]
    count, (before, own_limit, added) = node.attrs["carried"], _own_inputs()
    copies, after = _limited(body, own_limit, before)
    outputs = [copies[output] for output in body.outputs]
    limited = Graph(
        [*body.inputs[:count], added[0], *body.inputs[count:], added[1]],
        [*outputs[:count], after, *outputs[count:]],
    )
    first, sequences, shared = ops.LoopInputs.of(operands[1:], **node.attrs)
    given = ops.LoopInputs([*first, work], sequences, [*shared, limit])
    found = ops.loop(given, limited, node.attrs["length"], node.attrs["reverse"], operands[0])
    return [*found[:count], *found[count + 1 :], found[count]]


_LIMITED = {"cond": _branch, "while": _while, "loop": _loop}
