"""Compares results, their strides and their gradients with eager, for many cases in one graph."""

import torch
from torch.utils._pytree import tree_leaves

from support import assert_close, compile_whole


def _is_differentiable(x):
    return x.is_floating_point() or x.is_complex()


def _with_gradients(function, arguments):
    inputs = [x.detach().requires_grad_(_is_differentiable(x)) for x in arguments]
    results = tree_leaves(function(*inputs))
    tracked = [y for y in results if y.requires_grad]
    # Uneven, so that a gradient sent to the wrong element shows.
    seeds = [torch.arange(y.numel()).double().cos().view(y.shape).to(y.dtype) for y in tracked]
    leaves = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(tracked, leaves, seeds, allow_unused=True) if tracked else ()
    return [y.detach() for y in results], grads, [_layout(y) for y in results]


def _layout(x):
    return [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1 and x.numel()]


def assert_cases_match_eager(cases, device, strides=True, **tolerances):
    """Each case is a function and then its tensor arguments."""

    def run(arguments):
        return [_with_gradients(case[0], x) for case, x in zip(cases, arguments, strict=True)]

    arguments = [case[1:] for case in cases]
    expected, actual = run(arguments), compile_whole(run, device=device)(arguments)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        name = f"case {index}, {cases[index][0]}"
        assert_close(ours[:2], theirs[:2], msg=f"{name}: {{}}".format, **tolerances)
        assert not strides or ours[2] == theirs[2], name
