"""`argsort` is stable, for each type, axis and length."""

import numpy as np
import pytest

from kernel_support import MACHINES, Sketch
from wholestep.ir import ops
from wholestep.ir.types import BFLOAT16

LENGTHS = (1, 2, 7, 64, 65, 3000)


@pytest.mark.parametrize("name", ["float16", "float32", "float64", BFLOAT16])
def test_floats_with_ties_and_special_values(name):
    sketch = Sketch()
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-40, -1e-40]
    pool = np.concatenate([special, sketch.random.normal(size=40)]).astype(name)
    rows = [sketch.given(sketch.random.choice(pool, (3, n))) for n in LENGTHS]
    sketch.check([ops.argsort(x, 1) for x in rows])


@pytest.mark.parametrize("name", ["uint8", "int16", "int32", "uint32", "int64", "uint64"])
def test_integers_over_their_whole_range(name):
    sketch, limits = Sketch(), np.iinfo(name)
    pool = sketch.random.integers(limits.min, limits.max, 500, name, endpoint=True)
    pool[:50], pool[50:100] = limits.min, limits.max
    sketch.check([ops.argsort(sketch.given(sketch.random.choice(pool, n)), 0) for n in LENGTHS])


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_each_axis_of_a_view(dtype):
    sketch = Sketch()
    x, flat, empty = (sketch.view(s, np.dtype(dtype)) for s in ((5, 70, 9), (90, 100), (4, 1)))
    results = [ops.argsort(y, axis) for y in (x, flat) for axis in range(y.ndim)]
    sketch.check([*results, ops.argsort(ops.narrow(empty, 1, 0, 0), 1)], machine=MACHINES[2])
