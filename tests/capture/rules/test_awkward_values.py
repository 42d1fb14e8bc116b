"""Infinities, NaNs, zeros, ties and exact results, which OpInfo's random samples seldom hold."""

import math

import pytest
import scipy.special as reference
import torch

import wholestep as ws
from support import assert_close, assert_matches_eager

FINITE = [0.0, -0.0, 1e-30, 1e-7, 0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 7.0, 19.9, 20.1, 80.0, 1e4, 1e20]
AWKWARD = [*FINITE, *(-x for x in FINITE[2:]), math.inf, -math.inf, math.nan]
UNARY = (
    "abs acos acosh angle asin asinh atan atanh ceil cos cosh digamma erf erfc erfinv exp exp2 "
    "expm1 floor frac frexp isfinite isneginf isposinf lgamma log log10 log1p log2 logit "
    "nan_to_num reciprocal round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh trunc"
)
SPECIAL = "entr erfcx i0e i1e log_ndtr ndtr ndtri spherical_bessel_j0"
BINARY = (
    "atan2 copysign fmax fmin fmod heaviside hypot isclose logaddexp logaddexp2 maximum minimum "
    "pow xlogy"
)


@pytest.mark.parametrize(("backend", "dtype"), [("cpu", torch.float32), ("ndarray", torch.float64)])
def test_functions_of_one_awkward_number(backend, dtype):
    def functions(x):
        ordinary = {name: getattr(torch, name)(x) for name in UNARY.split()}
        return ordinary | {name: getattr(torch.special, name)(x) for name in SPECIAL.split()}

    assert_matches_eager(functions, torch.tensor(AWKWARD, dtype=dtype), device=backend)


def test_functions_of_two_awkward_numbers(lowered_device):
    def functions(a, b):
        return {name: getattr(torch, name)(a, b) for name in BINARY.split()}

    x = torch.tensor([x for x in AWKWARD if abs(x) not in (1e-30, 1e20)])
    assert_matches_eager(functions, x[:, None].clone(), x, device=lowered_device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_whole_powers_roots_and_logarithms_are_exact(lowered_device, dtype):
    def exact(n):
        results = [(n * 41) // 41, (n * 49) % 49, torch.exp2(n - 1), torch.log2(2**n)]
        return [*results, torch.log10(10 ** n[:9]), torch.hypot(3 * n, 4 * n), (n * n).sqrt()]

    n = torch.arange(1, 60, dtype=dtype)
    assert_matches_eager(exact, n, device=lowered_device, rtol=0, atol=0)


def test_integer_arithmetic_at_the_limits(lowered_device):
    def functions(a, b):
        safe = torch.where(b == 0, 7, b)
        results = [a // safe, a % safe, a.fmod(safe), a.div(safe, rounding_mode="trunc")]
        return [*results, a << b, a >> b, a.gcd(b), a.lcm(b % 100), a ** (b % 5), a * b, a.abs()]

    for dtype in (torch.int8, torch.int64):
        top = torch.iinfo(dtype).max
        x = torch.tensor([0, 1, -1, 2, -2, 7, -7, 55, 89, 64, top, -top], dtype=dtype)
        assert_matches_eager(functions, x[:, None].clone(), x, device=lowered_device)


def test_gcd_of_the_largest_fibonacci_numbers(lowered_device):
    a, b = torch.tensor([4660046610375530309]), torch.tensor([7540113804746346429])
    assert_matches_eager(torch.gcd, a, b, device=lowered_device)


def test_order_with_nans_and_ties(lowered_device):
    nan, inf = math.nan, math.inf
    x = torch.tensor(
        [
            [nan, 1, 3, 1, 2],
            [2, 2, nan, -inf, inf],
            [0.0, -0.0, 0.0, 5, -nan],
            [4, 1, 4, 1, 1],
            [-inf, -inf, 3, 200, -200],
            [nan] * 5,
        ]
    )

    def ordered(x):
        names = "max min argmax argmin amax cummax cummin median logcumsumexp logsumexp nansum"
        results = {name: getattr(torch, name)(x, 1) for name in names.split()}
        return results | {
            "sort": [x.sort(stable=True, descending=down) for down in (False, True)],
            "values": [x.nanmedian(1)[0], x.topk(2)[0], x.kthvalue(4)[0], x[3:5].mode()[0]],
            "whole": [x.median(), x.nanmedian(), x.nanquantile(0.3, 1), x.quantile(0.3, 1)],
            "search": [torch.bucketize(x, x[3].sort()[0], right=right) for right in (False, True)],
            "member": [torch.isin(x, x[1]), torch.isin(x, x[:4].repeat(9, 1))],
        }

    assert_matches_eager(ordered, x, device=lowered_device)


def test_nans_and_infinities_in_rows_longer_than_a_vector(lowered_device):
    x = torch.randn(9, 37)
    x[0, 0] = x[1, 20] = x[2, 36] = x[3] = math.nan
    x[4], x[5, 3], x[6], x[7, ::2] = -math.inf, math.inf, 0, -math.inf

    def reduced(x):
        names = "max min argmax cummax logsumexp nansum softmax log_softmax cumsum cumprod var prod"
        results = [getattr(torch, name)(x, axis) for name in names.split() for axis in (0, 1)]
        return results, torch.max_pool2d(x[None], 2), torch.layer_norm(x, [37]), x @ x.T

    assert_matches_eager(reduced, x, device=lowered_device, rtol=1e-4, atol=1e-5)


def test_special_functions_reach_double_precision():
    """Against SciPy, since several of eager's float64 kernels have only float32's precision."""
    same = {name: name for name in ["i0e", "i1e", "i1", "erfcx", "digamma", "log_ndtr"]}
    same |= {f"bessel_{name}": name for name in ("j0", "j1", "y0", "y1")}
    same |= {"scaled_modified_bessel_k0": "k0e", "scaled_modified_bessel_k1": "k1e"}
    x = torch.cat([torch.logspace(-12, 0, 13), torch.linspace(1.1, 60, 50)]).double()
    a = torch.tensor([0.01, 0.5, 1.4, 3, 20, 55], dtype=torch.float64)[:, None]

    def functions(x, a, module, names, airy):
        results = [getattr(module, name)(x) for name in names]
        results += [module.gammainc(a, x), module.gammaincc(a, x), module.zeta(a[2:5], x + 0.1)]
        return [*results, module.ndtri(x / 61), module.digamma(-x - 0.3), airy(x), airy(-x)]

    special = torch.special
    compiled = ws.compile(
        lambda x, a: functions(x, a, special, same, special.airy_ai), device="ndarray"
    )
    expected = functions(
        x.numpy(), a.numpy(), reference, same.values(), lambda x: reference.airy(x)[0]
    )
    assert_close(compiled(x, a), list(map(torch.tensor, expected)), rtol=1e-9, atol=1e-13)


def test_the_gradient_of_erfinv_near_its_poles(lowered_device):
    def gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.erfinv().sum(), x)

    x = 1 - torch.logspace(-4, -1, 30)
    assert_matches_eager(gradient, x, device=lowered_device, rtol=1e-5, atol=0)
