"""Convolution and both of its gradients, directly and by Winograd's method."""

import numpy as np
import pytest

from kernel_support import MACHINES, Program, Sketch, assert_agree, seeds
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph
from wholestep.ir.ops.window import Window
from wholestep.ir.passes.direct_convolutions import direct_convolutions
from wholestep.ir.types import BFLOAT16, FLOAT32, FLOAT64
from wholestep.lowering.cpu.pipeline import prepare
from wholestep.lowering.fusion.kernels import Product

# Of the largest element.
WINOGRAD_ERROR = 5e-6


def window_of(size, stride=1, padding=0, dilation=1, rank=2):
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    return Window(*((setting,) * rank for setting in (size, stride, pair, dilation)))


def all_three(make, image, outputs, window, groups=1):
    """`make` gives a value for a shape."""
    x, weight = make(image), make((outputs, image[1] // groups, *window.size))
    result = ops.conv(x, weight, window, groups)
    grad = make(result.shape)
    return [
        result,
        ops.conv_input_grad(grad, weight, x.shape, window, groups),
        ops.conv_weight_grad(grad, x, weight.shape, window, groups),
    ]


@pytest.mark.parametrize("seed", seeds(30))
def test_random_windows(seed):
    sketch = Sketch(seed)
    rank = sketch.choice([1, 1, 2, 2, 2, 3])
    axes, spatial = [], []
    for _ in range(rank):
        size, stride = sketch.between(1, 6 - rank), sketch.between(1, 5 - rank)
        padding, dilation = (
            (sketch.between(0, 3), sketch.between(0, 3)),
            sketch.choice([1, 1, 2, 3]),
        )
        axes.append((size, stride, padding, dilation))
        least = max(dilation * (size - 1) + 1 - sum(padding), 1)
        spatial.append(least + sketch.between(0, 24 // rank**2))
    groups = sketch.choice([1, 1, 1, 2, 3, 9])
    inputs, outputs = (groups * sketch.choice([1, 1, 2, 3, 8, 17]) for _ in range(2))
    dtype = sketch.choice([FLOAT32, FLOAT32, FLOAT32, FLOAT64, BFLOAT16])
    make = sketch.choice([sketch.argument, sketch.argument, sketch.view])
    image, window = (sketch.between(1, 3), inputs, *spatial), Window(*zip(*axes, strict=True))
    results = all_three(lambda shape: make(shape, dtype), image, outputs, window, groups)
    sketch.check(results, machine=MACHINES[seed % len(MACHINES)])


LAYERS = {
    "stem": ((2, 3, 33, 31), 24, window_of(7, 2, 3), 1),
    "downsampling": ((3, 40, 14, 14), 72, window_of(3, 2, 1), 1),
    "pointwise": ((2, 70, 9, 9), 130, window_of(1), 1),
    "strided pointwise": ((2, 64, 8, 7), 32, window_of(1, 2), 1),
    "patches": ((2, 3, 18, 17), 20, window_of(4, 4), 1),
    "padded patches": ((2, 5, 9, 10), 7, window_of(2, 2, (1, 2)), 1),
    "depthwise": ((2, 37, 12, 11), 37, window_of(3, 1, 1), 37),
    "strided depthwise": ((2, 24, 13, 12), 24, window_of(5, 2, 2), 24),
    "depthwise with a multiplier": ((2, 6, 8, 8), 12, window_of(3, 1, 1), 6),
    "channels that conflict in the cache": ((1, 128, 5, 5), 128, window_of(3, 1, 2, 2), 1),
    "deep": ((2, 300, 4, 4), 50, window_of(3, 1, 1), 1),
    "causal": ((2, 16, 100), 24, window_of(4, 1, (6, 0), 2, rank=1), 1),
    "one position": ((1, 5, 3, 3), 4, window_of(3), 1),
    "padding wider than the window": ((1, 4, 3, 3), 5, window_of(2, 1, 4), 1),
    "no images": ((0, 32, 6, 6), 32, window_of(3, 1, 1), 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_common_and_extreme_layers(name):
    sketch = Sketch()
    machine = MACHINES[list(LAYERS).index(name) % len(MACHINES)]
    sketch.check(all_three(sketch.argument, *LAYERS[name]), machine=machine)


def test_layers_hand_images_to_each_other_and_update_their_weights():
    sketch, window = Sketch(), window_of(3, 1, 1)
    x, first, second = sketch.argument((2, 5, 9, 9)), *map(sketch.state, [(5, 5, 3, 3)] * 2)
    hidden = ops.maximum(ops.conv(x, first, window, 1) + sketch.argument((5, 1, 1)), 0)
    grad = ops.minimum(ops.maximum(ops.conv(hidden, second, window, 1) + x, -2), 2)
    back = ops.select(hidden > 0, ops.conv_input_grad(grad, second, x.shape, window, 1), 0)
    updates = {
        first: first - ops.conv_weight_grad(back, x, first.shape, window, 1),
        second: second - ops.conv_weight_grad(grad, hidden, second.shape, window, 1),
    }
    sketch.check([ops.reduce_sum(back, (0, 2, 3))], updates)


def multiplications(plan):
    kernels = (step.kernel for step in plan.steps if isinstance(step.kernel, Product))
    return sum(x.batch.size * x.rows.size * x.columns.size * np.prod(x.depth) for x in kernels)


@pytest.mark.parametrize(
    ("image", "outputs", "padding", "machine"),
    [
        ((4, 64, 16, 16), 64, 1, MACHINES[0]),
        ((3, 48, 19, 14), 80, 0, MACHINES[2]),
        ((2, 64, 15, 21), 48, (0, 2), MACHINES[1]),
        ((64, 64, 2, 2), 64, 1, MACHINES[3]),
    ],
)
def test_winograd_multiplies_less_and_rounds_little_more(image, outputs, padding, machine):
    sketch, window = Sketch(), window_of(3, 1, padding)

    def normal(shape):
        return sketch.given(sketch.random.standard_normal(shape, FLOAT32))

    results = all_three(normal, image, outputs, window)
    program = Program(sketch.graph(results), machine)
    assert multiplications(program.plan) < 0.5 * len(results) * results[0].size * image[1] * 9

    wide, arrays = Sketch(), iter(sketch.data)
    exact = all_three(lambda _: wide.given(next(arrays).astype(FLOAT64)), image, outputs, window)
    expected = [x.astype(FLOAT32) for x in run_graph(wide.graph(exact), *wide.data)]
    for at_end in (True, False):
        assert_agree(program.run(*sketch.data, at_end=at_end), expected, WINOGRAD_ERROR)


@pytest.mark.parametrize("name", [name for name in LAYERS if name != "no images"])
def test_a_weight_that_is_not_finite_spoils_only_the_gradients_that_it_reaches(name):
    sketch, (image, outputs, window, groups) = Sketch(), LAYERS[name]
    grad = sketch.argument((image[0], outputs, *window.output_shape(image[2:])))
    weight = sketch.argument((outputs, image[1] // groups, *window.size))
    sketch.data[1].flat[[0, weight.size // 3, -1]] = np.inf, np.nan, -np.inf
    sketch.data[0][sketch.data[0] == 0] = -0.0  # Not to be taken for padding.
    graph = sketch.graph([ops.conv_input_grad(grad, weight, image, window, groups)])
    machine = MACHINES[list(LAYERS).index(name) % len(MACHINES)]
    sketch.check(graph.outputs, machine=machine)
    assert_agree(run_graph(prepare(graph), *sketch.data), run_graph(graph, *sketch.data))


@pytest.mark.parametrize(
    ("image", "window"),
    [((4, 64, 16, 16), window_of(3, 1, 1)), ((64, 64, 2, 2), window_of(5, 1, 2))],
)
def test_a_convolution_that_is_marked_direct_is_exact(image, window):
    sketch = Sketch()
    graph = sketch.graph(all_three(sketch.argument, image, 64, window))
    assert any(node.op == "mix" for node in prepare(graph).nodes)
    graph = direct_convolutions(graph)
    assert not any(node.op == "mix" for node in prepare(graph).nodes)
    sketch.check(graph.outputs)
