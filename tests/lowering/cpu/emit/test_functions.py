"""The vector functions, in units in the last place and at every special value."""

import itertools
import math

import numpy as np
import pytest

from kernel_support import MACHINES, ROUNDS, Program, Sketch
from wholestep.ir.types import FLOAT32, FLOAT64
from wholestep.ir.value import elementwise
from wholestep.lowering.cpu.emit.functions import VECTOR_FUNCTIONS

# Each function, and its largest error in float32 and in float64.
FUNCTIONS = {
    "exp": (np.exp, 1.5, 1.5),
    "expm1": (np.expm1, 2, 2),
    "sinh": (np.sinh, 2.5, 2.5),
    "cosh": (np.cosh, 2, 2),
    "tanh": (np.tanh, 5, 3),
    "log": (np.log, 1.5, 1.5),
    "log1p": (np.log1p, 2, 2),
    "asinh": (np.arcsinh, 3, 3),
    "acosh": (np.arccosh, 3, 3),
    "atanh": (np.arctanh, 3, 3),
    "sin": (np.sin, 2, 2.5),
    "cos": (np.cos, 2, 2.5),
    "tan": (np.tan, 4, 4),
    "asin": (np.arcsin, 3, 3),
    "acos": (np.arccos, 3, 3),
    "atan": (np.arctan, 2, 2),
    "erf": (np.vectorize(math.erf), 5, 2),
    "erfc": (np.vectorize(math.erfc), 5, 6),
    "atan2": (np.arctan2, 3, 3),
    "pow": (np.power, 0.501, 1),
}
BINARY = ("atan2", "pow")
COUNT = 4000 * ROUNDS


def exact(name, *operands):
    """In the next wider type, if this platform has one. The C library's `erf` is a little off."""
    wide = np.longdouble if operands[0].dtype == FLOAT64 and "erf" not in name else FLOAT64
    with np.errstate(all="ignore"):
        return FUNCTIONS[name][0](*(x.astype(wide) for x in operands))


def special_values(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 2, 3, 2.0**info.nmant + 1, info.max]
    return np.array([np.nan, *sizes, np.inf, *(-float(x) for x in sizes), -np.inf], dtype)


def samples(dtype, random):
    info, bits = np.finfo(dtype), f"u{dtype.itemsize}"
    logs = np.log(np.array([info.max, info.tiny, info.smallest_subnormal], float))
    # Where a method changes, a result overflows or vanishes, or a wave crosses zero.
    edges = [1, 0.5, 2**0.5, 3.92, 9.01, 20, 40, 1e6, 2.0**info.nmant, logs[0] + math.log(2)]
    edges += [*np.abs(logs), *np.sqrt(-logs[1:]), *(math.log(2) * (np.arange(4) + 0.5))]
    edges += [*(np.pi / 2 * np.arange(1, 60)), *(np.pi / 2 * random.integers(1, 600_000, 100))]
    near = np.array(edges, dtype).view(bits)[:, None] - 4 + np.arange(9, dtype=bits)
    parts = [
        near.view(dtype).ravel(),
        random.integers(0, np.array(np.inf, dtype).view(bits), COUNT, bits).view(dtype),
        *(random.uniform(0, limit, COUNT) for limit in (1, 4, 30, 1 - logs[2])),
        np.exp(random.uniform(-40, 40, COUNT)),
        1 + np.exp(random.uniform(-36, 0, COUNT)) * random.choice([-1, 1], COUNT),
    ]
    sizes = np.concatenate([part.astype(dtype) for part in parts])
    return np.concatenate([special_values(dtype), sizes, -sizes])


def operands_for(name, dtype):
    random = np.random.default_rng(0)
    x = samples(dtype, random)
    if name not in BINARY:
        return [x]
    pairs = np.array(list(itertools.product(special_values(dtype), repeat=2)))
    others = [random.permutation(x), random.integers(-9, 10, x.size) / 2]
    first, second = np.tile(x, 2), np.concatenate(others).astype(dtype)
    return [np.append(pairs[:, 0], first), np.append(pairs[:, 1], second)]


def computed(name, operands, machine=MACHINES[0]):
    sketch = Sketch()
    graph = sketch.graph([elementwise(name, *map(sketch.given, operands))])
    return Program(graph, machine).run(*operands)[0]


def errors_in_last_places(actual, expected):
    """Infinite where a NaN, an infinity or the sign of a zero is wrong."""
    with np.errstate(all="ignore"):
        rounded = expected.astype(actual.dtype)
        below_largest = np.nextafter(np.finfo(actual.dtype).max, 0, dtype=actual.dtype)
        error = np.abs(actual - expected) / np.spacing(np.minimum(np.abs(rounded), below_largest))
    error[(actual == rounded) & np.isinf(rounded) | np.isnan(actual) & np.isnan(rounded)] = 0
    error[(expected == 0) & ((actual != 0) | (np.signbit(actual) != np.signbit(rounded)))] = np.inf
    return np.where(np.isnan(error), np.inf, error)


def test_every_vector_function_is_listed():
    assert set(FUNCTIONS) == set(VECTOR_FUNCTIONS)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_is_a_few_units_in_the_last_place(name, dtype):
    operands = operands_for(name, dtype)
    actual, expected = computed(name, operands), exact(name, *operands)
    errors = errors_in_last_places(actual, expected)
    worst = errors.argmax()
    allowed = FUNCTIONS[name][1 + (dtype == FLOAT64)] + (expected.itemsize == dtype.itemsize)
    assert errors[worst] <= allowed, ([x[worst] for x in operands], actual[worst], expected[worst])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_scalar_gives_the_same_bits_as_a_lane(dtype):
    """A value may be computed twice, in different kernels, and then compared with itself."""
    sketch = Sketch()
    scalar, vector = sketch.given(np.zeros((), dtype)), sketch.given(np.zeros(3, dtype))
    results = [
        elementwise(name, *[x, scalar][: 1 + (name in BINARY)])
        for name in FUNCTIONS
        for x in (scalar, vector)
    ]
    program = Program(sketch.graph(results))
    for x in (*special_values(dtype), *sketch.random.normal(0, 2, 10).astype(dtype)):
        found = program.run(x, np.full(3, x))
        for name, alone, lanes in zip(FUNCTIONS, found[::2], found[1::2], strict=True):
            np.testing.assert_array_equal(lanes, alone, f"{name}({x})")


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize(
    ("name", "points"),
    [
        ("exp", {0: 1, -1e4: 0}),
        ("expm1", {-50: -1}),
        ("cos", {0: 1}),
        ("cosh", {0: 1}),
        ("tanh", {25: 1, -np.inf: -1}),
        ("erf", {7: 1, -np.inf: -1}),
        ("erfc", {0: 1, -7: 2, np.inf: 0}),
    ],
)
def test_limits_are_reached_exactly(name, points, dtype):
    assert computed(name, [np.array([*points], dtype)]).tolist() == [*points.values()]


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf"])
def test_a_bounded_function_stays_within_one(name, dtype):
    assert np.nanmax(np.abs(computed(name, operands_for(name, dtype)))) == 1
