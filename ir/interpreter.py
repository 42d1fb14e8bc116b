"""Runs values on NumPy: the IR's executable definition."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .errors import UnsupportedOpError
from .graph import Graph
from .registry import OPS
from .types import Array
from .value import Value, ancestors, apply

Kernel = Callable[..., Any]
_MAX_KEPT_ELEMENTS = 4096


def kernel_for(node: Value) -> Kernel:
    """A function from the node's operand arrays to its result."""
    definition = OPS[node.op]
    if definition.evaluate is not None:
        if not node.attrs:
            return definition.evaluate
        return functools.partial(definition.evaluate, **node.attrs)
    if definition.expand is None:
        raise unsupported(node, "ndarray")
    inputs = [apply("input", type=operand.type) for operand in node.operands]
    expanded = definition.expand(*inputs, **node.attrs)
    interpreter = Interpreter(inputs, expanded if node.parts else [expanded])
    if node.parts:
        return lambda *operands: interpreter(operands)
    return lambda *operands: interpreter(operands)[0]


def unsupported(node: Value, device: str) -> UnsupportedOpError:
    return UnsupportedOpError(
        f"{node.attrs.get('target', node.op)} has no lowering on the '{device}' device. "
        "Use device='flex', which runs such an op on PyTorch's kernel, or write it with other ops.",
        node.source,
    )


def _small_constants(
    nodes: Sequence[Value], kernel_for: Callable[[Value], Kernel]
) -> dict[Value, Array]:
    """Evaluates small constants ahead of time, which would otherwise be much of each call."""
    arrays: dict[Value, Array] = {}
    for node in nodes:
        small = node.op in ("constant", "broadcast") and node.size <= _MAX_KEPT_ELEMENTS
        if small and all(operand in arrays for operand in node.operands):
            arrays[node] = kernel_for(node)(*(arrays[operand] for operand in node.operands))
    return arrays


class Interpreter:
    """Computes `outputs` from arrays for `inputs`, dropping each array after its last use."""

    def __init__(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        kernel_for: Callable[[Value], Kernel] = kernel_for,
    ) -> None:
        nodes = [value for value in ancestors(outputs) if value.op != "input"]
        constants = _small_constants(nodes, kernel_for)
        nodes = [node for node in nodes if node not in constants]
        self._constants = list(constants.values())
        slot = {value: index for index, value in enumerate([*inputs, *constants, *nodes])}
        last_user = {operand: node for node in nodes for operand in node.operands}
        kept = set(outputs)
        self._steps = [
            (
                kernel_for(node),
                [slot[x] for x in node.operands],
                [slot[x] for x in node.operands if last_user[x] is node and x not in kept],
            )
            for node in nodes
        ]
        self._outputs = [slot[output] for output in outputs]

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        """An output may be a view of an input, and a 0-d one may be a NumPy scalar."""
        arrays = [*inputs, *self._constants]
        with np.errstate(all="ignore"):
            for kernel, operands, dead in self._steps:
                arrays.append(kernel(*[arrays[index] for index in operands]))
                for index in dead:
                    arrays[index] = None
        return [arrays[index] for index in self._outputs]


def run_graph(graph: Graph, *inputs: Array) -> list[Array]:
    """The graph's outputs, then its updates. Raises if a check fails."""
    computed = Interpreter([entry.value for entry in graph.inputs], graph.roots)(inputs)
    kept = len(computed) - len(graph.checks)
    for check, passed in zip(graph.checks, computed[kept:], strict=True):
        if not passed:
            raise check.error()
    return [np.asarray(array) for array in computed[:kept]]
