"""Matrix products at awkward sizes, in each orientation, and with what is fused into them."""

import itertools

import numpy as np
import pytest

from kernel_support import MACHINES, Sketch, machine_name, seeds
from wholestep.ir import ops
from wholestep.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from wholestep.lowering.fusion.kernels import Product

ORIENTATIONS = list(itertools.product((False, True), repeat=2))
# Around the widths of vectors, and the sizes of tiles, strips and blocks.
EDGES = (1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 23, 31, 32, 33, 47, 48, 49, 63, 65, 97, 129, 257)
LARGE = [
    (7, 1031, 9),
    (2, 4099, 300),
    (300, 4099, 2),
    (1031, 3, 17),
    (5, 9, 2053),
    (255, 257, 259),
    (193, 769, 131),
    (512, 512, 512),
    (49, 2051, 513),
    (1153, 521, 35),
]


def product(sketch, rows, depth, columns, orientation=(False, False), dtype=FLOAT32, batch=()):
    shapes = zip(((rows, depth), (depth, columns)), orientation, strict=True)
    a, b = (sketch.argument((*batch, *(x[::-1] if turn else x)), dtype) for x, turn in shapes)
    return ops.matmul(a, b, *orientation)


def products_in(plan):
    return [step for step in plan.steps if isinstance(step.kernel, Product)]


@pytest.mark.parametrize("seed", seeds(40))
def test_sizes_at_the_edges_of_tiles(seed):
    sketch = Sketch(seed)
    sizes = [sketch.choice(EDGES) for _ in range(3)]
    dtype = sketch.choice([FLOAT32, FLOAT32, FLOAT64])
    batch = sketch.choice([(), (), (3,), (2, 5)])
    result = product(sketch, *sizes, ORIENTATIONS[seed % 4], dtype, batch)
    sketch.check([result], machine=MACHINES[seed % len(MACHINES)])


@pytest.mark.parametrize("orientation", ORIENTATIONS, ids=str)
@pytest.mark.parametrize("sizes", LARGE, ids=str)
def test_deep_wide_and_tall_products(sizes, orientation):
    sketch, number = Sketch(), LARGE.index(sizes) + ORIENTATIONS.index(orientation)
    result = product(sketch, *sizes, orientation, FLOAT64 if number % 3 == 2 else FLOAT32)
    assert products_in(sketch.check([result], machine=MACHINES[number % len(MACHINES)]))


@pytest.mark.parametrize("seed", seeds(40))
def test_any_axes_of_any_views(seed):
    sketch = Sketch(seed)
    dtype = sketch.choice([FLOAT32, FLOAT32, FLOAT64, BFLOAT16])

    def group(counts):
        count = sketch.choice(counts)
        return [sketch.choice(EDGES[: 22 if count == 1 else 11]) for _ in range(count)]

    batch = [sketch.between(1, 3) for _ in range(sketch.choice([0, 0, 1, 2]))]
    depth, operands, contracted, batched = group([1, 1, 2]), [], [], []
    for _ in range(2):
        sizes = [*batch, *depth, *group([1, 1, 2])]
        order = sketch.random.permutation(len(sizes)).tolist()
        operands.append(sketch.view([sizes[axis] for axis in order], dtype))
        batched.append([order.index(n) for n in range(len(batch))])
        contracted.append([order.index(len(batch) + n) for n in range(len(depth))])
    sketch.check([ops.dot(*operands, contracted, batched)], machine=MACHINES[seed % len(MACHINES)])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, INT32, INT64], ids=str)
def test_other_element_types(dtype):
    sketch = Sketch()
    sketch.check([ops.cast(product(sketch, 19, 37, 21, dtype=dtype), dtype)])


@pytest.mark.parametrize("sizes", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1), (9, 1, 17)], ids=str)
def test_products_of_nothing_or_next_to_it(sizes):
    sketch = Sketch()
    sketch.check([product(sketch, *sizes) + 1])


@pytest.mark.parametrize("machine", MACHINES, ids=machine_name)
@pytest.mark.parametrize("sizes", [(50, 20, 37), (3, 700, 530), (530, 700, 3)], ids=str)
def test_an_epilogue_sees_each_finished_element_once(sizes, machine):
    sketch, (rows, _, columns) = Sketch(), sizes
    linear = product(sketch, *sizes, (False, True)) + sketch.argument([columns])
    scaled = ops.maximum(linear, 0) * sketch.argument([rows, 1]) + sketch.argument([rows, columns])
    total = sketch.state([rows, columns])
    outputs = [scaled, linear > 0, ops.cast(linear, BFLOAT16)]
    assert len(sketch.check(outputs, {total: total + linear}, machine).steps) == 1


@pytest.mark.parametrize("machine", MACHINES[:3], ids=machine_name)
@pytest.mark.parametrize("size", [17, 300])
def test_state_that_is_a_factor_is_read_before_it_is_written(size, machine):
    sketch = Sketch()
    left, right, both = (sketch.state([size, size]) for _ in range(3))
    x = sketch.argument([size, size])
    updates = {
        left: ops.matmul(left, x),
        right: right - ops.matmul(x, right, transpose_a=True),
        both: ops.matmul(both, both, transpose_b=True) + ops.transpose(both, (1, 0)),
    }
    sketch.check([ops.matmul(x, left)], updates, machine)


def test_a_chain_of_products_shares_memory_safely():
    sketch = Sketch()
    x = sketch.argument([70, 70], limit=1)
    for orientation in ORIENTATIONS:
        product = ops.matmul(x, sketch.argument([70, 70], limit=1), *orientation)
        x = ops.minimum(ops.maximum(product + x, -3), 3)
    sketch.check([x])


@pytest.mark.parametrize("orientation", ORIENTATIONS, ids=str)
def test_an_infinity_or_a_nan_reaches_only_its_own_row_and_column(orientation):
    sketch = Sketch()
    result = product(sketch, 13, 11, 19, orientation)
    for array in sketch.data:
        array[0, 0], array[-1, -1] = np.inf, np.nan
    sketch.check([result])


@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 3e-6), (FLOAT64, 1e-14)], ids=str)
def test_a_deep_sum_keeps_the_precision_of_its_type(dtype, tolerance):
    sketch = Sketch()
    a, b = (sketch.given(sketch.random.random((n, 200_000)).astype(dtype)) for n in (7, 9))
    sketch.check([ops.matmul(a, b, transpose_b=True)], tolerance=tolerance)
