"""Eager approximates these gradients, so the exact ones come from SciPy's quantile functions."""

import itertools

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Beta, Dirichlet, Gamma

import wholestep as ws
from support import assert_close, compile_whole

SHAPES = [0.02, 0.3, 1.0, 2.5, 9.0, 150.0, 2e4]
QUANTILES = [1e-3, 0.1, 0.5, 0.8, 0.999]


def draws_and_slopes(quantile_function, *grids):
    a, *others = np.array([*itertools.product(*grids)]).T
    step = a * 1e-5
    x, above, below = (quantile_function(a + shift, *others) for shift in (0, step, -step))
    return map(torch.from_numpy, (x, (above - below) / (2 * step), a, *others))


def test_the_gradient_of_a_gamma_draw(lowered_device):
    x, slope, a, _ = draws_and_slopes(lambda a, q: stats.gamma.ppf(q, a), SHAPES, QUANTILES)
    gradient = compile_whole(torch._standard_gamma_grad, lowered_device)(a, x)
    assert_close(gradient, slope, rtol=1e-5, atol=0)
    assert_close(gradient, torch._standard_gamma_grad(a, x), rtol=2e-3, atol=0)


def test_the_gradient_of_a_beta_draw(lowered_device):
    found = draws_and_slopes(lambda a, b, q: stats.beta.ppf(q, a, b), SHAPES, SHAPES, QUANTILES)
    x, slope, a, b, _ = found
    gradient = compile_whole(torch._dirichlet_grad, lowered_device)(x, a, a + b)
    is_resolved = 1 - x > 1e-4  # Nearer to 1, the difference of two quantiles is mostly rounding.
    assert_close((gradient * (1 - x))[is_resolved], slope[is_resolved], rtol=1e-4, atol=0)
    assert gradient.isfinite().all()
    ratio = (gradient / torch._dirichlet_grad(x, a, a + b))[is_resolved]
    assert (ratio - 1).abs().median() < 1e-3


@pytest.mark.parametrize(
    "make",
    [lambda a: Gamma(a, 2.0), lambda a: Beta(a, 3.0), lambda a: Dirichlet(a.view(-1, 2))],
    ids=["gamma", "beta", "dirichlet"],
)
def test_the_mean_gradient_of_draws_is_the_gradient_of_the_mean(make):
    def gradient(a, take):
        return torch.autograd.grad(take(make(a.repeat(5000))).flatten()[::2].mean(), a)[0]

    def sampled(a):
        return gradient(a, lambda distribution: distribution.rsample())

    a = torch.tensor([0.7, 2.0], requires_grad=True)
    expected = gradient(a, lambda distribution: distribution.mean)
    assert_close(compile_whole(sampled, "ndarray")(a), expected, rtol=0.03, atol=0)
    assert ws.verify(sampled, a, device="ndarray", steps=1).ok
