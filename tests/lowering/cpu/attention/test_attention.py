"""The attention kernels against the reference expansion."""

import re

import numpy as np
import pytest
from range_support import attention_and_gradients

from kernel_support import MACHINES, Program, Sketch, assert_agree, machine_for, seeds
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph
from wholestep.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT64
from wholestep.lowering.cpu.products.multipliers import TABLE
from wholestep.lowering.cpu.program import write_program
from wholestep.lowering.fusion.kernels import Library

LENGTHS = (12, 16, 17, 47, 64, 65, 130, 250)
WIDTHS = (1, 3, 8, 13, 32, 40, 72)


def both_directions(sketch, query, *others, causal=False, rate=0):
    grad = sketch.view((*query.shape[:3], others[1].shape[3]), query.dtype)
    seed = sketch.argument((), INT64, limit=2**62) if rate else None
    settings = {"causal": causal, "scale": 0.3 / query.shape[3] ** 0.5}
    return attention_and_gradients(grad, query, *others, seed=seed, rate=rate, **settings)


def whole_ops(plan):
    return [step.kernel.node.op for step in plan.steps if isinstance(step.kernel, Library)]


@pytest.mark.parametrize("seed", seeds(36))
def test_any_sizes_views_groups_masks_and_dropout(seed):
    sketch, rate = Sketch(seed), (0, 0, 0, 0, 0.1, 0.5, 0.9)[seed % 7]
    batch, key_heads, group = sketch.between(1, 2), sketch.between(1, 2), sketch.choice([1, 1, 3])
    queries, keys = sketch.choice(LENGTHS), sketch.choice((2, 5, *LENGTHS, 500))
    width, value_width = sketch.choice(WIDTHS), sketch.choice(WIDTHS)
    scores = batch, key_heads * group, queries, keys
    operands = [
        sketch.view((*scores[:3], width)),
        sketch.argument((batch, key_heads, keys, width)),
        ops.move_axis(sketch.argument((batch, keys, key_heads, value_width)), 1, 2),
    ]
    if seed % 3 == 0:
        operands.append(sketch.view(scores[sketch.between(0, 3) :]))
    results = both_directions(sketch, *operands, causal=seed % 2 == 1, rate=rate)
    plan = sketch.check(results, machine=MACHINES[seed % len(MACHINES)], tolerance=2e-5)
    assert whole_ops(plan) == ["dropout_" * bool(rate) + x for x in ("attention", "attention_grad")]


@pytest.mark.parametrize(("dtype", "rate"), [(FLOAT32, 0.3), (FLOAT32, 1), (BFLOAT16, 0.3)])
def test_dropout_counts_its_draws_over_hidden_keys_too(dtype, rate):
    sketch = Sketch()
    operands = [sketch.argument((2, 2, length, 8), dtype) for length in (20, 300, 300)]
    bias = sketch.given(np.where(np.arange(300) < 70, 0, -np.inf).astype(dtype))
    results = both_directions(sketch, *operands, bias, rate=rate)
    assert len(whole_ops(sketch.check(results, tolerance=2e-5 if dtype == FLOAT32 else 3e-2))) == 2


@pytest.mark.parametrize("seed", seeds(12))
def test_bfloat16_is_multiplied_as_it_is(seed):
    sketch, multiplier = Sketch(seed), TABLE[seed // 2 % 2]
    queries, keys = sketch.choice(LENGTHS), sketch.choice((3, *LENGTHS, 499))
    width, value_width = (sketch.choice([2, 8, 18, 40, 72]) for _ in range(2))
    shapes = (2, queries, width), (1, keys, width), (1, keys, value_width)
    operands = [sketch.argument((2, *shape), BFLOAT16) for shape in shapes]
    results = both_directions(sketch, *operands, causal=seed % 2 == 1, rate=0.3 * (seed % 3 == 0))
    plan = sketch.check(results, machine=(machine := machine_for(multiplier)), tolerance=2e-2)
    tiles = re.findall(r"define void @tile.*?\n}", write_program(plan, machine).text, re.DOTALL)
    assert tiles and all(multiplier.intrinsic in tile for tile in tiles)


def test_keys_that_are_hidden_from_some_queries_or_from_all():
    sketch = Sketch()
    bias = np.zeros((20, 600), FLOAT32)
    bias[3], bias[4, :500], bias[5, 100:], bias[:, 7] = (-np.inf,) * 4
    operands = [sketch.argument((1, 2, length, 8)) for length in (20, 600, 600)]
    sketch.check(both_directions(sketch, *operands, sketch.given(bias)), tolerance=2e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_score_spoils_its_own_row(poison):
    sketch = Sketch()
    bias = np.zeros((20, 300), FLOAT32)
    bias[3, 0] = bias[9, 299] = poison
    operands = [sketch.argument((1, 1, length, 8)) for length in (20, 300, 300)]
    output, _ = ops.attention(*operands, sketch.given(bias), causal=False, scale=0.1)
    (found,) = Program(sketch.graph([output])).run(*sketch.data)
    assert np.flatnonzero(np.isnan(found[0, 0]).any(1)).tolist() == [3, 9]


@pytest.mark.parametrize(
    ("dtype", "queries", "is_whole", "tolerance"),
    [(BFLOAT16, 40, True, 3e-2), (FLOAT64, 40, False, 1e-12), (FLOAT32, 5, False, 2e-5)],
)
def test_other_types_and_too_few_queries_for_a_panel(dtype, queries, is_whole, tolerance):
    sketch = Sketch()
    operands = [sketch.argument((2, 2, length, 16), dtype) for length in (queries, 33, 33)]
    plan = sketch.check(both_directions(sketch, *operands), tolerance=tolerance)
    assert bool(whole_ops(plan)) == is_whole


@pytest.mark.parametrize("rate", [0, 0.1])
def test_no_matrix_of_scores_is_stored(rate):
    sketch, length = Sketch(), 4096
    operands = [sketch.argument((1, 1, length, 16)) for _ in range(3)]
    code = Program(sketch.graph(both_directions(sketch, *operands, causal=True, rate=rate))).code
    assert code.scratch_bytes + code.thread_scratch_bytes < length * length // 4


@pytest.mark.parametrize("seed", seeds(20))
def test_a_few_queries_with_any_views_groups_types_and_masks(seed):
    sketch, dtype = Sketch(seed), (FLOAT32, FLOAT32, BFLOAT16, FLOAT16)[seed % 4]
    batch, key_heads, group = sketch.between(1, 2), sketch.between(1, 2), sketch.choice([1, 3])
    queries, keys = sketch.choice([1, 1, 2, 4]), sketch.choice((32, 33, 47, 130))
    width, value_width = sketch.choice([16, 48]), sketch.choice([16, 64])
    scores = batch, key_heads * group, queries, keys
    operands = [
        sketch.view((*scores[:3], width), dtype),
        sketch.view((batch, key_heads, keys, width), dtype),
        sketch.view((batch, key_heads, keys, value_width), dtype),
    ]
    if seed % 3 == 0:
        operands.append(sketch.view(scores[sketch.between(0, 3) :], dtype))
    elif seed % 3 == 1:
        seen = sketch.random.integers(0, keys + 1, (batch, 1, queries, 1))
        bias = sketch.given(np.where(np.arange(keys) < seen, 0, -np.inf).astype(dtype))
        operands.append(ops.broadcast(bias, scores))
    results = ops.attention(*operands, causal=seed % 7 == 6, scale=0.3 / width**0.5)
    tolerance = 2e-5 if dtype == FLOAT32 else 3e-2
    plan = sketch.check(results, machine=MACHINES[seed % len(MACHINES)], tolerance=tolerance)
    assert whole_ops(plan) == ["attention"]


@pytest.mark.parametrize("queries", [1, 20])
def test_the_unfilled_part_of_a_cache_is_never_read(queries):
    """It holds NaN here, which would spoil every row if it were."""
    sketch = Sketch()
    operands = [sketch.argument((2, 2, length, 16)) for length in (queries, 300, 300)]
    bias = sketch.given(np.zeros((queries, 300), FLOAT32))
    graph = sketch.graph(ops.attention(*operands, bias, causal=False, scale=0.1))
    program = Program(graph)
    for filled in (1, 16, 17, 100, 284, 299, 300):
        query, key, value, mask = (x.copy() for x in sketch.data)
        mask[:, filled:] = mask[1:, filled // 2] = -np.inf
        expected = run_graph(graph, query, key, value, mask)
        key[:, :, filled:] = value[:, :, filled:] = np.nan
        assert_agree(program.run(query, key, value, mask), expected, 2e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_score_spoils_its_own_row_among_a_few(poison):
    sketch = Sketch()
    bias = np.zeros((4, 300), FLOAT32)
    bias[1, 0] = bias[3, 299] = poison
    operands = [sketch.argument((1, 1, length, 16)) for length in (4, 300, 300)]
    output, _ = ops.attention(*operands, sketch.given(bias), causal=False, scale=0.1)
    (found,) = Program(sketch.graph([output])).run(*sketch.data)
    assert np.flatnonzero(np.isnan(found[0, 0]).any(1)).tolist() == [1, 3]
