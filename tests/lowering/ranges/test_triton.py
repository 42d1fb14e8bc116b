"""Triton kernels that take sizes, in the interpreter, which refuses an access outside a tensor."""

import pytest
from fuzz import sizes as random_programs
from range_support import B, M, N, RangeProgram, attention_graph, graph_of

from triton_support import DEVICE, IS_CHOSEN
from wholestep.ir import ops
from wholestep.ir.types import INT64
from wholestep.runtime.backends.triton.backend import cross_backend


def layer(x, weight, grad):
    x, grad = ops.reshape(x, (B * N, 20)), ops.reshape(grad, (B * N, 24))
    result = ops.reshape(ops.matmul(x, weight, transpose_b=True), (B, N, 24))
    return result, ops.matmul(grad, x, transpose_a=True), ops.reduce_sum(grad, [0])


LAYER = graph_of(layer, (B, N, 20), (24, 20), (B, N, 24))


def listing(graph, ranges, tolerance=0):
    program = RangeProgram(graph, ranges, DEVICE)
    program.check(graph, ranges, tolerance, count=3)
    return program.executable.listing()


@pytest.mark.parametrize("seed", range(100, 200 if IS_CHOSEN else 104))
def test_a_random_program_equals_eager_at_random_sizes(seed):
    assert random_programs.check(seed, DEVICE)


def test_a_layer_ends_the_programs_and_the_sums_that_a_call_does_not_need():
    source = listing(LAYER, {"b": (2, 3), "n": (2, 64)})
    assert "return\n" in source and "for start in range(0, end" in source


@pytest.mark.parametrize(("causal", "keys", "bias"), [(True, N, None), (False, M, (B, 1, 1, M))])
def test_attention_stops_at_the_real_queries_and_keys(causal, keys, bias):
    ranges = {"b": (1, 2), "n": (2, 40), "m": (2, 24)}
    assert "if first >= end" in listing(attention_graph(causal, keys, bias), ranges, 1e-5)


def test_attention_drops_what_it_would_at_the_exact_sizes():
    def dropped(x):
        settings = {"causal": False, "scale": 0.1, "stream": 0, "rate": 0.5}
        seed = ops.cast(ops.reduce_sum(x), INT64)
        return ops.results(ops.apply("dropout_attention", seed, x, x, x, **settings))[:1]

    assert "kept" in listing(graph_of(dropped, (B, 2, N, 8)), {"b": (1, 2), "n": (2, 24)}, 1e-5)


@pytest.mark.parametrize("graph", [LAYER, *[attention_graph(True, N, None)] * IS_CHOSEN])
def test_the_kernels_compile_for_a_gpu(graph):
    padded = RangeProgram(graph, {"b": (2, 4), "n": (17, 32)}, "ndarray").graph
    assert cross_backend("cuda:sm_80").compile(padded).serialize()
