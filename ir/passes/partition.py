"""Moves the ops that a back end has no kernel for into host calls, for another executor to run.

A `host_call` node means what the graph that it holds means. So one FFT or custom op costs a call
between two kernels, and the rest of the model stays compiled.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import StrEnum

from .. import cost, ops, traits
from ..graph import Graph, Input, Role
from ..patterns import is_literal, producer
from ..registry import define
from ..slicing import Cut
from ..source import built_at
from ..types import DType
from ..value import Value, ancestors, apply, results
from .substitute import substitute

# Going to XLA and back costs about what generated kernels save on this much arithmetic.
_FLOPS_PER_XLA_CALL = 20_000_000


class Executor(StrEnum):
    XLA = "XLA"
    """Compiles a graph, so neighbouring nodes share a call. It can also take the whole program."""
    PYTORCH = "PyTorch"
    """Runs one node in each call, on an eager kernel. That may be the user's own code."""
    NUMPY = "NumPy"
    """Runs a graph on the IR's interpreter, which needs no framework. Neighbours share a call."""


_TAKE_GRAPHS = Executor.XLA, Executor.NUMPY
"""A back end uses at most one of these."""

ExecutorFor = Callable[[Value], Executor | None]
"""Who runs a node, or None if the back end does so itself."""


# `target` names the op that the call is made for, and the node has that op's source line.
define(
    "host_call",
    lambda *_, graph, executor, target: [output.type for output in graph.outputs],
    expand=lambda *operands, graph, **_: graph.applied_to(operands),
)


def partition(
    graph: Graph, executor_for: ExecutorFor, has_type: Callable[[DType], bool] = lambda _: True
) -> Graph:
    """Replaces each node that has an executor by a result of a host call.

    The whole graph becomes one call of XLA if the kernels would have too little work between its
    calls, or would have to write an output or an update whose type fails `has_type`.
    """
    if whole_graph_call(graph) is not None:
        return graph
    assigned = _assign(graph, executor_for)
    groups = _group(graph, assigned)
    xla_calls = sum(assigned[members[0]] is Executor.XLA for members in groups)
    unwritable = [root for root in graph.roots if not has_type(root.dtype)]
    own = (node for node in graph.nodes if node not in assigned and node.op != "host_call")
    if unwritable or (xla_calls and sum(map(cost.flops, own)) < xla_calls * _FLOPS_PER_XLA_CALL):
        causes = [*(x for x in assigned if assigned[x] is Executor.XLA), *unwritable]
        return _as_one_call(graph, next((x for x in causes if x.source), causes[0]))
    return _with_calls(graph, groups, assigned)


def split_at_foreign_ops(graph: Graph) -> Graph:
    """For a program that XLA runs: each foreign op, and all that one needs, goes into host calls.

    What remains comes after the last of them, and so can update the state in place.
    """
    needed = set(ancestors(filter(has_foreign_op, graph.nodes)))

    def executor_for(node: Value) -> Executor | None:
        if has_foreign_op(node):
            return Executor.PYTORCH
        return Executor.XLA if node in needed else None

    assigned = _assign(graph, executor_for)
    return _with_calls(graph, _group(graph, assigned), assigned)


def has_foreign_op(node: Value) -> bool:
    """Whether it is a foreign op, or a branch or loop that holds one."""
    return bool(node.parts) and any(True for _ in ops.foreign_nodes([node]))


def host_calls(graph: Graph) -> list[Value]:
    return [node for node in graph.nodes if node.op == "host_call"]


def whole_graph_call(graph: Graph) -> Value | None:
    """The call that holds all of a partitioned graph, if XLA was given that."""
    first = next(iter(graph.nodes), None)
    if first is None or first.attrs.get("executor") is not Executor.XLA:
        return None
    return first if all(producer(node) is first for node in graph.nodes) else None


def _assign(graph: Graph, executor_for: ExecutorFor) -> dict[Value, Executor]:
    assigned: dict[Value, Executor] = {}
    for node in graph.nodes:
        if node.op == "result":
            executor = assigned.get(producer(node))
        else:
            executor = None if node.op == "host_call" else executor_for(node)
        if executor is not None:
            assigned[node] = executor
    return assigned


def _group(graph: Graph, assigned: Mapping[Value, Executor]) -> list[list[Value]]:
    """The nodes of each call. Literals join none, since a call of a graph makes its own."""
    # A node's level is the most times that a path to it enters an executor of graphs. The nodes of
    # one level can share a call, because a path that leaves them comes back at a higher level.
    levels = {entry.value: 0 for entry in graph.inputs}
    groups: defaultdict[int | Value, list[Value]] = defaultdict(list)
    for node in graph.nodes:
        shares = assigned.get(node) in _TAKE_GRAPHS
        entries = (
            levels[x] + (shares and assigned.get(x) not in _TAKE_GRAPHS) for x in node.operands
        )
        levels[node] = max(entries, default=int(shares))
        if node in assigned and not is_literal(node):
            groups[levels[node] if shares else producer(node)].append(node)
    return list(groups.values())


def _with_calls(
    graph: Graph, groups: Sequence[Sequence[Value]], assigned: Mapping[Value, Executor]
) -> Graph:
    if not groups:
        return graph
    group_of = {node: members for members in groups for node in members}
    leaving = set(graph.roots)
    for node in graph.nodes:
        leaving.update(x for x in node.operands if group_of.get(x) is not group_of.get(node))
    replacements: dict[Value, Value] = {}
    for members in groups:
        replacements |= _outline(members, leaving, assigned[members[0]])
    return substitute(graph, replacements)


def _outline(
    members: Sequence[Value], leaving: Collection[Value], executor: Executor
) -> dict[Value, Value]:
    # XLA folds the literals that it can see. PyTorch would make them on the host, even for a GPU.
    cut = Cut(members, stays=lambda value: executor in _TAKE_GRAPHS and is_literal(value))
    outputs = [node for node in members if node in leaving]
    inner = Graph(cut.inputs("value"), [*map(cut.copy_of, outputs)])
    cause = max(members, key=lambda node: (node.op not in traits.ELEMENTWISE, cost.flops(node)))
    return dict(zip(outputs, _call(inner, cut.arguments, executor, cause), strict=True))


def _as_one_call(graph: Graph, cause: Value) -> Graph:
    inner = Graph([Input(x.value, Role.ARGUMENT, x.name) for x in graph.inputs], graph.roots)
    found = _call(inner, [entry.value for entry in graph.inputs], Executor.XLA, cause)
    return graph.map_roots(dict(zip(graph.roots, found, strict=True)).__getitem__)


def _call(
    inner: Graph, operands: Sequence[Value], executor: Executor, cause: Value
) -> tuple[Value, ...]:
    target = cause.attrs.get("target", cause.op)
    with built_at(cause.source):
        return results(apply("host_call", *operands, graph=inner, executor=executor, target=target))
