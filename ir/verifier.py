"""Checks a graph against the IR's rules."""

from __future__ import annotations

import os

from .errors import InvalidGraphError
from .graph import Graph, Role
from .registry import OPS, require
from .types import BOOL, FLOAT64, INT64, TensorType
from .value import Value

_NUMBER_TYPES = (TensorType(FLOAT64, ()), TensorType(INT64, ()))
_ENABLED = os.environ.get("WHOLESTEP_VERIFY") == "1"


def is_enabled() -> bool:
    """Whether to verify what each pass produces. `WHOLESTEP_VERIFY=1` is read once, on import."""
    return _ENABLED


def verify(graph: Graph) -> None:
    """Raises InvalidGraphError, naming the first broken rule."""
    defined: set[Value] = set()
    for entry in graph.inputs:
        require(entry.value.op == "input", f"input {entry.name} is a computed value")
        require(entry.value not in defined, f"input {entry.name} is declared twice")
        if entry.role is Role.NUMBER:
            require(entry.value.type in _NUMBER_TYPES, f"number {entry.name} is not f64[] or i64[]")
        defined.add(entry.value)
    for node in graph.nodes:
        try:
            _verify_node(node, defined)
        except InvalidGraphError as error:
            raise InvalidGraphError(f"{node.op}: {error}", node.source) from None
        defined.add(node)
    for root in graph.roots:
        require(root in defined, "the graph returns an input that it does not declare")
        require(not root.parts, f"the graph returns all results of {root.op} as one value")
    state = set(graph.inputs_of(Role.STATE))
    for target, value in graph.updates.items():
        require(target in state, "only a state input can be updated")
        require(target.type == value.type, f"{target.type} state is updated with {value.type}")
    for check in graph.checks:
        require(check.passed.type == TensorType(BOOL, ()), "a check needs a bool[]")


def _verify_node(node: Value, defined: set[Value]) -> None:
    require(node.op in OPS, "no such op")
    require(all(x in defined for x in node.operands), "an operand is not defined before its use")
    if node.op == "result":
        parts, index = node.operands[0].parts, node.attrs["index"]
        require(index < len(parts) and parts[index] == node.type, "no such result")
        return
    require(not any(x.parts for x in node.operands), "an operand has several results")
    inferred = OPS[node.op].infer(*[x.type for x in node.operands], **node.attrs)
    declared = list(node.parts) or node.type
    require(inferred == declared, f"is declared as {declared} but gives {inferred}")
    for attr in node.attrs.values():
        if isinstance(attr, Graph):
            verify(attr)
