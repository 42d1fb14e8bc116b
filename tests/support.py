"""Comparisons with eager PyTorch, which is the oracle of all tests."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import wholestep as ws
from wholestep.capture.tracing.events import Unobserved


def compile_whole(target=None, device=None, **settings):
    """`ws.compile`, with an error wherever a call would not be one graph."""
    return ws.compile(target, device, options=ws.Options(whole=True), **settings)


def unseen(action, *args):
    """Calls `action` behind the tracer's back, for a test to act in the middle of a capture."""
    with Unobserved():
        return action(*args)


def assert_close(actual, expected, **tolerances):
    """Values, dtypes, shapes and nesting. NaN equals NaN."""
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_matches_eager(function, *args, device, **tolerances):
    """Calls `function` both ways on copies of `args`, and compares results and arguments."""

    def copies():
        return tree_map_only(torch.Tensor, copy.deepcopy, args)

    eager_args, compiled_args = copies(), copies()
    expected = function(*eager_args)
    compiled = compile_whole(function, device)
    assert_close(compiled(*compiled_args), expected, **tolerances)
    for actual, wanted in zip(compiled_args, eager_args, strict=True):
        if isinstance(wanted, torch.Tensor):
            assert_close(actual, wanted, **tolerances)
    return compiled


def small_model():
    """One weight is large enough to be updated in place by XLA, and the rest travel packed."""
    return nn.Sequential(nn.Linear(40, 64), nn.Tanh(), nn.Linear(64, 3))


def batch(size=8):
    return torch.randn(size, 40), torch.randint(3, (size,))


def trainer(make_optimizer=torch.optim.Adam, make_model=small_model):
    """A model, its optimizer and their step. Two calls give identical twins."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        model = make_model()
    optimizer = make_optimizer(model.parameters())

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    return SimpleNamespace(model=model, optimizer=optimizer, step=step)


def state_of(twin):
    """A copy of all that a step can change."""
    return copy.deepcopy(
        {
            "model": twin.model.state_dict(),
            "grads": [p.grad for p in twin.model.parameters()],
            "optimizer": twin.optimizer.state_dict()["state"],
        }
    )


def assert_same_state(actual, expected, **tolerances):
    assert_close(state_of(actual), state_of(expected), **tolerances)


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this release of torch makes no TorchScript"
)
