"""What is kept between the two passes."""

import itertools
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint as eager_checkpoint

import wholestep as ws
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.interpreter import Interpreter
from wholestep.ir.passes.checkpointing import checkpoint
from wholestep.ir.types import FLOAT32


def kept(function, *inputs):
    """The tensors that autograd holds for a call, its inputs aside."""
    found = {}

    def note(tensor):
        found[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*inputs)
    for tensor in inputs:
        found.pop(tensor.untyped_storage().data_ptr(), None)
    return list(found.values())


def bytes_kept(function, *inputs, checkpointing=None):
    if checkpointing is not None:
        function = ws.compile(function, ws.Autodiff("ndarray", checkpointing))
    return sum(tensor.untyped_storage().nbytes() for tensor in kept(function, *inputs))


def block(x, weight):
    hidden = x @ weight
    return (hidden * (1 + torch.tanh(hidden + hidden**3))) @ weight


@pytest.fixture
def inputs():
    return torch.randn(32, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)


def test_disabled_keeps_what_eager_keeps_and_balanced_only_the_product(inputs):
    assert bytes_kept(block, *inputs, checkpointing="disabled") == bytes_kept(block, *inputs)
    assert bytes_kept(block, *inputs, checkpointing="balanced") == inputs[0].nbytes
    assert bytes_kept(block, *inputs) == 4 * inputs[0].nbytes


def test_balanced_keeps_a_byte_for_each_element_of_a_dropout_mask(inputs):
    x = inputs[0]
    assert bytes_kept(F.dropout, x, checkpointing="balanced") == x.numel()


@pytest.mark.parametrize("checkpointing", ["disabled", "balanced"])
def test_a_checkpoint_inside_the_call_is_honoured(inputs, checkpointing):
    def function(*inputs):
        return eager_checkpoint(block, *inputs, use_reentrant=False)

    assert bytes_kept(function, *inputs, checkpointing=checkpointing) == 0


def test_a_long_chain_is_not_repeated_to_save_one_tensor(inputs):
    def chain(x, scale, length):
        for _ in range(length):
            scale = scale.sin()
        return x * scale

    x, scale = inputs[0], torch.nn.Parameter(inputs[0].detach() + 1)

    def kept_for(length):
        function = lambda x: chain(x, scale.detach(), length)  # noqa: E731
        compiled = ws.compile(function, ws.Autodiff("ndarray", "balanced"))
        return [y for y in kept(compiled, x) if y is not scale]

    assert (len(kept_for(2)), len(kept_for(50))) == (0, 1)


def test_backward_frees_what_was_kept():
    references = []

    def note(tensor):
        references.append(weakref.ref(copy := tensor.clone()))
        return copy

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = ws.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), "ndarray")(torch.ones(2)).sum()
    assert all(reference() is not None for reference in references)
    loss.backward()
    assert references and all(reference() is None for reference in references)


def random_passes(generator):
    """A small forward pass, and a backward pass that uses a few of its values."""
    values = [ops.placeholder(FLOAT32, (4, 4)) for _ in range(2)]
    inputs = [Input(x, Role.ARGUMENT, f"x{i}") for i, x in enumerate(values)]
    makers = (ops.matmul, lambda a, b: a + b, lambda a, b: a * b, lambda a, _: -a)
    for _ in range(7):
        values.append(generator.choice(makers)(*generator.sample(values[-4:], 2)))
    reads = generator.sample(values, 3)
    tangent, *stand_ins = (ops.placeholder(FLOAT32, (4, 4)) for _ in range(4))
    taken = [Input(x, Role.ARGUMENT, f"y{i}") for i, x in enumerate([tangent, *stand_ins])]
    return values, Graph(inputs, reads), Graph(taken, [tangent * x for x in stand_ins])


def evaluate(graph, arrays):
    return Interpreter([entry.value for entry in graph.inputs], graph.outputs)(arrays)


@pytest.mark.parametrize("seed", range(25))
def test_the_cut_is_the_smallest_of_all_and_changes_no_result(seed):
    values, forward, backward = random_passes(random.Random(seed))
    passes = checkpoint(forward, backward, 3, {values[0]}, recompute=True)

    def follows(value, stored):
        is_cheap = value.op not in ("input", "dot")
        return value in stored or (is_cheap and all(follows(x, stored) for x in value.operands))

    choices = (x for count in range(4) for x in itertools.combinations(values[1:], count))
    best = next(x for x in choices if all(follows(y, {values[0], *x}) for y in forward.outputs))
    assert len(passes.kept) == len(best)

    tangent, *arrays = np.random.default_rng(seed).random((3, 4, 4), np.float32)
    saved = [*arrays[: len(passes.reread)], *evaluate(passes.forward, arrays)]
    np.testing.assert_allclose(
        evaluate(passes.backward, [tangent, *saved]),
        evaluate(backward, [tangent, *evaluate(forward, arrays)]),
        rtol=1e-6,
    )
