"""What becomes one kernel. Each plan is also run, and checked for races."""

import numpy as np
import pytest

from kernel_support import Sketch, assert_agree
from plan_support import checked_plan, run_plan
from wholestep.ir import ops
from wholestep.ir.graph import Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.types import FLOAT32, INT64
from wholestep.lowering.fusion import planner
from wholestep.lowering.fusion.kernels import Target


def kernels(sketch, outputs, updates=None):
    return [step.kernel for step in checked_plan(sketch, outputs, updates, tolerance=1e-5).steps]


def test_views_and_arithmetic_are_one_kernel():
    sketch = Sketch()
    x = ops.reshape(ops.transpose(sketch.argument((6, 10)), (1, 0)), (4, 15))
    padded = ops.pad(ops.reverse(ops.exp(x), [1]), [(1, 1, 0), (0, 2, 0)])
    assert len(kernels(sketch, [ops.tanh(padded + sketch.argument([17]))])) == 1


@pytest.mark.parametrize("function", [ops.softmax, ops.log_softmax])
def test_a_softmax_is_one_kernel_without_temporaries(function):
    sketch = Sketch()
    result = function(sketch.argument((4, 6, 50)) * 0.5 + sketch.argument((6, 50)), -1)
    plan = checked_plan(sketch, [result], tolerance=1e-5)
    assert (len(plan.steps), plan.scratch_bytes) == (1, 0)


def test_a_layer_norm_with_its_residual_and_statistics_is_one_kernel():
    sketch = Sketch()
    x = sketch.argument((3, 7, 64)) + sketch.argument((3, 7, 64))
    mean, variance = ops.moments(x, [2])
    scale = ops.rsqrt(variance + 1e-5)
    result = (x - mean) * scale * sketch.state([64]) + sketch.state([64])
    assert len(kernels(sketch, [result, x, mean, scale])) == 1


def test_adamw_passes_over_each_parameter_once_and_equal_ones_share_a_kernel():
    sketch, updates = Sketch(), {}
    rate = ops.cast(sketch.given(0.01, Role.NUMBER), FLOAT32)
    for _ in range(3):
        weight, first, grad = sketch.state((9, 20)), sketch.state((9, 20)), sketch.argument((9, 20))
        second = sketch.given(np.ones((9, 20), FLOAT32), Role.STATE)
        mean, square = first + (grad - first) * 0.1, second * 0.999 + grad * grad * 0.001
        step = rate * mean / (ops.sqrt(square) + 1e-8)
        updates |= {first: mean, second: square, weight: weight * (1 - rate * 0.1) - step}
    plan = checked_plan(sketch, [], updates, tolerance=1e-5)
    large = [step for step in plan.steps if step.kernel.outer]
    assert len(large) == 3 and len({step.kernel for step in large}) == 1
    assert plan.scratch_bytes < weight.type.nbytes


def test_a_product_takes_its_bias_and_activation_and_layers_share_it():
    sketch = Sketch()
    x = sketch.argument((5, 12))
    for _ in range(4):
        x = ops.tanh(ops.matmul(x, sketch.state((12, 12)), transpose_b=True) + sketch.state([12]))
    found = kernels(sketch, [x])
    assert (len(found), len(set(found))) == (4, 1)


def test_a_weight_is_updated_by_the_product_that_gives_its_gradient():
    sketch = Sketch()
    weight, x, grad = sketch.state((8, 12)), sketch.argument((5, 12)), sketch.argument((5, 8))
    updates = {weight: weight - ops.matmul(grad, x, transpose_a=True) * 0.5}
    assert len(kernels(sketch, [ops.matmul(grad, weight)], updates)) == 2


def test_sums_of_one_array_share_a_pass():
    sketch = Sketch()
    grad, x = sketch.argument((20, 32)), sketch.argument((20, 32))
    assert len(kernels(sketch, [ops.reduce_sum(grad, [0]), ops.reduce_sum(grad * x, [0])])) == 1


def test_a_lookup_is_fused_into_its_reader():
    sketch = Sketch()
    rows = ops.gather(sketch.state((9, 16)), [sketch.argument((3, 5), INT64)], [0])
    assert len(kernels(sketch, [rows + sketch.state((5, 16))])) == 1


def test_a_costly_value_is_computed_once_for_many_readers():
    sketch = Sketch()
    spread = ops.exp(ops.sin(sketch.argument([64]))) * sketch.argument((50, 64))
    plan = checked_plan(sketch, [spread], tolerance=1e-5)
    assert sum(step.work.flops for step in plan.steps) == spread.size + 2 * 64


def test_a_very_long_chain_needs_no_deep_recursion():
    sketch = Sketch()
    x, y = sketch.argument([4]), sketch.argument([4])
    for _ in range(1000):
        x = y - ops.reverse(x, [0])
    assert 1 < len(kernels(sketch, [x])) < 100


def test_many_writers_and_readers_of_one_buffer_need_no_edge_for_each_pair():
    sketch, count = Sketch(), 120
    whole = ops.concat([ops.neg(sketch.argument([3])) for _ in range(count)], 0)
    parts = [ops.reverse(ops.narrow(whole, 0, start, 5), [0]) for start in range(count)]
    plan = checked_plan(sketch, parts)
    assert len(plan.steps) > count
    assert sum(len(step.after) for step in plan.steps) < 8 * count


@pytest.mark.parametrize(("shape", "axis"), [((2, 4099), 1), ((4099, 3), 0), ((4, 2048, 2), 1)])
def test_too_many_partial_sums_are_summed_in_parts_too(shape, axis):
    sketch, target = Sketch(), Target(lambda node: False, lambda rows, length, _: 2)
    graph = sketch.graph([ops.reduce_sum(sketch.argument(shape), [axis])])
    planned = planner.plan(graph, target)
    assert len(planned.steps) == (2 if shape[axis] == 2048 else 4)
    assert_agree(run_plan(planned, graph, *sketch.data), run_graph(graph, *sketch.data))
