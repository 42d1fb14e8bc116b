"""Branches and loops as nested plans, with each buffer against an unreadable page."""

import random

import numpy as np
import pytest
from range_support import B, N, RangeProgram, graph_of

from kernel_support import MACHINES, assert_agree, seeds
from wholestep.ir import ops
from wholestep.ir.graph import Graph
from wholestep.ir.interpreter import run_graph
from wholestep.ir.ops import LoopInputs
from wholestep.ir.passes import expand_composites
from wholestep.ir.passes.loops import hoist_invariants
from wholestep.ir.types import BOOL, FLOAT32, INT64
from wholestep.lowering.fusion.kernels import HostCall, Nested

WIDTH = 70
RANGES = {"b": (2, 9), "n": (2, 6)}


def inner(function, *types):
    inputs = [ops.placeholder(*x) for x in types]
    return Graph.of(inputs, list(function(*inputs)))


class RandomBodies:
    """Every value is [B, WIDTH] and holds small whole numbers, so that results are exact."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def grown(self, values, weight, depth):
        values = list(values)
        for _ in range(self.random.randint(1, 3)):
            a, b = self.random.choices(values, k=2)
            table = ops.constant([self.random.randint(-2, 2) for _ in range(WIDTH)], FLOAT32)
            forms = [
                lambda a=a, b=b: [a - b],
                lambda a=a, table=table: [a * table],
                lambda a=a: [ops.reverse(a, [self.random.randrange(2)])],
                lambda a=a, b=b: [a + ops.reduce_sum(b, [self.random.randrange(2)], keep=True)],
                lambda a=a: [ops.matmul(a, weight + 1, transpose_b=self.random.random() < 0.5)],
            ]
            nested = [self.branch, self.until, self.loop] * (depth > 0)
            forms += [lambda f=f, a=a, b=b: f(a, b, weight, depth - 1) for f in nested]
            values += [ops.rem(x, 5) for x in self.random.choice(forms)()]
        return values

    def picked(self, count, values, weight, depth):
        """Some are the inputs themselves, swapped or repeated."""
        values = self.grown(values, weight, depth)
        return self.random.sample([values[-1], *self.random.choices(values, k=count - 1)], count)

    def branch(self, a, b, weight, depth):
        types = a.type, b.type, weight.type
        sides = (inner(lambda a, b, w: self.picked(2, [a, b], w, depth), *types) for _ in range(2))
        return ops.cond(ops.reduce_sum(a, [0, 1]) > 0, [a, b, weight], *sides)

    def until(self, a, b, weight, depth):
        def body(_, left, a, b, w):
            return left > 1, left - 1, *self.picked(2, [a, b], w, depth)

        left = ops.constant(self.random.randrange(3), INT64)
        operands = left > 0, left, a, b, weight
        return ops.while_loop(operands, inner(body, *(x.type for x in operands)))[2:]

    def loop(self, a, b, weight, depth):
        rows = ops.rem(ops.unsqueeze(a, 0) + ops.along(ops.cast(ops.iota(N), FLOAT32), 0, 3), 3)
        types = *[a.type] * 4, weight.type
        body = inner(lambda *xs: self.picked(4, xs[:-1], xs[-1], depth), *types)
        given = LoopInputs([a, b], [rows], [b, weight])
        *last, first, second = ops.loop(given, body, N, self.random.random() < 0.5)
        return *last, ops.reduce_sum(first * rows + second, [0])


@pytest.mark.parametrize("seed", seeds(6))
def test_random_nests_equal_the_interpreter_at_random_sizes(seed):
    bodies = RandomBodies(seed)
    outermost = [bodies.loop, bodies.until, bodies.branch][seed % 3]
    graph = graph_of(lambda *xs: outermost(*xs, 1), (B, WIDTH), (B, WIDTH), (WIDTH, WIDTH))
    program = RangeProgram(graph, RANGES, machine=MACHINES[seed % len(MACHINES)])
    program.check(graph, RANGES, count=3)
    kinds = {type(step.kernel) for step in program.program.plan.steps}
    assert Nested in kinds and HostCall not in kinds


@pytest.mark.parametrize("trips", [0, 2, 3, 9])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_back_end_that_does_not_claim_a_loop_gets_it_unrolled(trips, reverse):
    def function(first, rows):
        body = inner(lambda c, x: [c * 2 + x, c], first.type, first.type)
        given = LoopInputs([first], [rows], [])
        last, stack = ops.loop(given, body, 3, reverse, ops.constant(trips, INT64))
        return last, ops.narrow(stack, 0, 0, min(trips, 3))

    graph, data = graph_of(function, (), (3,)), (np.float32(1), np.arange(3, dtype=FLOAT32))
    unrolled = expand_composites(graph)
    assert not any(node.parts for node in unrolled.nodes)
    assert_agree(run_graph(unrolled, *data), run_graph(graph, *data), 0)


def test_an_inner_loop_that_may_never_end_stays_in_a_loop_that_may_never_start():
    flag = ops.placeholder(BOOL)
    endless = inner(lambda x: [x], flag.type)
    body = inner(lambda _, x: ops.while_loop([~x], endless), flag.type, flag.type)
    moved = hoist_invariants(ops.while_loop([flag, flag], body)[0].operands[0])
    assert [x.op for x in moved.operands] == ["input", "not"]
