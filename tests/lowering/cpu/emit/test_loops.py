"""Reductions, scans, pooling and indexing, at sizes around those of vectors and partial sums."""

import numpy as np
import pytest

from kernel_support import MACHINES, Program, Sketch, machine_name, seeds
from wholestep.ir import ops
from wholestep.ir.ops.window import Window
from wholestep.ir.types import BFLOAT16, BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT64

REDUCED = [
    ((3,), (0,)),
    ((37, 67), (1,)),
    ((67, 37), (0,)),
    ((2, 32771), (1,)),
    ((1031, 3), (0,)),
    ((257, 515), (0,)),
    ((5, 31, 7, 3), (1, 3)),
    ((9, 14, 33), (0, 2)),
    ((4, 0), (1,)),
]


@pytest.mark.parametrize(("shape", "axes"), REDUCED, ids=str)
def test_reductions_count_each_element_once(shape, axes):
    sketch = Sketch()
    x, signs = sketch.argument(shape), sketch.given(sketch.random.choice([-1.0, 1.0], shape))
    # Away from zero, so that an unused lane would show.
    results = [ops.reduce("sum", x + 5, axes), ops.reduce("prod", signs, axes)]
    results += [ops.reduce("max", x - 9, axes), ops.reduce("min", x + 9, axes)]
    sketch.check(results, machine=MACHINES[REDUCED.index((shape, axes)) % len(MACHINES)])


@pytest.mark.parametrize("dtype", [BOOL, UINT8, INT32, INT64, UINT64, BFLOAT16], ids=str)
def test_reductions_of_other_types(dtype):
    sketch = Sketch()
    x = sketch.argument((5, 301), dtype, limit=100)
    kinds = ("max", "min") if dtype == BOOL else ("max", "min", "sum")
    sketch.check([ops.reduce(kind, x, [axis]) for kind in kinds for axis in (0, 1)])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_wins_wherever_it_lies_and_ties_go_to_the_first(axis):
    sketch = Sketch()
    x = sketch.argument((41, 41))
    np.fill_diagonal(sketch.data[0][:-3], np.nan)
    sketch.data[0][-1], sketch.data[0][-2], sketch.data[0][5, 20] = -np.inf, np.inf, np.nan
    results = [ops.reduce(kind, x, [axis]) for kind in ("max", "min", "sum")]
    results += [ops.arg_reduce(kind, x, axis) for kind in ("max", "min")]
    sketch.check([*results, ops.scan("max", x, axis)])


@pytest.mark.parametrize("shape", [(3_000_001,), (300_001, 3)], ids=str)
def test_a_long_sum_loses_few_digits(shape):
    sketch = Sketch()
    sketch.check([ops.reduce_sum(sketch.given(np.full(shape, 0.1, FLOAT32)), [0])], tolerance=1e-5)


@pytest.mark.parametrize("length", [1, 2, 17, 64, 1025])
def test_scans(length):
    sketch = Sketch()
    x, counts = sketch.argument((3, length)), sketch.argument((length, 2), INT64)
    sketch.check([ops.scan("sum", x, 1), ops.scan("prod", counts, 0), ops.scan("min", counts, 0)])


@pytest.mark.parametrize("machine", MACHINES[:3], ids=machine_name)
@pytest.mark.parametrize("shape", [(3, 5), (131, 67), (2, 16385), (3, 40_001)], ids=str)
def test_rows_that_take_several_passes(shape, machine):
    sketch = Sketch()
    x = sketch.given(sketch.random.standard_normal(shape, FLOAT32))
    mean, variance = ops.moments(ops.tanh(x), [1])
    normalized = (ops.tanh(x) - mean) * ops.rsqrt(variance)
    sketch.check([ops.softmax(x, 1), normalized], machine=machine, tolerance=1e-5)


@pytest.mark.parametrize("members", [2, 6, 16])
def test_groups_of_channels_that_lie_last(members):
    sketch = Sketch()
    image = ops.move_axis(sketch.argument((2, 9, 7, 4 * members)), -1, 1)
    groups = ops.reshape(image, (2, 4, members, 9, 7))
    centred = groups - ops.reduce_sum(groups, (2, 3, 4), keep=True)
    sketch.check([ops.move_axis(ops.reshape(centred, image.shape), 1, -1)])


@pytest.mark.parametrize("seed", seeds(16))
def test_pooling_and_its_gradients(seed):
    sketch, axes, spatial = Sketch(seed), [], []
    for _ in range(rank := sketch.choice([1, 2, 2, 3])):
        size, stride = sketch.between(1, 5 - rank), sketch.between(1, 5 - rank)
        dilation = sketch.between(1, 2)
        padding = sketch.between(0, size // 2), sketch.between(0, size // 2)
        axes.append((size, stride, padding, dilation))
        spatial.append(dilation * (size - 1) + sketch.between(1, 24 // rank**2 + 1))
    window, channels = Window(*zip(*axes, strict=True)), sketch.choice([1, 3, 19])
    x = sketch.argument((2, channels, *spatial))
    if seed % 2:
        x = ops.move_axis(sketch.argument((2, *spatial, channels)), -1, 1)
    best, index = ops.max_pool(x, window)
    grad = sketch.argument(best.shape)
    gradients = (
        ops.max_pool_grad(grad, index, x.shape, window),
        ops.sum_pool_grad(grad, x.shape, window),
    )
    results = [best, index, ops.sum_pool(x, window), *gradients]
    sketch.check(results, machine=MACHINES[seed % len(MACHINES)])


@pytest.mark.parametrize("width", [1, 19])
def test_wild_indices_touch_only_their_own_array(width):
    sketch = Sketch()
    wild = [-(2**63), -(2**32), -1, 0, 3, 3, 3, 6, 7, 2**31, 2**32 + 2, 2**63 - 1]
    index, x = sketch.given(np.array(wild)), sketch.argument((7, width), FLOAT64)
    updates = sketch.argument((len(wild), width), FLOAT64)
    results = [ops.scatter(x, updates, [index], [0], kind) for kind in ("add", "mul", "min", "max")]
    sketch.check([ops.gather(x, [index], [0]), ops.gather(x, [index], [1]), *results])


def test_a_large_scatter_loses_no_update():
    sketch = Sketch()
    table, index = sketch.state((5, 70)), sketch.argument((4000,), INT64)
    added = ops.scatter(table, sketch.argument((4000, 70)), [index], [0], "add")
    sketch.check([], {table: added}, MACHINES[2])


@pytest.mark.parametrize("dtype", [BOOL, UINT8, BFLOAT16, FLOAT32, INT64], ids=str)
def test_padding_and_joining_read_nothing_outside_their_parts(dtype):
    sketch = Sketch()
    x, y = sketch.argument((3, 13), dtype), sketch.argument((3, 6), dtype)
    padded = ops.pad(x, [(2, 1, 0), (40, 37, 0)], 1)
    spaced = ops.pad(ops.reverse(x, [1]), [(0, 0, 1), (3, 20, 2)])
    sketch.check([padded, spaced, ops.transpose(padded, (1, 0)), ops.concat([y, x, y], 1)])


def test_positions_beyond_32_bits():
    sketch, side = Sketch(), 100_003
    square = ops.reshape(ops.iota(side * side), (side, side))
    flat = ops.reshape(ops.transpose(square, (1, 0)), (side * side,))
    picked = ops.narrow(ops.pad(flat, [(5, 0, 0)], -1), 0, 2, 19, 2**29 + 1)
    places = [2 + n * (2**29 + 1) - 5 for n in range(1, 19)]
    (found,) = Program(sketch.graph([picked + sketch.given(0)])).run(*sketch.data)
    assert found.tolist() == [-1, *(n % side * side + n // side for n in places)]
