"""The FFT kernel, and the passes that lead to it, against NumPy."""

import math

import numpy as np
import pytest

from kernel_support import MACHINES, Program, Sketch, seeds
from wholestep.ir import ops
from wholestep.ir.types import COMPLEX64, COMPLEX128, FLOAT32, real_dtype
from wholestep.lowering.cpu.fourier.lengths import operand_size, radices
from wholestep.lowering.fusion.kernels import Library

KINDS = "fft", "ifft", "rfft", "irfft"


def transformed(sketch, kind, lines, length, dtype=COMPLEX64):
    x = sketch.view(
        (*lines, operand_size(kind, length)), real_dtype(dtype) if kind == "rfft" else dtype
    )
    return ops.fourier(kind, x, -1, length)


def transforms_in(plan):
    return [step.kernel.node for step in plan.steps if isinstance(step.kernel, Library)]


def test_the_radices_of_a_length_multiply_to_it():
    assert all(math.prod(radices(points)) == points for points in range(1, 3000))


@pytest.mark.parametrize("seed", seeds(32))
def test_any_kind_length_view_and_type(seed):
    sketch, dtype = Sketch(seed), COMPLEX128 if seed % 3 == 0 else COMPLEX64
    length = sketch.choice([1, 2, 4, 6, 7, 8, 9, 16, 20, 26, 32, 45, 64, 96, 128, 154, 400])
    lines = sketch.choice([(), (3,), (16,), (2, 9), (3, 8), (70,)])
    result = transformed(sketch, KINDS[seed % 4], lines, length, dtype)
    tolerance = 1e-14 if dtype == COMPLEX128 else 1e-6
    plan = sketch.check([result], machine=MACHINES[seed % len(MACHINES)], tolerance=tolerance)
    assert len(transforms_in(plan)) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("lines", "length"), [((5,), 74), ((), 1031), ((2,), 3000), ((4,), 20480)])
def test_long_lines_and_large_prime_factors(kind, lines, length):
    sketch = Sketch()
    plan = sketch.check([transformed(sketch, kind, lines, length)], tolerance=2e-6)
    assert len(transforms_in(plan)) > 1


@pytest.mark.parametrize("seed", seeds(40))
def test_any_slices_pads_and_writes_around_transforms(seed):
    sketch = Sketch(seed)
    x, results = sketch.argument((3, 6, 8), COMPLEX128), []

    def region():
        starts = [sketch.between(0, size - 1) // 2 for size in x.shape]
        return [
            (n, sketch.between(1, size - n), 1) for n, size in zip(starts, x.shape, strict=True)
        ]

    for step in (
        "pad",
        "fft",
        *(sketch.choice([*KINDS, "pad", "slice", "write", "zeros", "scale"]) for _ in range(5)),
    ):
        axis = sketch.between(0, 2)
        if step in KINDS:
            length = (
                2 * x.shape[axis] - sketch.between(1, 2) or 1 if step == "irfft" else x.shape[axis]
            )
            x = ops.cast(
                ops.fourier(step, ops.real(x) if step == "rfft" else x, axis, length), x.dtype
            )
        elif step == "pad":
            x = ops.pad(
                x,
                [
                    (sketch.choice([0, 0, 2]), sketch.choice([0, 3, 29]), 0)
                    if a == axis
                    else (0, 1, 0)
                    for a in range(3)
                ],
            )
        elif step == "slice":
            results += [ops.imag(x)] * sketch.choice([0, 0, 1])
            x = ops.slice_region(x, region())
        elif step == "scale":
            x = x * 0.5j + sketch.choice([0, 1])
        else:
            part = region()
            x = ops.update_slice(
                x if step == "write" else ops.full_like(x, 0), -ops.slice_region(x, part), part
            )
    # The offset gives each result a scale, even one that is zero but for rounding.
    results = [
        y + 1 for y in (*results, ops.slice_region(ops.real(x) if seed % 2 else x, region()))
    ]
    sketch.check(results, tolerance=1e-10)


def test_only_the_modes_that_are_kept_are_transformed():
    sketch = Sketch()
    spectrum = ops.fourier("fft", ops.fourier("rfft", sketch.argument((5, 32, 32)), 2, 32), 1, 32)
    low = ops.slice_region(spectrum, [(0, 5, 1), (0, 4, 1), (0, 3, 1)])
    padded = ops.pad(low, [(0, 0, 0), (0, 28, 0), (0, 29, 0)])
    image = ops.real(ops.fourier("ifft", ops.fourier("ifft", padded, 1, 32), 2, 32))
    found = transforms_in(sketch.check([image], tolerance=1e-6))
    assert [(x.attrs["kind"], x.operands[0].shape, x.shape[-1]) for x in found] == [
        ("rfft", (5, 32, 32), 3),
        ("fft", (5, 3, 32), 4),
        ("ifft", (5, 3, 4), 32),
        ("irfft", (5, 32, 3), 32),
    ]


def test_a_zero_that_is_not_only_transformed_keeps_its_sign():
    sketch = Sketch()
    x = -ops.pad_axis(sketch.argument((5,)), 0, 0, 3)
    sketch.check([ops.fourier("rfft", x, 0, 8), 1 / x], tolerance=1e-6)


@pytest.mark.parametrize("length", [16, 15, 74])
def test_a_nan_spoils_only_its_own_line_and_only_if_it_is_read(length):
    sketch, data = Sketch(), np.ones((9, length // 2 + 1), COMPLEX64)
    data[4, 1], data.imag[6, 0] = np.nan, np.nan
    graph = sketch.graph([ops.fourier("irfft", sketch.given(data), 1, length)])
    (found,) = Program(graph).run(data)
    assert np.flatnonzero(np.isnan(found).any(1)).tolist() == [4]


@pytest.mark.parametrize("length", [64, 1000, 4096])
def test_float32_is_within_three_roundings_of_float64(length):
    sketch = Sketch()
    data = sketch.random.standard_normal((16, length)).astype(FLOAT32)
    graph, exact = (
        sketch.graph([ops.fourier("rfft", sketch.given(data), 1, length)]),
        np.fft.rfft(data.astype(float)),
    )
    (ours,) = Program(graph).run(data)
    assert np.linalg.norm(ours - exact) < 3 * np.finfo(FLOAT32).epsneg * np.linalg.norm(exact)


def test_a_large_prime_length_overflows_no_sooner_than_its_result():
    sketch = Sketch()
    x = sketch.argument((3, 1009))
    sketch.check([ops.fourier("rfft", x * 1e35, -1, 1009)], tolerance=2e-6)
