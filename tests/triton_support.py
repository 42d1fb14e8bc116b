"""Runs programs in Triton's interpreter, and looks at the kernels that were generated for them."""

import os

import torch

import wholestep as ws
from support import assert_matches_eager
from wholestep.lowering.triton.pipeline import lower
from wholestep.lowering.triton.program import Settings
from wholestep.lowering.triton.target import Target
from wholestep.runtime.call.checked import graph_for

DEVICE = "triton:interpret"
IS_CHOSEN = DEVICE in os.environ.get("WHOLESTEP_TEST_DEVICES", "")
"""Under `make test-triton`, which has time for the slow tests."""


def check(function, *args, launches=None, **tolerances):
    """Requires eager's results with no fallback, and gives the report."""
    report = ws.explain(assert_matches_eager(function, *args, device=DEVICE, **tolerances))
    assert report.fallbacks == []
    assert launches in (None, report.launches), report.code
    return report


def program_of(function, *args, target="cuda:sm_90", **settings):
    """What would run on a GPU. Nothing is compiled or launched."""
    graph = graph_for(ws.trace(function, *args).ir, makes_checks=True)
    return lower(graph, Settings(Target.named(target), **settings))


def with_gradients(function):
    """Also returns the gradient of each float argument."""

    def both(*args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        result = function(*args)
        weights = torch.arange(result.numel()).reshape(result.shape).cos().to(result.dtype)
        wanted = [x for x in args if x.requires_grad]
        return result.detach(), *torch.autograd.grad(result, wanted, weights)

    return both
