"""The formulas for complex arithmetic agree with NumPy's, on a graph and inside a kernel."""

import numpy as np
import pytest

from kernel_support import Sketch, assert_agree
from plan_support import run_plan
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes.rewrite import rewrite
from wholestep.ir.types import is_complex
from wholestep.ir.value import apply
from wholestep.lowering.fusion import complex_numbers
from wholestep.lowering.fusion.kernels import Target
from wholestep.lowering.fusion.planner import plan

COMPLEX64 = np.dtype(np.complex64)
FORMULAS = {
    "product": lambda z, w, x: z * w,
    "sum": lambda z, w, x: -z + w - (1 + 2j),
    "cast": lambda z, w, x: z * ops.cast(x, COMPLEX64),
    "select": lambda z, w, x: ops.select(x < 0, z, w),
    "view": lambda z, w, x: ops.reduce_sum(ops.transpose(z, (1, 0)) * w, [0]),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_graph_with_real_ends_keeps_no_complex_value(name):
    sketch = Sketch()
    a, b, c, d, x = (sketch.argument((4, 4)) for _ in range(5))
    result = FORMULAS[name](apply("complex", a, b), apply("complex", c, d), x)
    graph = sketch.graph([apply("real", result), apply("imag", result)])
    split = rewrite(graph, complex_numbers.rules)
    assert not any(is_complex(node.dtype) for node in split.nodes)
    assert_agree(run_graph(split, *sketch.data), run_graph(graph, *sketch.data))


@pytest.mark.parametrize("name", FORMULAS)
def test_a_planned_kernel_sees_only_real_numbers(name):
    sketch = Sketch()
    z, w = (sketch.given((x + 1j * x.T).astype(COMPLEX64)) for x in np.arange(32).reshape(2, 4, 4))
    result = FORMULAS[name](z, w, sketch.argument((4, 4)))
    graph = sketch.graph([result, ops.eq(z, w), ops.eq(z, z)])
    planned = plan(graph, Target(lambda node: False, lambda rows, length, _: length))
    assert not any(is_complex(x.dtype) for step in planned.steps for x in step.kernel.parameters)
    assert_agree(run_plan(planned, graph, *sketch.data), run_graph(graph, *sketch.data))
