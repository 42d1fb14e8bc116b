"""Each elementwise op on awkward values of each type, against the IR's definition."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from kernel_support import Sketch
from wgpu_support import DEVICES, FULL, IS_CHOSEN, device_or_skip, run_sketch
from wholestep.ir import ops
from wholestep.ir.interpreter import run_graph
from wholestep.ir.types import BOOL, DTYPES, FLOAT32, FLOAT64, is_complex, is_float
from wholestep.ir.value import apply
from wholestep.lowering.wgsl import scalars

REAL = [x for x in DTYPES.values() if not is_complex(x)]
TYPES = REAL if IS_CHOSEN else [DTYPES[x] for x in ("int8", "int64", "float16")]
ON_ALL = ["eq", "ne", "lt", "le", "maximum", "minimum"]
ON_NUMBERS = [*ON_ALL, "neg", "abs", "add", "sub", "mul", "div", "rem"]
ON_BITS = ["and", "or", "xor", "not"]
UNARY = "exp expm1 log log1p rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
UNARY = [*UNARY.split(), "erf", "erfc", "erfinv", "neg", "abs", "not", "floor", "ceil", "round"]
UNARY += ["sqrt"]
FUNCTIONS = [*UNARY[:20], "pow", "atan2"]
SPECIAL = [0.0, 1e-30, 1e-4, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 7.0, 100.0, 65520.0, 1e30, np.inf]
SPECIAL += [5e9 + 0.5]
SMALLEST = np.finfo(FLOAT32).tiny


def awkward(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if is_float(dtype):
        with np.errstate(over="ignore"):
            return np.array([*SPECIAL, *np.negative(SPECIAL), np.nan]).astype(dtype)
    numbers = [0, 1, 2, 7, 8, 31, 32, 33, 63, 64, 127, 2**15, 2**31, 2**32 - 1, 2**32, 2**63]
    numbers += [2**24 + 1, 2**40 + 2**16 + 1, 0x123456789ABCDEF, 2**63 - 1]
    return np.array([x % 2**64 for n in numbers for x in (n, -n)], np.uint64).astype(dtype)


def found_and_wanted(sketch, outputs, device):
    graph = sketch.graph(outputs)
    found, executable = run_sketch(sketch, graph, device_or_skip(device))
    assert executable.launches
    if not any(x.dtype == FLOAT64 for x in (*outputs, *sketch.data)):
        assert executable.fallbacks == []
    return zip(found, run_graph(graph, *sketch.data), strict=True)


def assert_same(found, wanted, name):
    if is_float(found.dtype):
        with np.errstate(invalid="ignore"):  # For a signalling NaN.
            found, wanted = found.astype(float), wanted.astype(float)
        if name not in ("maximum", "minimum"):  # These may give either of two zeros.
            signs = [np.signbit(x)[wanted == 0] for x in (found, wanted)]
            np.testing.assert_array_equal(*signs, name)
    np.testing.assert_array_equal(found, wanted, name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_arithmetic_is_exact(dtype, device):
    names = [*ON_NUMBERS, *ON_BITS, "shift_left", "shift_right"]
    if is_float(dtype):
        names = [*ON_NUMBERS, "floor", "ceil", "round", "sqrt"] + ["nextafter"] * (dtype == FLOAT32)
    names = [*ON_ALL, *ON_BITS] if dtype == BOOL else names
    sketch = Sketch()
    a, b = (sketch.given(x.ravel()) for x in np.meshgrid(*[awkward(dtype)] * 2))
    outputs = [apply(x, a) if x in UNARY else apply(x, a, b) for x in names]
    for name, pair in zip(names, found_and_wanted(sketch, outputs, device), strict=True):
        is_subnormal = (pair[1] != 0) & (abs(pair[1].astype(float)) < SMALLEST)
        assert_same(*(x[~is_subnormal | (name == "nextafter")] for x in pair), name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_casts_are_exact(dtype, device):
    sketch, outputs, data = Sketch(), [], awkward(dtype)
    for new in (x for x in REAL if x != dtype):
        fitting = data
        if is_float(dtype) and new.kind in "iu":  # Out of range, the result is undefined.
            wide = data.astype(float)
            fitting = data[(np.iinfo(new).min <= wide) & (wide <= np.iinfo(new).max)]
        outputs.append(ops.cast(sketch.given(fitting), new))
    for x, pair in zip(outputs, found_and_wanted(sketch, outputs, device), strict=True):
        assert_same(*pair, str(x.dtype))


def test_every_float16_survives_and_every_tie_rounds_to_even():
    sketch, halves = Sketch(), np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.unique(halves[np.isfinite(halves)]).astype(FLOAT32)
    ties = sketch.given((finite[1:] + finite[:-1]) / 2)
    outputs = [ops.cast(sketch.given(halves), FLOAT32)]
    outputs += [ops.cast(ties, np.dtype(x)) for x in (np.float16, ml_dtypes.bfloat16)]
    for pair in found_and_wanted(sketch, outputs, DEVICES[0]):
        assert_same(*pair, "cast")


def arguments_of(name, dtype, decades):
    random = np.random.default_rng(0)
    sizes = [10 ** random.uniform(-decades, decades + 8, 2000), 10 ** random.uniform(-2, 2, 8000)]
    sizes += [1 - 10 ** random.uniform(-7, 0, 1000), 1 + 10 ** random.uniform(-7, 0, 1000)]
    sizes = np.concatenate(sizes)
    spread = [random.permutation(sizes) * random.choice([-1, 1], sizes.size) for _ in range(2)]
    pairs = np.array([*itertools.product(awkward(dtype), repeat=2)]).T
    return np.concatenate([spread, pairs], 1).astype(dtype)[: 1 if name in UNARY else 2]


@pytest.mark.parametrize("name", FUNCTIONS if IS_CHOSEN else ["sin", "pow", "tanh", "erf"])
def test_a_function_is_right_to_a_few_units_in_the_last_place(name):
    sketch, data = Sketch(), arguments_of(name, FLOAT32, 30)
    ((found, _),) = found_and_wanted(sketch, [apply(name, *map(sketch.given, data))], DEVICES[0])
    exact = Sketch()
    result = apply(name, *map(exact.given, data.astype(float)))
    with np.errstate(over="ignore"):
        wanted = run_graph(exact.graph([result]), *exact.data)[0].astype(FLOAT32)
    np.testing.assert_allclose(found, wanted, rtol=6e-7, atol=SMALLEST)
    np.testing.assert_array_equal(*(np.signbit(x)[wanted == 0] for x in (found, wanted)))


@pytest.mark.parametrize("name", sorted(scalars.FUNCTIONS[FLOAT64]) if IS_CHOSEN else ["log1p"])
def test_a_function_of_float64_is_right_to_a_few_units_in_the_last_place(name):
    if not device_or_skip(FULL).backend.gpu.target.has_float64:
        pytest.skip("the adapter has no float64")
    sketch = Sketch()
    outputs = [apply(name, *map(sketch.given, arguments_of(name, FLOAT64, 300)))]
    (found,), executable = run_sketch(sketch, sketch.graph(outputs), device_or_skip(FULL))
    (wanted,) = run_graph(sketch.graph(outputs), *sketch.data)
    np.testing.assert_allclose(found, wanted, rtol=1e-15, atol=np.finfo(FLOAT64).tiny)
    assert executable.fallbacks == []


def test_the_driver_cannot_simplify_float_arithmetic():
    sketch = Sketch()
    x, big = sketch.given(awkward(FLOAT32)), sketch.given(np.full_like(awkward(FLOAT32), 1e8))
    outputs = [x * 0.0, x - x, (x + big) - big, x / 3.0, ops.ne(x, x)]
    for pair in found_and_wanted(sketch, outputs, DEVICES[0]):
        assert_same(*pair, "identity")
