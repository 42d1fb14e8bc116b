import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import assert_cases_match_eager
from torch import tensor

import wholestep as ws
from support import assert_close, assert_matches_eager

INDICES, OFFSETS = tensor([3, 1, 1, 4, 0, 2, 1]), tensor([0, 3, 3, 6])


def test_bags_may_be_empty_or_padded(lowered_device):
    weight = torch.randn(5, 3)
    cases = [
        (partial(F.embedding_bag, mode=mode, **options), INDICES, weight, offsets)
        for mode in ("sum", "mean", "max")
        for options, offsets in (
            ({"padding_idx": 1}, OFFSETS),
            ({"include_last_offset": True}, tensor([0, 2, 7, 7])),
        )
    ]

    def weighted(weight, scales):
        return F.embedding_bag(INDICES, weight, OFFSETS, mode="sum", per_sample_weights=scales)

    assert_cases_match_eager([*cases, (weighted, weight, torch.randn(7))], lowered_device)


def test_bag_gradients_scaled_by_frequency():
    bag = partial(F.embedding_bag, scale_grad_by_freq=True)
    bags = [bag, partial(bag, mode="sum"), partial(bag, padding_idx=1)]
    assert_cases_match_eager([(f, INDICES, torch.randn(5, 3), OFFSETS) for f in bags], "ndarray")


def test_max_norm_shrinks_only_the_rows_that_are_read(device):
    embed = partial(F.embedding, max_norm=1.0)
    assert_matches_eager(embed, tensor([[3, 1], [1, 1]]), torch.randn(5, 6), device=device)


@pytest.mark.parametrize(
    ("function", "arguments", "error"),
    [
        (F.embedding_bag, (INDICES, torch.ones(4, 2), OFFSETS), IndexError),
        (F.embedding_bag, (INDICES, torch.ones(5, 2), tensor([1, 3])), RuntimeError),
        (F.embedding_bag, (INDICES, torch.ones(5, 2), tensor([0, 9])), RuntimeError),
        (F.binary_cross_entropy, (tensor([1.5]), tensor([1.0])), RuntimeError),
        (F.multi_margin_loss, (torch.ones(1, 3), tensor([3])), IndexError),
        (F.multilabel_margin_loss, (torch.ones(2), tensor([2, 0])), IndexError),
        (F.ctc_loss, (torch.ones(2, 1, 3), tensor([[1]]), tensor([3]), tensor([1])), RuntimeError),
    ],
)
def test_data_that_eager_rejects_raises(function, arguments, error):
    with pytest.raises(error):
        ws.compile(function, device="ndarray")(*arguments)


def test_margin_losses():
    x, labels = torch.randn(3, 4), tensor([[2, 0, -1, 1], [-1, 0, 0, 0], [1, 1, 3, -1]])
    cases = [
        (partial(loss, reduction=reduction), x, target)
        for reduction in ("none", "mean", "sum")
        for loss, target in (
            (F.multilabel_margin_loss, labels),
            (partial(F.multi_margin_loss, p=2, weight=torch.rand(4)), tensor([1, 3, 0])),
        )
    ]
    assert_cases_match_eager(cases, "ndarray")


def test_ctc_loss_reads_its_lengths_on_every_call(lowered_device):
    def step(logits, *targets_and_lengths):
        logits = logits.detach().requires_grad_()
        options = {"reduction": "none", "zero_infinity": True}
        loss = F.ctc_loss(logits.log_softmax(2), *targets_and_lengths, **options)
        return loss.detach(), torch.autograd.grad(loss.sum(), logits)

    compiled = ws.compile(step, device=lowered_device)
    logits, targets = torch.randn(5, 3, 4), tensor([1, 1, 2, 3, 2, 2])
    for inputs, outputs in (([5, 4, 3], [3, 1, 2]), ([2, 5, 5], [2, 0, 4]), ([5, 0, 1], [6, 0, 0])):
        arguments = logits, targets, tensor(inputs), tensor(outputs)
        assert_close(compiled(*arguments), step(*arguments))
    assert ws.explain(compiled).captures == 1


def test_distances_between_equal_rows_have_no_gradient():
    x = torch.randn(4, 3)
    x[1] = x[0]
    orders = (0, 0.5, 1, 1.5, 2, 3, math.inf)
    cases = [(partial(torch.cdist, p=p), x.expand(2, 4, 3), x[:2].clone()) for p in orders]
    cases.append((partial(torch.cdist, p=3), x[None], x.expand(0, 4, 3)))
    assert_cases_match_eager(cases + [(partial(F.pdist, p=p), x) for p in orders], "ndarray")


def test_rrelu_draws_a_slope_that_its_gradient_repeats(device):
    def step(x):
        x = x.detach().requires_grad_()
        y = F.rrelu(x, 0.1, 0.3, training=True)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    x = torch.linspace(-2, 2, 200)
    y, slopes = ws.compile(step, device=device)(x)
    assert_close(y, x * slopes)
    assert (slopes[100:] == 1).all()
    assert 0.1 <= slopes[:100].min() < 0.13 < 0.27 < slopes[:100].max() <= 0.3


@pytest.mark.skipif(not hasattr(F, "linear_cross_entropy"), reason="this release of torch lacks it")
def test_chunked_linear_cross_entropy():
    loss = partial(F.linear_cross_entropy, options=torch.nn.LinearCrossEntropyOptions())
    cases = [(loss, torch.randn(6, 3), torch.randn(4, 3), torch.randint(4, (6,)))]
    assert_cases_match_eager(cases, "ndarray")
