from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.passes import expand_composites
from wholestep.ir.types import FLOAT32


def test_a_large_window_does_not_make_a_large_graph():

    x = ops.placeholder(FLOAT32, (1, 64, 64))
    window = ops.Window((64, 64), (64, 64), ((0, 0), (0, 0)), (1, 1))
    best, index = ops.max_pool(x, window)
    grads = (
        ops.max_pool_grad(best, index, x.shape, window),
        ops.sum_pool_grad(best, x.shape, window),
    )
    graph = Graph([Input(x, Role.ARGUMENT, "x")], [ops.sum_pool(x, window), *grads])
    assert len(expand_composites(graph).nodes) < 100
