"""Every elementwise op and cast on every element type, at the values where they go wrong."""

import contextlib

import ml_dtypes
import numpy as np
import pytest

from kernel_support import HOST, Program, Sketch
from wholestep.ir import ops
from wholestep.ir.errors import InvalidGraphError
from wholestep.ir.interpreter import run_graph
from wholestep.ir.types import BOOL, DTYPES, FLOAT16, is_complex, is_float, is_integer
from wholestep.ir.value import elementwise
from wholestep.lowering.cpu.emit.elementwise import SUPPORTED
from wholestep.lowering.cpu.emit.functions import VECTOR_FUNCTIONS

TYPES = [x for x in DTYPES.values() if not is_complex(x) and (x != FLOAT16 or HOST.has_half)]
BINARY = {
    *[
        "add",
        "sub",
        "mul",
        "div",
        "rem",
        "pow",
        "atan2",
        "nextafter",
        "maximum",
        "minimum",
        "and",
        "or",
        "xor",
    ],
    *["shift_left", "shift_right", "eq", "ne", "lt", "le"],
}
UNARY = SUPPORTED - BINARY - {"cast", "bitcast", "select", "fma"}
APPROXIMATE = {*VECTOR_FUNCTIONS, "lgamma", "rsqrt"}


def awkward_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if is_integer(dtype):
        info = np.iinfo(dtype)
        small = np.array([0, 1, 2, 3, 7, 100, -1, -2, -7, info.bits - 1, info.bits]).astype(dtype)
        return np.append(small, np.array([info.min, info.min + 1, info.max], dtype))
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 0.3, 0.5, 1, 1.5, 2.5, 77.7, info.max, np.inf]
    sizes = np.array(list(map(float, sizes)))
    return np.concatenate([[np.nan], sizes, -sizes]).astype(dtype)


def applicable(names, *operands):
    for name in sorted(names):
        with contextlib.suppress(InvalidGraphError):
            result = elementwise(name, *operands)
            if name != "nextafter" or result.dtype.itemsize > 2:
                yield name, result


def compare(sketch, named):
    graph = sketch.graph(result for _, result in named)
    found = zip(Program(graph).run(*sketch.data), run_graph(graph, *sketch.data), strict=True)
    for (name, _), (actual, expected) in zip(named, found, strict=True):
        if not is_float(expected.dtype):
            np.testing.assert_array_equal(actual, expected, name, strict=True)
            continue
        info = ml_dtypes.finfo(expected.dtype)
        places = (1 if expected.itemsize == 2 else 8) * (name in APPROXIMATE)
        places *= 8 if name == "lgamma" and expected.itemsize == 8 else 1  # Python's is rougher.
        actual, expected = actual.astype(float), expected.astype(float)
        tolerances = places * float(info.eps), places * float(info.smallest_subnormal)
        np.testing.assert_allclose(actual, expected, *tolerances, err_msg=name)
        if name not in ("maximum", "minimum"):  # Of two zeros, these may give either.
            is_zero = expected == 0
            assert (np.signbit(actual) == np.signbit(expected))[is_zero].all(), name


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_ops_of_one_operand(dtype):
    sketch = Sketch()
    compare(sketch, list(applicable(UNARY, sketch.given(awkward_values(dtype)))))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_ops_of_each_pair(dtype):
    """One operand is a vector and the other a scalar, each way round."""
    sketch, values, named = Sketch(), awkward_values(dtype), []
    down, across = sketch.given(values[:, None]), sketch.given(values[None, :])
    for a, b in ((down, across), (across, down)):
        named += [*applicable(BINARY, a, b), ("select", ops.select(a < b, b, a))]
    compare(sketch, named)


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_casts(source):
    sketch, values, named = Sketch(), awkward_values(source), []
    for target in (x for x in TYPES if x != source):
        chosen = values
        if is_float(source) and is_integer(target):  # Out of range, a cast is undefined.
            whole, info = np.trunc(values.astype(float)), np.iinfo(target)
            chosen = values[(whole >= info.min) & (whole <= info.max)]
        named.append((f"to {target}", ops.cast(sketch.given(chosen), target)))
        if source.itemsize == target.itemsize and BOOL not in (source, target):
            named.append((f"bits as {target}", ops.bitcast(sketch.given(values), target)))
    compare(sketch, named)


@pytest.mark.parametrize("dtype", [x for x in TYPES if is_float(x) and x.itemsize == 2], ids=str)
def test_each_op_rounds_to_the_nearest_even_16_bit_float(dtype):
    sketch = Sketch()
    with np.errstate(invalid="ignore"):
        every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
        halfway = (every[:-1].astype(float) / 2 + every[1:].astype(float) / 2).astype(np.float32)
    x, nearly = sketch.given(every), [np.nextafter(halfway, side) for side in (-np.inf, np.inf)]
    casts = [("cast", ops.cast(sketch.given(near), dtype)) for near in (halfway, *nearly)]
    compare(sketch, [*casts, ("chain", (x * 3 + 1) - x)])


def test_any_byte_but_zero_is_true():
    sketch = Sketch()
    flags = sketch.given(np.array([0, 1, 2, 255], np.uint8).view(BOOL))
    results = Program(sketch.graph([~flags, ops.cast(flags, DTYPES["int32"])])).run(*sketch.data)
    assert [x.tolist() for x in results] == [[True, False, False, False], [0, 1, 1, 1]]
