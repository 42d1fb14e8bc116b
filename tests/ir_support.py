"""Builds small IR graphs, and checks passes against the interpreter."""

import collections

import numpy as np

from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.types import FLOAT32
from wholestep.ir.verifier import verify


def graph_of(build, *shapes, dtype=FLOAT32):
    inputs = [ops.placeholder(dtype, shape) for shape in shapes]
    outputs = build(*inputs)
    named = [Input(x, Role.ARGUMENT, f"x{index}") for index, x in enumerate(inputs)]
    return Graph(named, list(outputs) if isinstance(outputs, tuple | list) else [outputs])


def op_counts(graph):
    return collections.Counter(node.op for node in graph.nodes)


def checked(compiler_pass, graph):
    """Runs a pass, and asserts that its result is valid and computes what `graph` does."""
    result = compiler_pass(graph)
    verify(result)
    random = np.random.default_rng(0)
    inputs = [random.uniform(1, 3, x.value.shape).astype(x.value.dtype) for x in graph.inputs]
    for actual, expected in zip(run_graph(result, *inputs), run_graph(graph, *inputs), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-5, strict=True)
    return result
