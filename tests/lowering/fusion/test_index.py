"""Index arithmetic, against the same arithmetic on every position."""

import math

import numpy as np
import pytest

from kernel_support import Sketch, seeds
from plan_support import grid, index_at
from wholestep.ir.types import strides_of
from wholestep.lowering.fusion.expr import Bound
from wholestep.lowering.fusion.index import Axis, Index, of, split_axis, unflatten, weighted_sum

NUMBERS = (1, 2, 3, 4, 5, 6, 8, 12, 24)


def random_axes(sketch, names):
    return [Axis(name, sketch.choice(NUMBERS)) for name in names]


def random_indices(sketch, axes, count):
    """Each with its value at every position."""
    found = [(of(axis), positions) for axis, positions in grid(axes).items()]
    for _ in range(count):
        (a, x), (b, y) = sketch.choice(found[-3:]), sketch.choice(found)
        n, m, shift = sketch.choice(NUMBERS), sketch.choice(NUMBERS), sketch.between(-9, 9)
        step = sketch.choice(STEPS)
        found.append((step(a, b, n, m, shift), step(x, y, n, m, shift)))
    return found[len(axes) :]


STEPS = [
    lambda a, b, n, m, shift: a * n + b,
    lambda a, b, n, m, shift: a * shift + b * m,
    lambda a, b, n, m, shift: a + shift,
    lambda a, b, n, m, shift: a // n,
    lambda a, b, n, m, shift: a % n,
    lambda a, b, n, m, shift: a // n % m,
    lambda a, b, n, m, shift: a // n * n + a % n,
    lambda a, b, n, m, shift: a // (n * m) % 3 * m + a // n % m,
    lambda a, b, n, m, shift: a % n * m + a // n,
]


@pytest.mark.parametrize("seed", seeds(10))
def test_simplified_indices_keep_their_values_bounds_and_strides(seed):
    sketch = Sketch(seed)
    for _ in range(40):
        axes = random_axes(sketch, "ab")
        for index, values in random_indices(sketch, axes, 8):
            values = np.broadcast_to(values, [axis.size for axis in axes])
            assert (index_at(index, grid(axes)) == values).all(), index
            assert index.low <= values.min() and values.max() <= index.high, index
            for number, axis in enumerate(axes):
                if (stride := index.stride(axis)) is not None:
                    assert (np.diff(values, axis=number) == stride).all(), index
            bound = Bound(index, sketch.choice(NUMBERS))
            if (decided := bound.decided()) is not None:
                assert (((values >= 0) & (values < bound.size)) == decided).all(), bound


@pytest.mark.parametrize("seed", seeds(10))
def test_replacing_an_axis_is_composition(seed):
    sketch = Sketch(seed)
    for _ in range(40):
        old, new = (
            Axis("i", sketch.choice(NUMBERS) * sketch.choice(NUMBERS)),
            random_axes(sketch, "ab"),
        )
        outer, table = random_indices(sketch, [old], 5)[-1]
        inner, places = random_indices(sketch, new, 3)[-1]
        composed = outer.replace({old: inner % old.size}.__getitem__)
        assert (index_at(composed, grid(new)) == table[places % old.size]).all(), (outer, inner)
        parts, whole = split_axis(old, [outer])
        split = index_at(outer.replace({old: whole}.__getitem__), grid(parts))
        assert (np.broadcast_to(split, [x.size for x in parts]).ravel() == table).all(), outer


@pytest.mark.parametrize("shape", [(6,), (2, 3), (4, 1, 5), (2, 2, 2, 2), (3, 8, 7, 2)], ids=str)
def test_a_reshape_and_its_inverse_cancel(shape):
    flat = of(Axis("i", math.prod(shape)))
    assert weighted_sum(unflatten(flat, shape), strides_of(shape)) == flat
    position = tuple(of(Axis(f"a{number}", size)) for number, size in enumerate(shape))
    assert unflatten(weighted_sum(position, strides_of(shape)), shape) == position


def test_splitting_an_axis_leaves_a_transpose_without_division():
    axis = Axis("i", 60)
    offset = weighted_sum(unflatten(of(axis), (3, 4, 5)), (1, 3, 12))
    parts, whole = split_axis(axis, [offset])
    assert [x.size for x in parts] == [3, 4, 5]
    assert offset.replace(lambda _: whole) == Index(0, zip(parts, (1, 3, 12), strict=True))
