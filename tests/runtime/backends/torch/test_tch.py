"""The `tch` back end's kernels, against the IR's definition."""

import numpy as np
import pytest
import torch

import wholestep as ws
from support import assert_close, assert_same_state, batch, trainer
from wholestep.ir import ops, types
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.registry import OPS
from wholestep.runtime.arrays import new_tensor
from wholestep.runtime.backends.torch.kernels import KERNELS, NODE_KERNELS


def test_every_primitive_has_a_kernel():
    # A lowering may add ops for its own use.
    ours = [op for op in OPS.values() if op.infer.__module__.startswith(ops.__name__)]
    primitives = {op.name for op in ours if op.expand is None} - {"input", "padded_dot"}
    assert primitives | {"loop"} == KERNELS.keys() | NODE_KERNELS.keys()


def programs(x, y, index):
    """Each primitive whose kernel is more than a renaming."""
    kinds = ("max", "min") if x.dtype == types.BOOL else ("max", "min", "sum", "prod")
    yield from (ops.reduce(kind, x, axes) for kind in kinds for axes in ([1], [0, 1]))
    yield from (ops.scan(kind, x, 1) for kind in kinds)
    yield from (ops.arg_reduce(kind, x, 1) for kind in kinds[:2])
    yield ops.argsort(x, 1)
    yield ops.pad(x, [(1, 0, 2), (0, 2, 1)], 1)
    yield ops.update_slice(x, ops.narrow(y, 1, 0, 2), [(0, 3, 1), (1, 2, 2)])
    yield ops.gather(x, [index], [1])
    yield ops.gather(x, [index, index], [1, 0])
    combines = ("set", "max", "min") if x.dtype == types.BOOL else ("set", "add", "mul", "max")
    yield from (ops.scatter(x, ops.gather(y, [index], [1]), [index], [1], c) for c in combines)
    if x.dtype != types.BOOL:
        yield from (ops.div(x, y), ops.rem(x, y), ops.dot(x, y, ([1], [1]), ([0], [0])))


def assert_agrees_with_the_definition(build, arrays):
    inputs = [Input(ops.placeholder(x.dtype, x.shape), Role.ARGUMENT, "x") for x in arrays]
    graph = Graph(inputs, list(build(*(entry.value for entry in inputs))))
    actual, expected = (
        ws.Device(device).backend.compile(graph).bind([], []).run(list(map(new_tensor, arrays)), [])
        for device in ("tch", "ndarray")
    )
    assert_close(actual, expected)


def factorizations(a, spoilt):
    """Vectors are unique only up to a factor, so their magnitudes are compared."""
    gram = ops.matmul(a, ops.conj(a), transpose_b=True)
    packed, swaps = ops.lu(a)
    yield from (packed, swaps, ops.row_order(swaps, 3), *ops.cholesky(gram), *ops.cholesky(-gram))
    yield from (ops.triangular_solve(a, gram, lower, unit=lower) for lower in (True, False))
    yield from (*ops.reflectors(a), ops.reflector_product(*ops.reflectors(a)))
    yield from map(ops.absolute, (*ops.eigh(spoilt), *ops.svd(spoilt, complete=True)))
    yield ops.reduce("max", ops.absolute(ops.eig(spoilt)[0]), [1])
    yield from (ops.singular_values(spoilt), ops.matrix_exp(spoilt))
    kinds = ("fft", "ifft", "irfft") if types.is_complex(a.dtype) else ("rfft",)
    yield from (ops.fourier(kind, a, 1, 4 if kind == "irfft" else 3) for kind in kinds)


@pytest.mark.parametrize("unit", [0, 1j], ids=["real", "complex"])
def test_factorizations_agree_with_the_definition_even_on_nan(unit):
    real, imaginary = np.random.default_rng(0).normal(size=(2, 2, 3, 3))
    a = real + unit * imaginary
    assert_agrees_with_the_definition(factorizations, [a, a * [[[1]], [[np.nan]]]])


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "int64", "uint64", "float64"])
def test_kernels_agree_with_the_definition(name):
    generator, dtype = np.random.default_rng(0), types.DTYPES[name]
    arrays = [*generator.integers(-2, 3, (2, 3, 4)).astype(dtype), np.array([9, 0, -5, 3, 1])]
    assert_agrees_with_the_definition(programs, arrays)


def test_training_follows_eager():
    eager, twin = trainer(), trainer()
    step = ws.compile(twin.step, device="tch")
    for _ in range(3):
        x, y = batch()
        assert_close(step(x, y), eager.step(x, y))
    assert_same_state(twin, eager)


def test_random_draws_are_those_of_the_definition():
    def draw(device):
        torch.manual_seed(3)
        return ws.compile(lambda: (torch.rand(5), torch.randperm(9)), device=device)()

    assert_close(draw("tch"), draw("ndarray"), rtol=0, atol=0)
