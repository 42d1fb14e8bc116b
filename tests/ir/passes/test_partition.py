"""Which nodes share a host call, and when XLA gets the whole graph."""

import numpy as np
import pytest

from kernel_support import Sketch, assert_agree
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes import partition as partitioner
from wholestep.ir.passes.partition import Executor, host_calls, partition, whole_graph_call
from wholestep.ir.verifier import verify

EXECUTORS = {"sin": Executor.XLA, "cos": Executor.XLA, "tanh": Executor.PYTORCH}


def partitioned(build, **settings):
    sketch = Sketch()
    x, state = sketch.argument((4, 4)), sketch.state((4, 4))
    graph = sketch.graph([result := build(x)], {state: state + result})
    found = partition(graph, lambda node: EXECUTORS.get(node.op), **settings)
    verify(found)
    assert_agree(run_graph(found, *sketch.data), run_graph(graph, *sketch.data))
    return found


def contents(graph):
    return [[node.op for node in call.attrs["graph"].nodes] for call in host_calls(graph)]


@pytest.fixture
def free_calls(monkeypatch):
    monkeypatch.setattr(partitioner, "_FLOPS_PER_XLA_CALL", 0)


def test_xla_nodes_share_a_call_unless_a_path_leaves_it(free_calls):
    graph = partitioned(lambda x: ops.sin(ops.cos(ops.sin(x)) * ops.cos(x)))
    assert contents(graph) == [["sin", "cos", "cos"], ["sin"]]


def test_each_pytorch_node_has_a_call_of_its_own(free_calls):
    graph = partitioned(lambda x: ops.cos(ops.tanh(ops.tanh(ops.sin(x)))))
    assert contents(graph) == [["sin"], ["tanh"], ["tanh"], ["cos"]]
    assert [call.attrs["target"] for call in host_calls(graph)] == ["sin", "tanh", "tanh", "cos"]


def test_xla_gets_the_whole_of_a_graph_with_little_other_work():
    assert whole_graph_call(partitioned(lambda x: ops.sin(x) * 2)).attrs["target"] == "sin"
    assert whole_graph_call(partitioned(lambda x: ops.tanh(x) * 2)) is None


def test_xla_gets_the_whole_of_a_graph_whose_results_no_kernel_can_write(free_calls):
    graph = partitioned(lambda x: x * 2, has_type=lambda dtype: dtype != np.float32)
    assert whole_graph_call(graph) is not None
