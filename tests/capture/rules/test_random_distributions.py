"""Random ops have eager's distributions. OpInfo can only compare their shapes."""

import math

import pytest
import torch

import wholestep as ws

COUNT = 10_000
WEIGHTS = [0.0, 5.0, 1.0, 0.0, 3.0, 0.5]


def draws(x):
    weights = torch.tensor(WEIGHTS)
    without_replacement = weights.expand(COUNT, -1).multinomial(3)
    return {
        "rand": torch.rand_like(x),
        "uniform": x.clone().uniform_(-2, 5),
        "normal": torch.normal(x + 1, 3.0),
        "complex normal": torch.randn(COUNT, dtype=torch.complex64).imag,
        "exponential": x.clone().exponential_(2),
        "cauchy": x.clone().cauchy_(1, 2),
        "log normal": x.clone().log_normal_(1, 0.5),
        "geometric": x.clone().geometric_(0.3),
        "bernoulli": torch.bernoulli(x + 0.2),
        "randint": torch.randint(-3, 9, (COUNT,)),
        "random int8": x.to(torch.int8).random_(),
        "random int64": x.long().random_(),
        "randperm": torch.randperm(COUNT)[: COUNT // 2],
        "multinomial once": weights.expand(COUNT, -1).multinomial(1),
        "multinomial with replacement": weights.multinomial(COUNT, True),
        "multinomial without": (without_replacement * torch.tensor([36, 6, 1])).sum(1),
        **{f"poisson {rate}": torch.poisson(x + rate) for rate in (0.0, 0.7, 9.9, 10.0, 400.0)},
        **{f"gamma {shape}": torch._standard_gamma(x + shape) for shape in (0.2, 1.0, 30.0)},
        **{
            f"binomial {n} {p}": torch.binomial(x + n, x + p)
            for n, p in ((0, 0.5), (5, 1.0), (3, 0.6), (1000, 0.0099), (20, 0.5), (9000, 0.8))
        },
        "dirichlet": torch._sample_dirichlet(x[:, None] + torch.tensor([0.5, 2.0, 4.0]))[:, 0],
    }


def largest_gap(a, b):
    """Between two empirical distribution functions: the Kolmogorov-Smirnov statistic."""
    a, b = (x.flatten().double().sort().values for x in (a, b))
    points = torch.cat([a, b])
    ours, theirs = (torch.searchsorted(x, points, right=True) / len(x) for x in (a, b))
    return (ours - theirs).abs().max().item()


def test_draws_follow_the_same_distributions_as_eager():
    x = torch.zeros(COUNT)
    ours, theirs = ws.compile(draws, device="ndarray")(x), draws(x)
    for name, expected in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
        # Two samples of one distribution pass this bound 9,999 times in 10,000.
        assert largest_gap(ours[name], expected) < 2.23 * math.sqrt(2 / len(expected)), name
    for name in ("multinomial once", "multinomial with replacement"):
        assert ours[name].unique().tolist() == [1, 2, 4, 5]


@pytest.mark.parametrize("weights", [[1.0, -1.0], [0.0, 0.0], [1.0, math.nan]])
def test_multinomial_refuses_what_is_no_distribution(device, weights):
    with pytest.raises(RuntimeError, match=r"probabilit"):
        ws.compile(lambda x: x.multinomial(1), device=device)(torch.tensor(weights))
