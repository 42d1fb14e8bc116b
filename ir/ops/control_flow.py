"""Ops that hold graphs of their own. Such a graph has only arguments and outputs."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..graph import Graph
from ..interpreter import Interpreter
from ..interrupts import deliver_held
from ..patterns import inner_graphs
from ..registry import define, require
from ..traits import CONTROL_FLOW
from ..types import BOOL, TensorType
from ..value import Value, apply, results

_FLAG = TensorType(BOOL, ())
_interpreters: weakref.WeakKeyDictionary[Graph, Interpreter] = weakref.WeakKeyDictionary()


def inner_output_types(graph: Graph, operands: Sequence[TensorType]) -> list[TensorType]:
    require(not graph.updates and not graph.checks, "an inner graph has updates or checks")
    require(
        [x.value.type for x in graph.inputs] == list(operands), "an inner graph's inputs differ"
    )
    require(graph.outputs, "an inner graph returns nothing")
    return [output.type for output in graph.outputs]


def _infer_cond(
    predicate: TensorType, *operands: TensorType, if_true: Graph, if_false: Graph
) -> list[TensorType]:
    require(predicate == _FLAG, "the predicate is not a bool[]")
    types = inner_output_types(if_true, operands)
    require(types == inner_output_types(if_false, operands), "the branches return different types")
    return types


def _infer_while(*operands: TensorType, body: Graph) -> list[TensorType]:
    types = inner_output_types(body, operands)
    require(types[0] == _FLAG, "the first carried value is not a bool[]")
    require(types == list(operands[: len(types)]), "the body changes the carried types")
    return types


def inner_interpreter(graph: Graph) -> Interpreter:
    if graph not in _interpreters:
        _interpreters[graph] = Interpreter([x.value for x in graph.inputs], graph.outputs)
    return _interpreters[graph]


def _cond(predicate: Any, *operands: Any, if_true: Graph, if_false: Graph) -> list[Any]:
    return inner_interpreter(if_true if predicate else if_false)(operands)


def iterate(body: Callable[[list[Any]], list[Any]], carried: int, *operands: Any) -> list[Any]:
    """Runs a `while` op on arrays of any library, of which the first `carried` are replaced."""
    values = list(operands)
    while values[0]:
        deliver_held()
        values[:carried] = body(values)
    return values[:carried]


define("cond", _infer_cond, _cond, traits=[CONTROL_FLOW])
define(
    "while",
    _infer_while,
    lambda *operands, body: iterate(inner_interpreter(body), len(body.outputs), *operands),
    traits=[CONTROL_FLOW],
)


def cond(
    predicate: Value, operands: Sequence[Value], if_true: Graph, if_false: Graph
) -> tuple[Value, ...]:
    """Runs only the chosen graph on `operands`."""
    return results(apply("cond", predicate, *operands, if_true=if_true, if_false=if_false))


def while_loop(operands: Sequence[Value], body: Graph) -> tuple[Value, ...]:
    """While the first operand is true, the outputs of `body` replace the leading operands."""
    return results(apply("while", *operands, body=body))


def may_never_end(node: Value) -> bool:
    """Whether it is a `while`, or a branch or a loop that holds one."""
    if node.op not in CONTROL_FLOW:
        return False
    inner = (x for graph in inner_graphs(node).values() for x in graph.nodes)
    return node.op == "while" or any(map(may_never_end, inner))
