"""Random graphs as machine code, at sizes that take several vectors, tasks and partial sums."""

import pytest

from kernel_support import MACHINES, seeds
from random_graphs import RandomGraph

SIZES = [(1, 2, 3, 5, 8, 9), (3, 16, 17, 33, 64), (2, 7, 130, 263), (2, 3, 40_001)]


@pytest.mark.parametrize("seed", seeds(60))
def test_generated_code_computes_what_the_graph_does(seed):
    sketch = RandomGraph(seed, SIZES[seed % len(SIZES)], most=130_000)
    sketch.check(sketch.outputs, sketch.updates, MACHINES[seed % len(MACHINES)])
