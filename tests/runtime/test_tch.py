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
from wholestep.runtime.torch_kernels import KERNELS, NODE_KERNELS


def test_every_primitive_has_a_kernel():
    primitives = {name for name, op in OPS.items() if op.expand is None} - {"input"}
    assert primitives == KERNELS.keys() | NODE_KERNELS.keys()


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


@pytest.mark.parametrize("name", ["bool", "uint8", "int32", "int64", "uint64", "float64"])
def test_kernels_agree_with_the_definition(name):
    generator, dtype = np.random.default_rng(0), types.DTYPES[name]
    arrays = [*generator.integers(-2, 3, (2, 3, 4)).astype(dtype), np.array([9, 0, -5, 3, 1])]
    inputs = [Input(ops.placeholder(x.dtype, x.shape), Role.ARGUMENT, "x") for x in arrays]
    graph = Graph(inputs, list(programs(*(entry.value for entry in inputs))))
    actual, expected = (
        ws.Device(device).backend.compile(graph).bind([], []).run(list(map(new_tensor, arrays)), [])
        for device in ("tch", "ndarray")
    )
    assert_close(actual, expected)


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
