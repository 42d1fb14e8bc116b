import torch
import torch.nn.functional as F

import wholestep as ws
from ir_support import checked, op_counts
from support import assert_matches_eager
from wholestep.lowering.xla.stencils import store_stencil_stages


def diffuse(u, steps=60):
    for _ in range(steps):
        u = u + 0.2 * (F.pad(u[1:], (0, 1)) - 2 * u + F.pad(u[:-1], (1, 0)))
    return u


def test_every_third_step_of_a_stencil_is_stored():
    for steps, barriers in ((2, 0), (10, 3)):
        graph = ws.trace(diffuse, torch.ones(9), steps).ir
        assert op_counts(checked(store_stencil_stages, graph))["barrier"] == barriers


def test_a_long_stencil_compiles():
    assert_matches_eager(diffuse, torch.randn(50), device="xla:cpu")


def test_the_recurrence_in_ctc_loss_compiles():
    def loss_and_gradient(scores, targets):
        scores = scores.detach().requires_grad_()
        loss = F.ctc_loss(
            scores.log_softmax(2), targets, torch.tensor([30, 25]), torch.tensor([6, 4])
        )
        return loss.detach(), torch.autograd.grad(loss, scores)

    targets = torch.randint(1, 5, (2, 6))
    assert_matches_eager(
        loss_and_gradient, torch.randn(30, 2, 5).double(), targets, device="xla:cpu"
    )
