"""Convolutions in which most taps would meet only padding."""

import pytest

from kernel_support import MACHINES, Sketch
from wholestep.ir import ops
from wholestep.ir.ops.window import Window
from wholestep.lowering.fusion.kernels import Product

# The image, the window's size, its stride and its padding.
CASES = [
    ((1, 1), (3, 3), (1, 1), ((1, 1), (1, 1))),
    ((2, 2), (3, 3), (1, 1), ((1, 1), (1, 1))),
    ((2, 2), (3, 3), (2, 2), ((1, 1), (1, 1))),
    ((3, 2), (7, 5), (1, 2), ((3, 3), (2, 3))),
    ((3,), (9,), (2,), ((5, 4),)),
    ((1, 2, 2), (3, 3, 3), (1, 1, 1), ((1, 1),) * 3),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_padding_is_not_multiplied(case):
    (spatial, size, *rest), sketch = case, Sketch()
    window = Window(size, *rest, (1,) * len(size))
    x, weight = sketch.argument((5, 19, *spatial)), sketch.argument((11, 19, *size))
    y = ops.conv(x, weight, window, 1)
    grad = sketch.argument(y.shape)
    results = [y, ops.conv_input_grad(grad, weight, x.shape, window, 1)]
    plan = sketch.check(results, machine=MACHINES[CASES.index(case) % len(MACHINES)])
    kernels = [step.kernel for step in plan.steps if isinstance(step.kernel, Product)]
    assert sorted(kernel.columns.size for kernel in kernels) == sorted((x.size // 5, y.size // 5))
    sketch.check([ops.conv_weight_grad(grad, x, weight.shape, window, 1)])
