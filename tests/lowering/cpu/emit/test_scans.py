"""Scans along each axis, and their rounding."""

import numpy as np
import pytest

from kernel_support import MACHINES, Program, Sketch
from wholestep.ir.types import FLOAT32
from wholestep.ir.value import apply


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "uint8"])
@pytest.mark.parametrize("kind", ["sum", "max", "min"])
def test_each_axis_of_a_view(kind, dtype):
    sketch = Sketch()
    x = sketch.view((70, 1, 5, 37), np.dtype(dtype))
    scans = [apply("scan", x, kind=kind, axis=axis) for axis in range(4)]
    sketch.check(scans, machine=MACHINES[2])


def test_a_running_sum_of_probabilities_never_decreases():
    sketch = Sketch()
    terms = (sketch.random.random(5000) ** 20).astype(FLOAT32)
    graph = sketch.graph([apply("scan", sketch.given(terms), kind="sum", axis=0)])
    (found,) = Program(graph).run(terms)
    np.testing.assert_array_equal(found, np.cumsum(terms, dtype=float).astype(FLOAT32))
