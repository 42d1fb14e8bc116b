"""Tiled products, flash attention and library calls, against eager."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import wholestep as ws
from support import assert_close, assert_matches_eager
from triton_support import DEVICE, check, with_gradients

SUMS = {"rtol": 1e-4, "atol": 1e-4}


@pytest.mark.parametrize(("m", "k", "n"), [(33, 70, 45), (64, 64, 64), (290, 5, 40)])
def test_a_product_and_its_epilogue_are_one_kernel(m, k, n):
    def f(x, weight, bias, residual):
        return F.gelu(F.linear(x, weight, bias)) + residual

    arguments = torch.randn(m, k), torch.randn(n, k), torch.randn(n), torch.randn(m, n)
    assert "tl.dot" in check(f, *arguments, launches=1, **SUMS).code


def test_batched_and_transposed_factors_are_read_where_they_lie():
    check(lambda a, b: a.mT @ b.mT, torch.randn(3, 20, 18), torch.randn(3, 35, 20), launches=1)


def test_the_gradients_of_a_layer():
    layer = with_gradients(lambda x, w, b: F.linear(x, w, b).tanh())
    check(layer, torch.randn(2, 9, 24), torch.randn(17, 24), torch.randn(17), **SUMS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_products_are_summed_in_float32(dtype):
    a, b = torch.rand(17, 900).to(dtype), torch.rand(900, 18).to(dtype)
    assert_close(ws.compile(torch.mm, DEVICE)(a, b), (a.double() @ b.double()).to(dtype))


def test_tf32_is_used_only_while_torch_allows_it():
    compiled, x = ws.compile(torch.mm, DEVICE), torch.randn(16, 16)
    try:
        for precision, expected in ("highest", "ieee"), ("high", "tf32"), ("highest", "ieee"):
            torch.set_float32_matmul_precision(precision)
            compiled(x, x)
            assert f'input_precision="{expected}"' in ws.explain(compiled).code
    finally:
        torch.set_float32_matmul_precision("highest")


def test_tf32_factors_are_rounded_to_the_nearest():
    step = 2.0**-10
    x = torch.tensor([1 + 0.75 * step, 1 + 0.25 * step, -1 - 0.75 * step, torch.inf]).repeat(4)
    nan = torch.tensor([2**31 - 1], dtype=torch.int32).view(torch.float32)  # As a GPU makes it.
    left, right = torch.cat([x[:15], nan])[:, None].expand(16, 16), torch.full((16, 16), 1 / 16)
    expected = torch.tensor([1 + step, 1, -1 - step, torch.inf]).repeat(4)
    expected[15] = torch.nan
    try:
        torch.set_float32_matmul_precision("high")
        found = ws.compile(torch.mm, DEVICE)(left.contiguous(), right)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(found[:, 0], expected, rtol=0, atol=0, equal_nan=True)


def attention_inputs(length=40, keys=40, key_heads=4, width=12):
    return torch.randn(1, 4, length, width), *torch.randn(2, 1, key_heads, keys, width)


def assert_flash(report):
    names = "attention_", "attention_query_grad_", "attention_key_grad_"
    assert all(f"def {name}" in report.code for name in names)
    assert "library call" not in report.code


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"keys": 21}, {"scale": 0.4}),
        ({}, {"is_causal": True}),
        ({"length": 19}, {"is_causal": True}),
        ({"key_heads": 2}, {"is_causal": True, "enable_gqa": True}),
    ],
    ids=["plain", "causal", "causal and oblong", "grouped"],
)
def test_attention_forward_and_backward(sizes, options):
    attend = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, **options))
    assert_flash(check(attend, *attention_inputs(**sizes), **SUMS))


@pytest.mark.parametrize("shape", [(1, 1, 1, 40), (1, 4, 40, 40)])
def test_masked_attention(shape):
    attend = with_gradients(F.scaled_dot_product_attention)
    assert_flash(check(attend, *attention_inputs(), torch.rand(shape) < 0.6, **SUMS))


def test_attention_in_bfloat16():
    attend = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    inputs = [x.bfloat16() for x in attention_inputs(70, 70)]
    found, exact = ws.compile(attend, DEVICE)(*inputs), attend(*(x.double() for x in inputs))
    for ours, eager, wide in zip(found, attend(*inputs), exact, strict=True):
        assert (ours - wide).norm() < 2 * (eager - wide).norm()


def test_attention_drops_the_weights_that_the_ir_defines():
    attend = with_gradients(lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.3))
    inputs, results = attention_inputs(), []
    for device in "ndarray", DEVICE:
        compiled = ws.compile(attend, device)
        torch.manual_seed(3)
        results.append(compiled(*inputs))
    assert_close(*results, **SUMS)
    assert_flash(ws.explain(compiled))


@pytest.mark.parametrize("diagonal", [0, 1])
def test_a_spelled_out_mask_becomes_a_flag_only_if_it_is_causal(diagonal):
    def attend(query, key, value):
        key, value = (x[:, :, None].expand(1, 2, 2, 20, 12).flatten(1, 2) for x in (key, value))
        mask = torch.ones(20, 20, dtype=torch.bool).tril(diagonal)
        return F.scaled_dot_product_attention(query, key, value, mask)

    code = check(with_gradients(attend), *attention_inputs(20, 20, 2), **SUMS).code
    assert ("tl.load(bias" in code) == (diagonal == 1)
    assert "key_head = head // 2" in code and "for member in range(2)" in code


@pytest.mark.parametrize("shape", [(2, 4, 2, 3, 5), (2, 4, 3, 2, 5), (2, 2, 6, 2, 5)])
def test_transposes_around_a_reshape_cancel_only_where_they_undo_each_other(shape):
    def f(x):
        y = x.transpose(1, 2).contiguous().view(shape)
        return [y.permute(0, *order, 4).contiguous() for order in itertools.permutations((1, 2, 3))]

    check(f, torch.randn(2, 6, 4, 5))


LIBRARY = {
    "library_conv": (with_gradients(F.conv2d), (2, 3, 8, 8), (4, 3, 3, 3)),
    "fft": (lambda x: torch.fft.rfft(x * 2).abs(), (3, 16)),
    "sort": (lambda x: x.sin().sort().values, (3, 16)),
    "cholesky": (lambda x: torch.linalg.cholesky(x @ x.t() + torch.eye(5)), (5, 5)),
}


@pytest.mark.parametrize("name", LIBRARY)
def test_library_calls_are_listed_and_are_no_fallbacks(name):
    function, *shapes = LIBRARY[name]
    report = check(function, *map(torch.randn, shapes), **SUMS)
    assert any("library call" in line and name in line for line in report.code.splitlines())
    assert "call a library" in str(report)


def test_the_gradient_of_a_narrow_strided_convolution_between_two_others():
    f = with_gradients(lambda x, a, b, c: F.conv2d(F.conv2d(F.conv2d(x, a), b, stride=2), c))
    compiled = ws.compile(f, DEVICE)
    for _ in range(5):
        arguments = torch.randn(4, 4, 10, 10), *torch.randn(3, 4, 4, 1, 1)
        assert_close(compiled(*arguments), f(*arguments), rtol=1e-3, atol=1e-3)


@torch.library.custom_op("triton_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halve.register_fake(torch.empty_like)


def test_a_custom_op_is_a_fallback():
    compiled = assert_matches_eager(lambda x: halve(x.sin()) + 1, torch.randn(5), device=DEVICE)
    assert ws.explain(compiled).fallbacks == ["triton_tests.halve.default"]
