"""Very long sums, very large and small numbers, and infinite weights."""

import pytest
import torch
import torch.nn.functional as F

import wholestep as ws
from support import assert_close, assert_matches_eager


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((3_000_017, 2), 0),
        ((3, 32768), 1),
        ((2, 2_000_000), 1),
        ((20_000, 512), 0),
        ((2, 100_000, 3), 1),
    ],
)
def test_a_long_sum_along_any_axis_keeps_its_digits(shape, axes, device):
    if device == "triton:interpret":
        shape = tuple(min(size, 20_011) if size > 512 else min(size, 8) for size in shape)
    # Equal terms are the worst case, since their rounding errors do not cancel.
    x = torch.full(shape, 0.1)
    total = ws.compile(lambda x: x.sum(axes), device=device)(x)
    assert_close(total, x.sum(axes, dtype=torch.float64).float(), rtol=2e-6, atol=0)


def test_a_column_of_fifty_million_ones_is_counted_exactly():
    count = ws.compile(lambda x: x.expand(50_000_000, 2).sum(0), device="cpu")
    assert count(torch.ones(2)).tolist() == [50_000_000] * 2


@pytest.mark.parametrize(
    ("channels", "size", "settings"),
    [
        ((2, 3), 3, {}),
        ((2, 1), 3, {"stride": 2}),
        ((4, 1), 3, {"groups": 4}),
        ((2, 2), 8, {"stride": 3, "padding": 1}),
        ((2, 3), 2, {"dilation": 3, "output_padding": 2}),
    ],
    ids=["plain", "one output", "depthwise", "large window", "spare windows"],
)
def test_an_infinite_weight_reaches_only_its_outputs_of_a_transposed_convolution(
    channels, size, settings, device
):
    x, weight = torch.randn(2, channels[0], 5, 4), torch.randn(*channels, size, size)
    x[0, 0, 1, 1], x[1, 0, 2, 2] = 0, torch.inf
    weight[0, 0, 0, 0], weight[0, 0, 1, 1], weight[1, -1, -1, 0] = torch.inf, -torch.inf, torch.nan

    def transposed(x, weight):
        return F.conv_transpose2d(x, weight, **settings)

    # For some shapes, eager's float32 kernel multiplies zeros of its own.
    x, weight = x.double(), weight.double()
    assert_matches_eager(transposed, x, weight, device=device)
    if device not in ("tch", "triton:interpret"):
        result = ws.compile(transposed, device=device)(x.float(), weight.float())
        assert_close(result, transposed(x, weight).float())


@pytest.mark.parametrize("padding", [0, 1, 3])
def test_output_padding_gives_no_term_of_the_weights_gradient(padding, device):
    def gradients(x, weight, grad):
        y = F.conv_transpose1d(x, weight, dilation=3, output_padding=2, padding=padding)
        return torch.autograd.grad(y, (x, weight), grad)

    x, weight = torch.randn(2, 2, 9, requires_grad=True), torch.randn(2, 3, 2, requires_grad=True)
    grad = torch.randn(2, 3, 14 - 2 * padding)
    if not padding:
        grad[..., -1] = torch.inf
    assert_matches_eager(gradients, x, weight, grad, device=device)
