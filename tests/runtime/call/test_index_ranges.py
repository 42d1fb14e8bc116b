"""Bounds on the inputs must never pass what the index checks themselves would fail."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import wholestep as ws
from wholestep.ir import ops, traits
from wholestep.ir.graph import Check
from wholestep.ir.interpreter import Interpreter
from wholestep.ir.types import INT32, INT64
from wholestep.lowering.fusion.ops import windows
from wholestep.runtime.call.index_ranges import Bounds, sufficient_bounds


def random_index(draw, inputs):
    x = ops.cast(draw.choice(inputs), INT64)
    for _ in range(draw.randrange(4)):
        small = draw.randint(-2, 3)
        x = draw.choice(
            [
                x + small,
                ops.iota(2) + x,
                ops.select(ops.ne(x, small), x, draw.randint(-1, 1)),
                ops.select(x < 1, x, ops.cast(draw.choice(inputs), INT64)),
                ops.pad(x, [(-1, 1, 0)], small),
                x * 2,
            ]
        )
    return x


def test_bounds_that_hold_imply_the_checks():
    draw, inputs = random.Random(0), [ops.placeholder(dtype, (2,)) for dtype in (INT64, INT32)]
    spared = 0
    for _ in range(400):
        passed = [
            ops.in_range(random_index(draw, inputs), draw.choice([0, -1]), draw.randint(3, 6))
            for _ in range(draw.randint(1, 2))
        ]
        bounds = sufficient_bounds([Check(x, "out of range") for x in passed])
        evaluate = Interpreter(inputs, passed)
        for _ in range(0 if bounds is None else 30):
            given = {x: np.array(draw.choices(range(-2, 6), k=2), x.dtype) for x in inputs}
            if all(x.hold(given[x.value]) for x in bounds):
                spared += 1
                assert all(evaluate(list(given.values())))
    assert spared > 500


def test_bounds_pass_through_every_view():
    x = ops.placeholder(INT64, (2, 1))
    views = [
        ops.reshape(x, (2,)),
        ops.transpose(x, (1, 0)),
        ops.broadcast(x, (2, 3)),
        ops.slice_region(x, [(1, 1, 1), (0, 1, 1)]),
        ops.reverse(x, (0,)),
        windows(x, 0, ((1, 1, 2, 1),)),
    ]
    assert {view.op for view in views} == traits.VIEW
    for view in views:
        assert sufficient_bounds([Check(ops.in_range(view, 0, 5), "")]) == [Bounds(x, 0, 5)]
        (elements,) = Interpreter([x], [view])([np.array([[3], [4]])])
        assert set(elements.flat) <= {3, 4}


@pytest.mark.parametrize("kind", [torch.tensor, np.array])
@pytest.mark.parametrize("shape", [(), (1, 1), (5,), (2, 3), (20, 20)])
def test_every_size_of_input_is_judged_alike(kind, shape):
    for last, exempt, expected in [
        *((0, None, True), (9, None, True), (10, None, False), (-1, None, False)),
        *((-100, -100, True), (-99, -100, False), (10, -100, False), (255, 255, True)),
    ]:
        given = np.full(shape, 3)
        given.flat[-1] = last
        assert Bounds(ops.placeholder(INT64, shape), 0, 10, exempt).hold(kind(given)) == expected


def test_shifted_labels_and_cache_positions_have_bounds():
    cache, position = torch.zeros(8), torch.tensor(0)

    def step(logits, labels):
        cache.index_copy_(0, torch.arange(3) + position, logits[0, :3])
        return F.cross_entropy(logits, F.pad(labels, (0, 1), value=-100)[1:])

    graph = ws.trace(step, torch.randn(4, 5), torch.zeros(4, dtype=torch.int64)).ir
    assert [x[1:] for x in sufficient_bounds(graph.checks)] == [(0, 6, None), (0, 5, -100)]
