"""Products of narrow operands on each instruction of the table, and weights that are converted."""

import llvmlite.binding as llvm
import numpy as np
import pytest

from kernel_support import HOST, MACHINES, Sketch, machine_for, multiplier_name, seeds
from wholestep.ir import ops
from wholestep.ir.graph import Role
from wholestep.ir.passes.nibbles import from_nibbles, to_nibbles
from wholestep.ir.types import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8
from wholestep.lowering.cpu.pipeline import plan_for_cpu, prepare
from wholestep.lowering.cpu.products.multipliers import TABLE
from wholestep.lowering.cpu.program import write_program
from wholestep.lowering.fusion.kernels import Product

SIZES = (2, 3, 4, 7, 8, 12, 16, 17, 20, 33, 48, 50, 64, 100, 128)
each_multiplier = pytest.mark.parametrize("multiplier", TABLE, ids=multiplier_name)
bfloat16_machines = pytest.mark.parametrize(
    "machine",
    [machine_for(TABLE[0]), machine_for(TABLE[1]), MACHINES[0]],
    ids=["x86", "arm", "f32"],
)


def narrow(sketch, multiplier, shape, role=Role.ARGUMENT):
    """Whole numbers that bfloat16 holds, or bytes of the whole range."""
    if multiplier.total == FLOAT32:
        return sketch.argument(shape, BFLOAT16, role)
    return ops.cast(sketch.given(sketch.random.integers(-128, 128, shape, INT8), role), INT32)


def linear(sketch, multiplier, rows, depth, columns):
    x, weight = narrow(sketch, multiplier, (rows, depth)), (columns, depth)
    return ops.matmul(x, narrow(sketch, multiplier, weight, Role.STATE), transpose_b=True)


def written(sketch, result, machine):
    return write_program(plan_for_cpu(prepare(sketch.graph([result]), machine), machine), machine)


def text_of(*args):
    return written(*args).text


@each_multiplier
def test_the_machine_code_holds_the_instruction(multiplier):
    is_x86 = "x86" in multiplier.intrinsic
    sketch, machine = Sketch(), machine_for(multiplier)._replace(is_x86=is_x86)
    program = written(sketch, linear(sketch, multiplier, 24, 64, 128), machine)
    llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
    triple = f"{'x86_64' if is_x86 else 'aarch64'}-unknown-linux-gnu"
    processor = {16: "x86-64", 32: "x86-64-v3", 64: "x86-64-v4"}[multiplier.vector_bytes]
    target = llvm.Target.from_triple(triple).create_target_machine(
        processor if is_x86 else "generic", f"+{multiplier.feature}"
    )
    assembly = (target.emit_assembly(llvm.parse_assembly(x)) for x in program.units)
    assert any(multiplier.instruction in x for x in assembly)


@each_multiplier
@pytest.mark.parametrize("seed", seeds(4))
def test_each_orientation_at_awkward_sizes(multiplier, seed):
    sketch, turns = Sketch([seed, TABLE.index(multiplier)]), (seed % 2 == 1, seed % 4 > 1)
    rows, columns, depth = sketch.choice(SIZES), sketch.choice(SIZES), 4 * sketch.choice(SIZES)
    shapes = zip(((rows, depth), (depth, columns)), turns, strict=True)
    a, b = (narrow(sketch, multiplier, x[::-1] if turn else x) for x, turn in shapes)
    result, machine = ops.matmul(a, b, *turns), machine_for(multiplier)
    assert multiplier.intrinsic in text_of(sketch, result, machine)
    sketch.check([result], machine=machine)


@each_multiplier
@pytest.mark.parametrize("sizes", [(53, 4100, 70), (9, 35, 21)], ids=["deep", "odd"])
def test_several_passes_and_a_depth_that_fills_no_word(multiplier, sizes):
    sketch = Sketch()
    sketch.check([linear(sketch, multiplier, *sizes)], machine=machine_for(multiplier))


@pytest.mark.parametrize("multiplier", TABLE[2:], ids=multiplier_name)
@pytest.mark.parametrize("dtypes", [(INT8, INT8), (UINT8, INT8), (UINT8, UINT8)], ids=str)
def test_the_extremes_of_bytes_do_not_saturate(multiplier, dtypes):
    sketch = Sketch()
    extremes = (np.array([np.iinfo(x).min, np.iinfo(x).max], x) for x in dtypes)
    a, b = (ops.cast(sketch.given(np.tile(x[:, None], (2, 64))), INT32) for x in extremes)
    sketch.check([ops.matmul(a, b, transpose_b=True)], machine=machine_for(multiplier))


@bfloat16_machines
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 1)])
def test_a_convolution_and_its_gradients(machine, size, stride):
    sketch = Sketch()
    window = ops.Window((size,) * 2, (stride,) * 2, ((size // 2,) * 2,) * 2, (1, 1))
    x = ops.move_axis(sketch.argument([2, 9, 7, 12], BFLOAT16), -1, 1)
    weight = ops.cast(sketch.state([20, 12, size, size]), BFLOAT16)
    y = ops.conv(x, weight, window, 1)
    grad = sketch.argument(y.shape, BFLOAT16)
    outputs = [
        y,
        ops.conv_input_grad(grad, weight, x.shape, window, 1),
        ops.conv_weight_grad(grad, x, weight.shape, window, 1),
    ]
    for output in outputs:
        assert ("bfloat>" in text_of(sketch, output, machine)) == (machine is not MACHINES[0])
    sketch.check(outputs, machine=machine)


def grouped(sketch, shape, dtype, is_packed=False):
    """Four-bit numbers, with a scale and a zero point for each 32."""
    rows, depth = shape
    levels = sketch.random.integers(-8, 8, shape, INT8)
    held = from_nibbles(sketch.given(to_nibbles(levels), Role.STATE)) if is_packed else None
    held = sketch.given(levels, Role.STATE) if held is None else held
    zero, scale = (sketch.state([rows, depth // 32, 1], x) for x in (INT8, dtype))
    whole = ops.cast(ops.reshape(held, (rows, depth // 32, 32)), INT32) - ops.cast(zero, INT32)
    return ops.reshape(ops.cast(whole, dtype) * scale, shape)


WEIGHTS = {
    "float32": lambda sketch, shape, dtype: ops.cast(sketch.state(shape), dtype),
    "bfloat16": lambda sketch, shape, dtype: ops.cast(sketch.state(shape, BFLOAT16), dtype),
    "float16": lambda sketch, shape, dtype: ops.cast(sketch.state(shape, FLOAT16), dtype),
    "int8": lambda sketch, shape, dtype: ops.cast(sketch.state(shape, INT8), dtype),
    "groups": grouped,
    "nibbles": lambda sketch, shape, dtype: grouped(sketch, shape, dtype, is_packed=True),
}


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("seed", seeds(4))
def test_no_weight_is_converted_into_a_copy(kind, seed):
    sketch = Sketch([seed, len(kind)])
    machine = [MACHINES[0], machine_for(TABLE[0]), MACHINES[1], machine_for(TABLE[1])][seed % 4]
    dtype = BFLOAT16 if seed % 2 else FLOAT32
    rows, columns, depth = (
        sketch.choice(SIZES[:9]),
        sketch.choice(SIZES[6:]),
        32 * sketch.between(3, 9),
    )
    weight = WEIGHTS[kind](sketch, (columns, depth), dtype)
    x, grad = (sketch.argument([rows, size], dtype) for size in (depth, columns))
    outputs = [ops.matmul(x, weight, transpose_b=True), ops.matmul(grad, weight)]
    steps = sketch.check(outputs, machine=machine).steps
    readers = [step.kernel for step in steps if any(x.space == "state" for x in step.places)]
    assert [type(x) for x in readers] == [Product, Product]


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("seed", seeds(6))
def test_a_frozen_weight_is_read_from_panels(kind, seed):
    sketch, rows = Sketch([seed, len(kind)]), (1, 3, 50)[seed % 3]
    machine = sketch.choice([*MACHINES[:3], machine_for(TABLE[0]), machine_for(TABLE[1])])
    dtype, depth = sketch.choice([BFLOAT16, FLOAT32]), 32 * sketch.choice([1, 2, 5, 40])
    weight = WEIGHTS[kind](sketch, (64 * sketch.between(1, 5), depth), dtype)
    result = ops.matmul(sketch.argument([rows, depth], dtype), weight, transpose_b=True)
    plan = sketch.check([result], machine=machine, spare=(0.0, 4.0)[seed % 2])
    assert plan.setup
    assert not any(x.space == "state" for step in plan.steps for x in step.places)


@pytest.mark.parametrize("machine", MACHINES[:3])
@pytest.mark.parametrize(("rows", "group"), [(1, 32), (3, 8), (2, 96), (1, 4)])
def test_a_few_rows_scale_each_groups_sum_unless_that_would_differ(machine, rows, group):
    sketch, shape = Sketch(), (256, 96 // group, group)
    levels = sketch.given(sketch.random.integers(1, 8, shape, INT8), Role.STATE)
    points = np.zeros((*shape[:2], 1), INT8)
    points[70, -1] = 3
    scales = np.where(np.arange(256) % 2, 2.0**-20, 2.0**-21)[:, None, None] + points * 0
    zero, scale = (sketch.given(x, Role.STATE) for x in (points, scales.astype(FLOAT32)))
    weight = ops.reshape((ops.cast(levels, FLOAT32) - ops.cast(zero, FLOAT32)) * scale, (256, 96))
    inputs = sketch.argument([rows, 96]), sketch.given(np.full((rows, 96), 2.0**126, FLOAT32))
    for x in inputs:
        plan = sketch.check([ops.matmul(x, weight, transpose_b=True)], machine=machine, spare=4.0)
        assert ("fcmp oeq" in write_program(plan, machine).text) == (group >= 8)


@pytest.mark.parametrize("size", [1.0, 2.0**-120, 2.0**110])
def test_four_bit_levels_are_summed_where_they_lie_in_their_words(size):
    sketch = Sketch()
    levels = sketch.random.integers(-8, 8, (64, 2, 32), INT8)
    held = from_nibbles(sketch.given(to_nibbles(levels), Role.STATE))
    weight = ops.reshape(ops.cast(held, FLOAT32) * sketch.state([64, 2, 1]), (64, 64))
    x = sketch.given(sketch.random.integers(-9, 9, (1, 64)).astype(FLOAT32) * np.float32(size))
    product = ops.matmul(x, weight, transpose_b=True) * (1 / size)
    plan = sketch.check([product], machine=HOST, spare=4.0)
    assert str(-(1 << 28)) in write_program(plan, HOST).text


@pytest.mark.parametrize("multiplier", TABLE[2:], ids=multiplier_name)
@pytest.mark.parametrize("rows", [1, 20])
def test_frozen_bytes_are_read_from_panels(multiplier, rows):
    sketch = Sketch()
    result = linear(sketch, multiplier, rows, 72, 128)
    plan = sketch.check([result], machine=machine_for(multiplier), spare=0.0)
    assert not any(x.space == "state" for step in plan.steps for x in step.places)


def test_this_processor_multiplies_bytes_with_an_instruction_of_the_table():
    sketch = Sketch()
    text = text_of(sketch, linear(sketch, TABLE[-1], 8, 64, 32), HOST)
    assert any(x.intrinsic in text for x in TABLE) == bool({"sse2", "dotprod"} & HOST.features)
