"""Checks a graph against the IR's rules: on loading a file, and in the tests after every pass."""

from __future__ import annotations

import os

from .errors import InvalidGraphError
from .graph import Graph, Role
from .patterns import inner_graphs
from .registry import OPS, require
from .sizes.facts import sizes_as_in_example
from .types import BOOL, FLOAT64, INT64, TensorType
from .value import Value, ancestors

_NUMBER_TYPES = (TensorType(FLOAT64, ()), TensorType(INT64, ()))
ENABLED = os.environ.get("WHOLESTEP_VERIFY") == "1"
"""Whether to verify what each pass produces."""


def verified(pass_name: str, graph: Graph, given: Graph | None = None) -> Graph:
    """Returns a pass's result. If verification is enabled, raises for one that is invalid.

    `given` is the graph that the pass started from, if it has to keep that graph's interface.
    """
    if ENABLED and graph is not given:
        try:
            verify(graph)
            if given is not None:
                _verify_interface(graph, given)
        except InvalidGraphError as error:
            raise InvalidGraphError(f"after the pass '{pass_name}': {error}") from None
    return graph


def verify(graph: Graph) -> None:
    """Raises InvalidGraphError, naming the first broken rule. Also checks the inner graphs."""
    defined: set[Value] = set()
    for entry in graph.inputs:
        require(entry.value.op == "input", f"input {entry.name} is a computed value")
        require(entry.value not in defined, f"input {entry.name} is declared twice")
        if entry.role is Role.NUMBER:
            require(entry.value.type in _NUMBER_TYPES, f"number {entry.name} is not f64[] or i64[]")
        defined.add(entry.value)
    with sizes_as_in_example():
        for node in graph.nodes:
            try:
                _verify_node(node, defined)
            except InvalidGraphError as error:
                raise InvalidGraphError(f"{node.op}: {error}", node.source) from None
            defined.add(node)
        _verify_roots(graph, defined)


def _verify_node(node: Value, defined: set[Value]) -> None:
    require(node.op in OPS, "no such op")
    require(defined.issuperset(node.operands), "an operand is not defined before its use")
    if node.op == "result":
        parts, index = node.operands[0].parts, node.attrs["index"]
        require(index < len(parts) and parts[index] == node.type, "no such result")
        return
    require(not any(x.parts for x in node.operands), "an operand has several results")
    inferred = OPS[node.op].infer(*[x.type for x in node.operands], **node.attrs)
    if inferred != (declared := list(node.parts) or node.type):
        raise InvalidGraphError(f"is declared as {declared} but gives {inferred}")
    if node.attrs:
        for inner in inner_graphs(node).values():
            verify(inner)


def _verify_roots(graph: Graph, defined: set[Value]) -> None:
    for root in graph.roots:
        require(root in defined, "the graph returns an input that it does not declare")
        require(not root.parts, f"the graph returns all results of {root.op} as one value")
    state = set(graph.inputs_of(Role.STATE))
    for target, value in graph.updates.items():
        require(target in state, "only a state input can be updated")
        if target.type != value.type:
            raise InvalidGraphError(f"{target.type} state is updated with {value.type}")
    for check in graph.checks:
        require(check.passed.type == TensorType(BOOL, ()), "a check needs a bool[]")


def _verify_interface(graph: Graph, given: Graph) -> None:
    require(list(graph.inputs) == list(given.inputs), "the inputs have changed")
    with sizes_as_in_example():
        old, new = ([output.type for output in x.outputs] for x in (given, graph))
        require(new == old, "the outputs have changed in number or type")
    require(graph.updates.keys() <= given.updates.keys(), "more state is updated than before")
    # A pass may drop an update that writes back the old contents, which it must then have read.
    dropped = given.updates.keys() - graph.updates.keys()
    read = ancestors(given.updates[state] for state in dropped)
    require(dropped.issubset(read), "an update is lost")
