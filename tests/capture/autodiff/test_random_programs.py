"""The fuzzer's programs of views and in-place ops, with every float buffer given a history.

WHOLESTEP_TEST_PROGRAMS=2000 runs more of them. The extra ones may be refused, for any stated cause.
"""

import os
import random

import torch
from fuzz.programs import data, generate
from fuzz.refusals import RESHAPED_IN_PLACE

import wholestep as ws
from support import assert_close, compile_whole

COUNT = int(os.environ.get("WHOLESTEP_TEST_PROGRAMS", 60))
PINNED_SEEDS = range(120)
NO_PRIMITIVE = "an enabled float tensor must use an autodiff primitive: "
SHARED_INPUTS = (
    "the compiled code writes to memory that two of its inputs share, and one of them has a "
    "grad_fn. Pass in the base, and take the views inside."
)
EARLIER_HISTORY = NO_PRIMITIVE + (
    "backward() reaches a tensor computed before the step. Give ws.compile a function or a module "
    "and call backward() outside it, or detach the tensor."
)
READS_WRITTEN_BUFFER = NO_PRIMITIVE + (
    "the call computes a result from a tensor that has a grad_fn, is written in place and is not "
    "an argument. Pass that tensor in."
)
REACHES_WRITTEN_BUFFER = NO_PRIMITIVE + (
    "backward() reached a buffer that a compiled call has written in place. Write a detached value "
    "to it, rebind it instead, or pass it as an argument."
)
KNOWN_REFUSALS = {
    **dict.fromkeys([2, 14, 39, 58, 69, 107, 116], SHARED_INPUTS),
    **dict.fromkeys([20, 32, 33, 34, 35, 53, 65, 90, 92, 99], EARLIER_HISTORY),
    **dict.fromkeys([13, 24, 29, 66, 94, 114], READS_WRITTEN_BUFFER),
    **dict.fromkeys([56, 81, 93], REACHES_WRITTEN_BUFFER),
    **dict.fromkeys([5, 79], RESHAPED_IN_PLACE),
}
"""By seed, for all of `PINNED_SEEDS`. They are the same on every device."""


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
    seeds = range(autodiff.checkpointing == "balanced", 2 * COUNT, 2)
    compared, refused, wrong = 0, {}, []
    for program in map(generate, seeds):
        try:
            expected = gradients(program, lambda function: function)
        except RuntimeError:  # Eager cannot differentiate it either.
            continue
        try:
            actual = gradients(program, compile_whole(device=autodiff))
            assert_close(actual, expected, rtol=2e-2, atol=2e-2)  # Some buffers have 16 bits.
            compared += expected[0] is not None
        except (ws.errors.CaptureError, ws.errors.DeviceError) as error:
            refused[program.seed] = str(error).splitlines()[0]
        except AssertionError as error:
            wrong.append(f"# seed {program.seed}: {error}\n{program}")
    assert not wrong, "\n".join(wrong)
    pinned = {seed: cause for seed, cause in refused.items() if seed in PINNED_SEEDS}
    assert pinned == {seed: cause for seed, cause in KNOWN_REFUSALS.items() if seed in seeds}
    assert compared > len(refused)
