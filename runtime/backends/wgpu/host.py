"""Runs a plan's host calls on NumPy arrays. Only a foreign op needs torch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ....ir import ops, traits
from ....ir.graph import Graph
from ....ir.interpreter import Interpreter, Kernel, kernel_for
from ....ir.types import Array
from ....ir.value import Value
from ...arrays import as_array, new_tensor

Function = Callable[[Sequence[Array]], list[Array]]


def host_function(graph: Graph, compile: Callable[[Graph], Function]) -> Function:
    """`compile` is for the graphs of branches and loops, which run on the GPU."""

    def kernel(node: Value) -> Kernel:
        if node.op == "foreign":
            return _on_pytorch(node)
        if node.op == "while":
            return functools.partial(ops.iterate, compile(node.attrs["body"]), len(node.parts))
        if node.op == "cond":
            if_true, if_false = compile(node.attrs["if_true"]), compile(node.attrs["if_false"])
            return lambda predicate, *operands: (if_true if predicate else if_false)(operands)
        return kernel_for(node)

    return Interpreter([x.value for x in graph.inputs], graph.outputs, kernel)


def _on_pytorch(node: Value) -> Kernel:
    from ..torch.foreign import foreign_kernel, plain_kernels

    kernel = plain_kernels()(foreign_kernel(node))
    return lambda *operands: [
        *map(as_array, kernel(*(new_tensor(np.asarray(x)) for x in operands)))
    ]


def fallbacks_of(graph: Graph) -> Iterator[str]:
    """The ops that the host computes for a host call. It only steers branches and loops."""
    for node in graph.nodes:
        if node.op == "foreign":
            yield from (x.attrs["target"] for x in ops.fallback_nodes([node]))
        elif node.operands and node.op not in ("result", "cond", "while", *traits.VIEW):
            types = (x.dtype for x in (node, *node.operands) if not x.parts)
            yield f"{node.op} ({max(types, key=lambda x: (x.kind in 'fc', x.itemsize)).name})"
