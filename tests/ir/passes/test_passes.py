import random

import numpy as np
import pytest

from ir_support import checked, graph_of, op_counts
from wholestep.ir import ops
from wholestep.ir.graph import Check, Graph, Input, Role
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes import expand_composites, simplify
from wholestep.ir.passes.checks import ALL_PASSED, gate_on_checks, split_checks
from wholestep.ir.passes.merge_products import merge_sibling_products, merge_summed_products
from wholestep.ir.passes.rewrite import merge_common_subexpressions
from wholestep.ir.types import FLOAT16, FLOAT32, FLOAT64, INT64


def simplified(build, *shapes, **options):
    return op_counts(checked(simplify, graph_of(build, *shapes, **options)))


def test_unused_values_are_no_part_of_a_graph():
    assert op_counts(graph_of(lambda x: (ops.exp(x), -x)[1], (2,))) == {"neg": 1}


def test_needless_updates_and_checks_are_dropped():
    x = ops.placeholder(FLOAT32, (3,))
    safe = Check(ops.in_range(ops.arg_reduce("max", x, 0), 0, 3), "cannot fail")
    unsafe = Check(ops.in_range(ops.arg_reduce("max", x, 0), 0, 2), "can fail")
    graph = simplify(Graph([Input(x, Role.STATE, "x")], [], {x: x * 1}, [safe, unsafe, unsafe]))
    assert not graph.updates
    assert [check.message for check in graph.checks] == ["can fail"]


def test_equal_expressions_are_computed_once():
    graph = graph_of(lambda x: ops.exp(-x) + ops.exp(-x), (2,))
    assert op_counts(checked(merge_common_subexpressions, graph)) == {"neg": 1, "exp": 1, "add": 1}


def test_constants_fold_unless_they_are_large():
    def ramp(x):
        return x + ops.sqrt(ops.cast(ops.iota(x.size), FLOAT32))

    assert simplified(ramp, (8,)) == {"constant": 1, "add": 1}
    assert simplified(ramp, (100_000,))["sqrt"] == 1


def test_neutral_operations_vanish():
    assert not simplified(lambda x: ops.neg(-((x + 0) * 1 / 1 - 0)), (2,))
    assert not simplified(lambda x: ops.cast(ops.cast(x, FLOAT64), FLOAT32), (2,))


def test_identities_that_nan_or_rounding_break_are_not_used():
    assert simplified(lambda x: x * 0, (2,))["mul"] == 1
    assert simplified(lambda x: x - x, (2,))["sub"] == 1
    assert simplified(lambda x: ops.cast(ops.cast(x, FLOAT16), FLOAT32), (2,))["cast"] == 2


def test_a_read_after_writes_finds_the_value_that_was_written():
    def build(x, a, b):
        x = ops.update_slice(ops.update_slice(x, a, [(0, 2, 1)]), b, [(2, 2, 1)])
        return ops.narrow(x, 0, 0, 2), ops.narrow(x, 0, 4, 2)

    assert simplified(build, (6,), (2,), (2,)) == {"slice": 1}


def test_transposes_fold_into_matrix_products():
    def build(a, b):
        return ops.transpose(ops.matmul(ops.transpose(a, (1, 0)), b), (1, 0))

    assert simplified(build, (3, 2), (3, 4)) == {"dot": 1}


@pytest.mark.parametrize("offset", [0, 5, -9])
def test_the_sum_of_a_one_hot_row_is_its_entry_if_the_index_is_in_range(offset):
    def build(entries):
        index = ops.cast(entries, INT64) + offset
        return ops.reduce_sum(ops.select(ops.eq(ops.positions((4, 7), 1), index), entries, 0), [1])

    assert "reduce" not in simplified(build, (4, 1))


def random_region(shape, choose):
    steps = [choose.randint(1, 2) for _ in shape]
    starts = [choose.randrange(size) for size in shape]
    most = [
        (n - start - 1) // step + 1 for n, start, step in zip(shape, starts, steps, strict=True)
    ]
    return list(zip(starts, [choose.randint(max(n - 1, 1), n) for n in most], steps, strict=True))


def random_movement(x, choose):
    region, axis = random_region(x.shape, choose), choose.randrange(x.ndim)
    piece = ops.slice_region(x, region)
    return choose.choice(
        [
            lambda: piece,
            lambda: ops.update_slice(x, piece * 2, region),
            lambda: ops.update_slice(ops.full_like(x, 7), piece, region),
            lambda: ops.transpose(x, choose.sample(range(x.ndim), x.ndim)),
            lambda: ops.reshape(x, choose.sample(x.shape, x.ndim)),
            lambda: ops.concat([x, -x], axis),
            lambda: ops.broadcast(ops.narrow(x, axis, 0, 1), x.shape) + 1,
            lambda: ops.reverse(x, [axis]),
        ]
    )()


def test_random_chains_of_views_keep_their_meaning():
    choose = random.Random(0)

    def build(x):
        for _ in range(7):
            x = random_movement(x, choose)
        return x

    for _ in range(300):
        checked(simplify, graph_of(build, (4, 6, 5)))


def test_a_very_deep_graph_meets_no_recursion_limit():
    def build(x):
        for _ in range(10_000):
            x = ops.sin(x) * 1
        return x

    assert simplified(build, (1,)) == {"sin": 10_000}


def test_only_unclaimed_composites_are_expanded():
    graph = graph_of(lambda x: (ops.softmax(x, 1), *ops.moments(x, [0])), (2, 3))
    counts = op_counts(checked(lambda g: expand_composites(g, lambda x: x.op == "softmax"), graph))
    assert (counts["softmax"], counts["moments"]) == (1, 0)


def test_independent_products_with_one_weight_merge_and_dependent_ones_do_not():
    def build(weight, *frames):
        state = ops.matmul(frames[0], weight)
        for frame in frames[1:]:
            state = ops.matmul(frame, weight) + ops.matmul(ops.tanh(state), weight)
        return state

    graph = graph_of(build, (3, 3), *[(2, 3)] * 4)
    assert op_counts(checked(merge_sibling_products, graph))["dot"] == 1 + 3


def test_a_sum_of_products_becomes_one_and_a_shared_term_stays():
    def build(*xs):
        products = [ops.matmul(x, -x, transpose_a=True) for x in xs]
        return sum(products[1:], products[0]), products[0], sum(ops.reduce_sum(x, [0]) for x in xs)

    counts = op_counts(checked(merge_summed_products, graph_of(build, *[(2, 3)] * 6)))
    assert (counts["dot"], counts["reduce"]) == (2, 1)


def test_cheap_checks_go_to_the_host_and_the_others_gate_the_update():
    state, index = ops.placeholder(FLOAT32, (2, 2)), ops.placeholder(INT64)
    cheap = Check(ops.in_range(index, 0, 2), "cheap")
    costly = Check(ops.reduce("min", ops.matmul(state, state) > 0), "costly")
    inputs = [Input(state, Role.STATE, "state"), Input(index, Role.ARGUMENT, "index")]
    on_host, rest = split_checks(Graph(inputs, [], {state: state + 1}, [cheap, costly]))
    assert (on_host, rest.checks) == ([cheap], [costly])
    for fill, status, after in ((1, ALL_PASSED, 2), (0, 0, 0)):
        found, update = run_graph(gate_on_checks(rest), np.full((2, 2), fill, "f"), np.array(0))
        assert (found, update.tolist()) == (status, [[after] * 2] * 2)
