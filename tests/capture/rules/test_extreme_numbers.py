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


SPREADS = {
    "std": lambda x: x.std(),
    "std of columns": lambda x: x.std(0, correction=0),
    "std_mean": lambda x: torch.stack(torch.std_mean(x, 1)),
    "norm of one element": lambda x: x[:, :1].norm(dim=1),
}


@pytest.mark.parametrize("name", SPREADS)
def test_a_spread_is_right_at_every_scale(name, device):
    def spread(x):
        result = SPREADS[name](x)
        return result.detach(), *torch.autograd.grad(result.sum(), x)

    compiled, unit = ws.compile(spread, device=device), torch.randn(6, 50)
    for scale in (1e-30, 1e-21, 1e19, 1e30):
        x = (unit * scale).requires_grad_()
        (value, grad), (wanted, wanted_grad) = compiled(x), spread(x)
        assert wanted.isfinite().all() and wanted.all()
        assert_close((value / scale, grad), (wanted / scale, wanted_grad))


@pytest.mark.parametrize(("scale", "offset"), [(5e18, 0), (1, 1e6), (1e17, 1e23)])
def test_a_variance_neither_overflows_nor_cancels(scale, offset, device):
    x = torch.randn(6, 50) * scale + offset

    def variances(x):
        return x.var(), *torch.var_mean(x, 1)

    expected = tuple(exact.float() for exact in variances(x.double()))
    assert_close(ws.compile(variances, device=device)(x), expected)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_standardizing_has_a_gradient_at_every_scale(scale, device):
    def gradients(x, y):
        (grad,) = torch.autograd.grad((x / x.std()).sin().sum(), x)
        return grad * scale, y / (x.detach() / y) / scale, y / x.detach() / y * scale

    x, y = (torch.rand(2, 50) + 1) * scale
    assert_matches_eager(
        gradients, x.clone().requires_grad_(), y, device=device, rtol=1e-4, atol=1e-4
    )


AT_A_BOUND = {
    "hardtanh": lambda x, bound: F.hardtanh(x, -bound, bound),
    "clamp": lambda x, bound: x.clamp(-bound, bound),
    "threshold": lambda x, bound: F.threshold(x, bound, 2.0),
    "softshrink": F.softshrink,
    "hardshrink": F.hardshrink,
    "comparison": lambda x, bound: x * (x > bound) + x * (x == -bound),
    "logit": lambda x, bound: torch.logit(x, bound / 2),
    "hinge": lambda x, bound: (x - bound).relu() + (bound - x).relu() + (x + bound).sign(),
    "remainder": lambda x, bound: x % bound + x.fmod(bound),
    "floor_divide": lambda x, bound: x * (bound // x.detach()) * (x.detach() // bound),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_numbers_at_a_python_bound_fall_on_eagers_side(dtype, device):
    def each(x, bound):
        results = {name: op(x, bound) for name, op in AT_A_BOUND.items()}
        return {k: (y.detach(), *torch.autograd.grad(y.sum(), x)) for k, y in results.items()}

    for bound in (0.3, 0.9):  # One rounds up and the other down, in both types.
        near = torch.tensor([bound, -bound, bound / 2, 1 - bound / 2], dtype=dtype)
        # Eager's vector loop and its scalar tail differ at the bound. 64 elements have no tail.
        x = torch.cat([near, near.nextafter(2 * near), near.nextafter(0 * near), near] * 4)
        assert_matches_eager(each, x.requires_grad_(), bound, device=device, rtol=0.03, atol=0)
