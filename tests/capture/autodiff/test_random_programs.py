"""The fuzzer's programs of views and in-place ops, with every float buffer given a history.

WHOLESTEP_TEST_PROGRAMS=2000 runs more of them.
"""

import os
import random

import torch
from fuzz.programs import data, generate

import wholestep as ws
from support import assert_close

COUNT = int(os.environ.get("WHOLESTEP_TEST_PROGRAMS", 60))


def gradients(program, wrap):
    """Of a random choice among the results and the buffers, to the leaves under the buffers."""
    leaves, choose = [], random.Random(program.seed)

    def with_history(*description):
        tensor = data(*description)
        if not tensor.is_floating_point():
            return tensor
        leaves.append(tensor.double().requires_grad_())
        return leaves[-1].to(tensor.dtype, copy=True)

    scope = {"torch": torch, "data": with_history}
    exec(program.code, scope)
    results = wrap(scope["program"])(*(scope[name] for name in program.names("a")))
    tensors = [*results, *(scope[name] for name in program.names("b"))]
    terms = [
        (x.double() * torch.arange(1, x.numel() + 1).remainder(4).view(x.shape)).sum()
        for x in tensors
        if choose.random() < 0.6 and x.requires_grad
    ]
    found = torch.autograd.grad(sum(terms), leaves, materialize_grads=True) if terms else None
    return found, [x.requires_grad for x in results]


def test_a_gradient_equals_eagers_or_is_refused(autodiff):
    compared, refused, wrong = 0, 0, []
    for program in map(generate, range(autodiff.checkpointing == "balanced", 2 * COUNT, 2)):
        try:
            expected = gradients(program, lambda function: function)
        except RuntimeError:  # Eager cannot differentiate it either.
            continue
        try:
            actual = gradients(program, ws.compile(device=autodiff))
            assert_close(actual, expected, rtol=2e-2, atol=2e-2)  # Some buffers have 16 bits.
            compared += expected[0] is not None
        except (ws.errors.WholestepError, RuntimeError):
            refused += 1
        except AssertionError as error:
            wrong.append(f"# seed {program.seed}: {error}\n{program}")
    assert not wrong, "\n".join(wrong)
    assert compared > refused
