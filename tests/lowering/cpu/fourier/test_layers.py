"""Spectral layers as people write them, trained beside eager with no call of XLA."""

import copy

import pytest
import torch
from torch import fft, nn

import wholestep as ws


def two_corners(x, weight):
    modes, mixed = fft.rfft2(x), torch.zeros(len(x), 3, 12, 9, dtype=torch.cfloat)
    for rows, own in (slice(4), weight), (slice(-4, None), weight.conj()):
        mixed[:, :, rows, :5] = torch.einsum("bixy,ioxy->boxy", modes[:, :, rows, :5], own)
    return fft.irfft2(mixed, s=x.shape[2:])


def spectrogram(x, weight):
    frames = torch.stft(x.flatten(1), 38, window=torch.hann_window(38), return_complex=True)
    return (weight.flatten(0, 1).flatten(1) @ frames / (2 + 1j)).abs().log1p()


@pytest.mark.parametrize("layer", [two_corners, spectrogram])
def test_a_complex_weight_trains_under_adam(layer):
    def training(weights):
        optimizer = torch.optim.Adam(weights, 0.01)

        def step(x):
            optimizer.zero_grad()
            loss = layer(x * weights[1], weights[0]).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    torch.manual_seed(0)
    ours = nn.ParameterList([torch.randn(3, 3, 4, 5, dtype=torch.cfloat), torch.randn(16)])
    theirs = copy.deepcopy(ours)
    step, eager = (
        ws.compile(training(ours), "cpu", options=ws.Options(whole=True)),
        training(theirs),
    )
    for x in torch.randn(3, 2, 3, 12, 16):
        torch.testing.assert_close(step(x), eager(x))
    torch.testing.assert_close([x.grad for x in ours], [x.grad for x in theirs])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert "XLA" not in str(ws.explain(step))
