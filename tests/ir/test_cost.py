import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import wholestep as ws
from ir_support import graph_of
from wholestep.ir import cost, ops


def test_products_count_as_in_pytorchs_flop_counter():
    net = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.Flatten(), nn.Linear(36, 5))
    x = torch.randn(2, 3, 8, 8, requires_grad=True)

    def step(x):
        net(x).square().sum().backward()

    graph = ws.trace(step, x).ir
    with FlopCounterMode(display=False) as counter:
        step(x)
    products = [node for node in graph.nodes if node.op == "dot" or node.op.startswith("conv")]
    assert sum(map(cost.flops, products)) == counter.get_total_flops()


@pytest.mark.parametrize("rate", [0, 0.5])
def test_attention_counts_both_of_its_products(rate):
    q = torch.randn(2, 3, 5, 8)
    graph = ws.trace(F.scaled_dot_product_attention, q, q, q, kwargs={"dropout_p": rate}).ir
    assert sum(map(cost.flops, graph.nodes)) == 2 * (2 * 2 * 3 * 5 * 5 * 8)


def test_views_move_nothing_and_keep_their_base_alive():
    def build(x):
        first = ops.transpose(ops.exp(x), (1, 0))
        return ops.reduce_sum(ops.sin(ops.cos(first)) + first)

    graph = graph_of(build, (10, 10))
    assert sum(map(cost.bytes_moved, graph.nodes)) == 400 * (2 + 2 + 2 + 3 + 1) + 4
    assert cost.peak_temporary_bytes(graph) == 3 * 400
