"""An op with no generated kernel goes to XLA, and the rest of a model does not."""

import copy

import pytest
import torch
from torch import nn

import wholestep as ws


def spectral(h):
    spectrum = torch.fft.rfft(h)
    gate = spectrum.abs().mean(-1, keepdim=True).sigmoid()
    return torch.fft.irfft(spectrum * gate, h.shape[-1])


ANGLES = torch.polar(torch.ones(256, 128), torch.linspace(0, 9, 256 * 128).view(256, 128))


def rotary(h):
    return torch.view_as_real(torch.view_as_complex(h.view(256, 128, 2)) * ANGLES).flatten(1)


def whitened(h):
    factor = torch.linalg.cholesky(h[:, :8].T @ h[:, :8] / 256 + torch.eye(8))
    return h * torch.linalg.solve_triangular(factor, h[:8, :1], upper=False).sum()


def branching(h):
    with torch.no_grad():
        scale = torch.cond(h.sum() > 0, lambda x: x.cos().mean(), lambda x: x.sin().mean(), (h,))
    return h * scale


def training(model, middle):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(x):
        optimizer.zero_grad()
        loss = (model[1](middle(model[0](x))) - x).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def two_layers():
    torch.manual_seed(0)
    return nn.ModuleList([nn.Linear(256, 256), nn.Linear(256, 256)])


@pytest.mark.parametrize("middle", [spectral, rotary, whitened, branching])
def test_training_through_an_island(middle):
    ours = two_layers()
    theirs = copy.deepcopy(ours)
    step, eager = ws.compile(training(ours, middle), device="cpu"), training(theirs, middle)
    for x in torch.randn(3, 256, 256):
        torch.testing.assert_close(step(x), eager(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert "of this graph's steps, since no kernel is generated" in str(ws.explain(step))


def test_stored_code_holds_its_islands(tmp_path):
    model, x = two_layers().requires_grad_(False), torch.randn(256, 256)

    def forward(x):
        return model[1](spectral(model[0](x)))

    ws.save(ws.trace(forward, x), tmp_path / "model.wstep", targets=["cpu"])
    program = ws.load(tmp_path / "model.wstep", device="cpu")
    torch.testing.assert_close(torch.from_numpy(program(x.numpy())), forward(x))
    assert ws.explain(program).compilations == 0
    assert "HloModule" in ws.explain(program).code


def test_a_failed_factorization_leaves_the_state_as_it_was():
    model = two_layers()
    step = ws.compile(
        training(model, lambda h: h * torch.linalg.cholesky(h[:2, :2] * 0 - 1).sum()), device="cpu"
    )
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ws.errors.CheckFailedError, match="positive-definite"):
        step(torch.randn(256, 256))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
