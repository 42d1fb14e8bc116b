import dataclasses

import pytest
import torch

import wholestep as ws
from ir_support import checked, graph_of, op_counts
from support import batch, trainer
from wholestep.ir import ops
from wholestep.ir.passes import expand_composites
from wholestep.ir.passes.rewrite import rewrite
from wholestep.ir.verifier import verify
from wholestep.lowering.xla import prepare, products
from wholestep.lowering.xla.counters import vectorize_counters
from wholestep.lowering.xla.packing import PackedGraph
from wholestep.lowering.xla.update_order import order_updates_last


def oriented(build, *shapes):
    return checked(lambda graph: rewrite(graph, products.rules), graph_of(build, *shapes))


def test_a_large_weight_goes_on_the_left_of_a_few_rows():
    graph = oriented(lambda x, w: ops.matmul(x, w, transpose_b=True), (4, 256), (512, 256))
    assert [node.shape for node in graph.nodes if node.op == "dot"] == [(512, 4)]


def test_an_outer_product_is_a_multiplication():
    assert "dot" not in op_counts(oriented(ops.matmul, (4, 1), (1, 5)))


@pytest.fixture
def adam_step():
    graph = ws.trace(trainer(torch.optim.AdamW).step, *batch()).ir
    verify(graph)
    return dataclasses.replace(expand_composites(graph), checks=[])


def test_all_step_counters_share_each_power(adam_step):
    assert op_counts(adam_step)["pow"] == 3 * 4
    assert op_counts(checked(vectorize_counters, adam_step))["pow"] == 3


def test_a_whole_step_is_valid_and_unchanged_by_the_pipeline(adam_step):
    assert op_counts(checked(lambda graph: prepare(graph, "xla:cpu"), adam_step))["dot"] == 5


def test_updates_wait_only_if_a_large_weight_is_read_elsewhere(adam_step):
    assert op_counts(checked(order_updates_last, adam_step))["barrier"] == 1
    weight = torch.ones(100, 100)
    decay = ws.trace(lambda x: weight.mul_(x.sum(0)).size(), torch.ones(2, 100)).ir
    assert "barrier" not in op_counts(order_updates_last(decay))


def test_small_tensors_cross_in_one_buffer_per_type(adam_step):
    packed = PackedGraph(adam_step)
    verify(packed.graph)
    # The first weight, its gradient and its two moments are the only large ones.
    assert len(packed.resident) == 4
    assert [box.dtype.name for box in packed.outboxes] == ["float32"]
    assert len(packed.graph.inputs) == 4 + 1 + 3
