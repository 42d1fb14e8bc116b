"""One piece of code at many sizes, with every argument and output against an unreadable page."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from fuzz import sizes as random_programs
from range_support import B, M, N, RangeProgram, attention_graph, graph_of

import wholestep as ws
from kernel_support import MACHINES, machine_for, machine_name, multiplier_name, seeds
from wholestep.ir import ops
from wholestep.ir.graph import Role
from wholestep.ir.types import BFLOAT16, FLOAT32, INT8, INT32
from wholestep.lowering.cpu.products.multipliers import TABLE
from wholestep.lowering.fusion.kernels import Library, Loops, Product


def check(graph, ranges, machine=MACHINES[0], tolerance=0):
    """Gives the kernels."""
    program = RangeProgram(graph, ranges, machine=machine)
    program.check(graph, ranges, tolerance)
    return [step.kernel for step in program.program.plan.steps]


@pytest.mark.parametrize("seed", seeds(16))
def test_a_random_program_equals_eager_at_random_sizes(seed):
    assert "equal" in random_programs.check(seed)


@pytest.mark.parametrize("machine", MACHINES[:3], ids=machine_name)
def test_a_layer_and_its_gradients_skip_the_padding_of_both_sizes(machine):
    def layer(x, weight, grad):
        x, grad = ops.reshape(x, (B * N, 200)), ops.reshape(grad, (B * N, 150))
        result = ops.reshape(ops.matmul(x, weight, transpose_b=True), (B, N, 150))
        return result, ops.matmul(grad, x, transpose_a=True), ops.reduce_sum(grad, [0])

    graph = graph_of(layer, (B, N, 200), (150, 200), (B, N, 150))
    kernels = check(graph, {"b": (2, 8), "n": (2, 96)}, machine)
    forward, backward = (x for x in kernels if isinstance(x, Product))
    assert [x.axis for x in forward.extents] == [forward.rows] * 2
    assert {x.axis for x in backward.extents} == {*backward.depth_axes}
    assert all(x.extents for x in kernels if isinstance(x, Loops))


@pytest.mark.parametrize("turned", [*itertools.product([False, True], repeat=2)], ids=str)
@pytest.mark.parametrize("sizes", [(N, M, 40), (70, N, M), (N, 300, M), (130, 140, N * 5)], ids=str)
def test_a_product_takes_any_of_its_sizes_at_run_time(sizes, turned):
    rows, columns, depth = sizes
    left, right = ((rows, depth), (depth, columns))
    shapes = [(B, *x[:: -1 if flip else 1]) for x, flip in zip((left, right), turned, strict=True)]
    graph = graph_of(lambda a, b: [ops.matmul(a, b, *turned)], *shapes)
    machine = MACHINES[(sum(turned) + len(str(sizes))) % len(MACHINES)]
    kernels = check(graph, {"b": (2, 3), "n": (2, 100), "m": (2, 72)}, machine)
    (product,) = (x for x in kernels if isinstance(x, Product))
    assert len(product.extents) == 1 + sum(not isinstance(size, int) for size in sizes)


@pytest.mark.parametrize(
    ("causal", "keys", "bias"),
    [
        (False, M, None),
        (True, N, None),
        (True, M, None),
        (False, M, (B, 1, 1, M)),
        (False, 20, (N, 20)),
    ],
    ids=str,
)
def test_attention_and_its_gradient_stop_at_the_real_queries_and_keys(causal, keys, bias):
    ranges = {"b": (2, 3), "n": (2, 128), "m": (2, 256)}
    kernels = check(attention_graph(causal, keys, bias), ranges, MACHINES[2], tolerance=1e-5)
    libraries = [x for x in kernels if isinstance(x, Library)]
    assert [len(x.extents) for x in libraries] == [3 - isinstance(keys, int)] * 2
    assert all(len(x.operands) % 3 == bool(bias) for x in libraries)


@pytest.mark.parametrize(("causal", "keys"), [(False, M), (True, N), (False, 20)], ids=str)
def test_attention_drops_what_it_would_at_the_exact_sizes(causal, keys):
    ranges = {"b": (2, 3), "n": (2, 80), "m": (2, 256)}
    kernels = check(attention_graph(causal, keys, None, rate=0.4), ranges, tolerance=1e-5)
    assert sum(isinstance(x, Library) for x in kernels) == 2


@pytest.mark.parametrize("bias", [(), [(B, 1, 1, M)]])
def test_attention_for_one_query_stops_at_the_real_keys(bias):
    def decode(query, key, value, *bias):
        bias = [ops.broadcast(x, (B, 4, 1, M)) for x in bias]
        return ops.attention(query, key, value, *bias, causal=False, scale=0.1)

    graph = graph_of(decode, (B, 4, 1, 16), (B, 2, M, 16), (B, 2, M, 32), *bias)
    kernels = check(graph, {"b": (2, 3), "m": (2, 64)}, MACHINES[2], tolerance=1e-5)
    assert [len(x.extents) for x in kernels if isinstance(x, Library)] == [2]


def test_a_long_sum_leaves_out_whole_parts():
    graph = graph_of(lambda x: [ops.reduce_sum(x * x, [0, 1]), ops.reduce_sum(x)], (B, N, 600))
    kernels = check(graph, {"b": (2, 4), "n": (2, 256)})
    assert len(kernels) > 2 and all(x.extents for x in kernels)


def test_scans_and_sorts_skip_the_rows_of_the_padding():
    def lines(x):
        return *(ops.scan("sum", x, axis) for axis in range(3)), ops.argsort(x, 2)

    kernels = check(graph_of(lines, (B, N, 70)), {"b": (1, 4), "n": (1, 12)}, MACHINES[3])
    assert [len(x.extents) for x in kernels if isinstance(x, Library)] == [2] * 4


@pytest.mark.parametrize("channels", [3, 32])
def test_convolutions_take_the_batch_and_the_image_size_at_run_time(channels):
    weight = torch.randint(-2, 3, (32, channels, 3, 3)).float().requires_grad_()

    def step(x):
        x = x.clone().requires_grad_()
        y = F.max_pool2d(F.conv2d(x, weight, padding=1) + torch.arange(x.shape[3]) / 4, 2)
        return [y.detach(), *torch.autograd.grad(y.mean((2, 3)).sum() * y.shape[2], [x, weight])]

    dynamic = {0: {0: "b", 2: "h", 3: "w"}}
    (case, *_) = ws.trace(step, torch.ones(3, channels, 10, 14), dynamic=dynamic).cases
    program = RangeProgram(case.ir, {"b": (2, 4), "h": (4, 16), "w": (4, 24)})
    for b, h, w in (4, 16, 24), (2, 4, 5), (3, 11, 18):
        x = torch.randn(b, channels, h, w, generator=torch.Generator().manual_seed(h))
        found = program.run_case(case, {"b": b, "h": h, "w": w}, [x])
        torch.testing.assert_close(found, step(x), rtol=1e-3, atol=1e-3)
    products = [x.kernel for x in program.program.plan.steps if isinstance(x.kernel, Product)]
    assert products and all(x.extents for x in products)


@pytest.mark.parametrize(
    "multiplier", [TABLE[0], TABLE[3], TABLE[6], None], ids=lambda x: x and multiplier_name(x)
)
@pytest.mark.parametrize("rows", [(B, N), (N,)], ids=str)
def test_narrow_products_take_their_sizes_at_run_time(multiplier, rows):
    narrow = INT8 if multiplier and multiplier.total == INT32 else BFLOAT16
    wide, count = multiplier.total if multiplier else FLOAT32, math.prod(rows)

    def layer(x, weight, grad):
        x, weight, grad = (ops.cast(ops.cast(y, narrow), wide) for y in (x, weight, grad))
        x, grad = ops.reshape(x, (count, 72)), ops.reshape(grad, (count, 52))
        result = ops.matmul(x, weight, transpose_b=True)
        others = ops.matmul(grad, weight), ops.matmul(grad, x, transpose_a=True)
        return result, *others, ops.matmul(x, x, transpose_b=True)

    graph = graph_of(layer, (*rows, 72), (52, 72), (*rows, 52))
    x, weight, grad = graph.inputs
    graph = replace(graph, inputs=[x, replace(weight, role=Role.STATE), grad])
    machine = machine_for(multiplier) if multiplier else MACHINES[0]
    kernels = check(graph, {"b": (2, 3), "n": (2, 40)}, machine)
    assert sum(isinstance(x, Product) and bool(x.computed) for x in kernels) >= 2
