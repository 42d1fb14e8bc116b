"""Reductions, products, scatters and what is rewritten into them, against eager or the IR."""

import pytest
import torch
import torch.nn.functional as F
from fuzz import sizes as random_programs
from range_support import B, N, RangeProgram, attention_graph, graph_of

import wholestep as ws
from kernel_support import assert_agree
from random_graphs import RandomGraph
from support import assert_close, compile_whole
from triton_support import with_gradients
from wgpu_support import BASELINE, DEVICES, IS_CHOSEN, check, device_or_skip, run_sketch
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph


def whole(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).float()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(60 if IS_CHOSEN else 3))
def test_a_random_graph_gives_what_the_interpreter_does(seed, device):
    sketch = RandomGraph([seed, len(device)], (1, 2, 3, 5, 8, 33, 70), most=6000, steps=18)
    graph = sketch.graph(sketch.outputs, sketch.updates)
    found, _ = run_sketch(sketch, graph, device_or_skip(device))
    assert_agree(found, run_graph(graph, *sketch.data))


def test_a_norm_is_one_kernel():
    assert check(lambda x: F.layer_norm(x.tanh(), [300]), torch.randn(9, 300)).launches == 1


def test_mish_is_not_miscompiled_by_mesas_software_driver():
    check(F.mish, torch.linspace(-8, 8, 9))


def test_a_product_and_its_epilogue_are_one_kernel():
    def layer(x, weight, bias):
        return F.linear(x, weight, bias).relu()

    assert check(layer, whole(2, 37, 45), whole(70, 45), whole(70)).launches == 1


@pytest.mark.parametrize("depth", [600_000, *[458_752] * IS_CHOSEN])
def test_a_long_product_has_all_its_terms(depth):
    """Mesa's software driver would end a thread's loop after 65,535 iterations."""
    check(torch.mm, torch.ones(2, depth), torch.ones(depth, 2), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_convolution_and_pooling_have_eagers_gradients(device):
    def layer(x, weight):
        return F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 2)

    x, weight = torch.randn(2, 3, 9, 8), torch.randn(4, 3, 3, 3)
    check(with_gradients(layer), x, weight, device=device)


@pytest.mark.parametrize("device", DEVICES)
def test_colliding_scatters_match_eager(device):
    def scatters(x, index):
        wide, flags = x.long() * (2**32 - 1), x > 0
        return (
            x[:5].index_add(0, index, x),
            x[:5].scatter_reduce(0, index, x, "amax"),
            wide[:5].index_add(0, index, wide),
            wide[:5].scatter(0, index, wide),
            flags[:5].scatter(0, index, flags),
            x[:5].to(torch.int8).index_add(0, index, x.to(torch.int8)),
        )

    check(scatters, whole(3000), torch.randint(5, (3000,)), device=device)


def test_scans_and_short_sorts_are_kernels():
    x = whole(3, 21)
    x[1, 4] = torch.nan
    check(lambda x: (x.cumsum(1), x.sort(dim=1, stable=True)), x)


def test_random_numbers_are_those_of_the_cpu():
    def draw(x):
        return F.dropout(x, 0.3), torch.randint(2**40, (50,))

    results = []
    for device in ("cpu", device_or_skip(BASELINE)):
        torch.manual_seed(3)
        results.append((compiled := compile_whole(draw, device))(torch.ones(500)))
    assert_close(*results)
    assert ws.explain(compiled).fallbacks == []


def layer(x, weight, grad):
    x, grad = ops.reshape(x, (B * N, 20)), ops.reshape(grad, (B * N, 24))
    result = ops.reshape(ops.matmul(x, weight, transpose_b=True), (B, N, 24))
    return result, ops.matmul(grad, x, transpose_a=True), ops.reduce_sum(grad, [0])


@pytest.mark.parametrize(
    "graph",
    [
        graph_of(layer, (B, N, 20), (24, 20), (B, N, 24)),
        *[attention_graph(True, N, None)] * IS_CHOSEN,
    ],
)
def test_one_piece_of_code_serves_a_range_of_sizes(graph):
    ranges = {"b": (2, 3), "n": (2, 64)}
    program = RangeProgram(graph, ranges, device_or_skip(BASELINE).name)
    program.check(graph, ranges, 1e-5, count=4)
    assert "start < end" in program.executable.listing()


@pytest.mark.parametrize("seed", range(100, 160 if IS_CHOSEN else 101))
def test_a_random_program_equals_eager_at_random_sizes(seed):
    assert random_programs.check(seed, device_or_skip(DEVICES[seed % len(DEVICES)]).name)
