"""The formulas for complex arithmetic agree with NumPy's, on a graph and inside a kernel."""

import itertools

import numpy as np
import pytest

from kernel_support import MACHINES, Program, Sketch, assert_agree, seeds
from plan_support import run_plan
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph
from wholestep.ir.passes.rewrite import rewrite
from wholestep.ir.types import COMPLEX64, COMPLEX128, is_complex, real_dtype
from wholestep.ir.value import apply
from wholestep.lowering.fusion import complex_numbers
from wholestep.lowering.fusion.kernels import Target
from wholestep.lowering.fusion.planner import plan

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


@pytest.mark.parametrize("seed", seeds(10))
def test_the_cpu_computes_on_any_views_of_complex_numbers(seed):
    sketch, dtype = Sketch(seed), (COMPLEX64, COMPLEX128)[seed % 2]
    shape = sketch.between(1, 9), sketch.choice([1, 3, 16, 37])
    z, w, x = sketch.view(shape, dtype), sketch.view(shape, dtype), sketch.view(shape)
    index, state = sketch.given(np.array([0, shape[0] - 1, 0])), sketch.state(shape, dtype)
    z = ops.cast(z, COMPLEX64)
    results = [formula(z, ops.cast(w, COMPLEX64), x) for formula in [*FORMULAS.values()][:-1]]
    results += [ops.reduce_sum(w, [seed % 2]), ops.scan("sum", w, 1), ops.eq(w, state)]
    results += [ops.scatter(w, ops.gather(state, [index], [0]), [index], [0], "add")]
    results += [ops.pad(ops.concat([w, state], 1), [(1, 0, 1), (0, 2, 0)], 2j)]
    sketch.check(results, {state: state * w}, MACHINES[seed % len(MACHINES)])


@pytest.mark.parametrize(
    ("left", "right", "contract", "batch"),
    [
        ((20, 7), (7, 9), ([1], [0]), ([], [])),
        ((7, 3), (40, 7), ([0], [1]), ([], [])),
        ((4, 5, 6), (5, 8, 6), ([1], [0]), ([2], [2])),
        ((4, 5, 6), (6, 5), ([1, 2], [1, 0]), ([], [])),
        ((9,), (9,), ([0], [0]), ([], [])),
        ((3,), (4,), ([], []), ([], [])),
        ((3, 0), (0, 4), ([1], [0]), ([], [])),
    ],
)
def test_the_cpu_multiplies_complex_arrays(left, right, contract, batch):
    sketch = Sketch()
    a, b = sketch.argument(left, COMPLEX64), sketch.argument(right, COMPLEX64)
    sketch.check([ops.dot(a, b, contract, batch)])


@pytest.mark.parametrize("dtype", [COMPLEX64, COMPLEX128])
@pytest.mark.parametrize("op", ["abs", "div", "exp", "log", "sqrt"])
def test_the_cpu_agrees_on_functions_at_zeros_extremes_and_branch_cuts(op, dtype):
    limits, sketch = np.finfo(dtype), Sketch()
    edges = [0, 1, 0.3, 2.5, np.log(limits.max) + 0.2, limits.max / 4, limits.tiny * 8, np.inf]
    parts = [*edges, *(-float(x) for x in edges), np.nan]
    data = np.array([*itertools.product(parts, repeat=2)], real_dtype(dtype)).view(dtype)
    data = np.broadcast_arrays(data, data.T) if op == "div" else [data]
    graph = sketch.graph([apply(op, *map(sketch.given, data))])
    (found,), (wanted,) = Program(graph).run(*data), run_graph(graph, *data)
    for part in np.real, np.imag:
        with np.errstate(all="ignore"):
            allowed = 8 * limits.eps * np.nan_to_num(abs(wanted), posinf=0) + limits.tiny
            agrees = np.isclose(part(found), part(wanted), 8 * limits.eps, allowed, equal_nan=True)
        assert agrees.all(), [x[~agrees] for x in (*data, found, wanted)]


def test_an_update_through_view_as_real_is_one_kernel_on_the_cpu():
    sketch = Sketch()
    z, grad = sketch.state((64,), COMPLEX64), sketch.argument((64,), COMPLEX64)
    old, step = (ops.stack([ops.real(x), ops.imag(x)], 1) for x in (z, grad))
    new = ops.flatten(old * old - step * 0.5)
    updates = {z: ops.make_complex(*(ops.narrow(new, 0, part, 64, 2) for part in (0, 1)))}
    (only,) = sketch.check([], updates).steps
    assert [axis.size for axis in only.kernel.outer] == [64]
