"""Elementwise, reduction, scatter, scan and random kernels, against eager."""

import pytest
import torch
import torch.nn.functional as F

import wholestep as ws
from support import assert_close
from triton_support import DEVICE, check, program_of, with_gradients

VIEWS = {
    "transpose": lambda x, y: x.t().sin() + y.reshape(33, 20),
    "slices": lambda x, y: x[1::2, 3:] * y[::2, :-3],
    "flip": lambda x, y: x.flip(0, 1) - y,
    "broadcast": lambda x, y: x[:, :1] * y[0] + x[3, 4],
    "concatenation": lambda x, y: torch.cat([x.exp(), -y[:, :7], x], 1).tanh(),
    "padding": lambda x, y: F.pad(x * y, (2, 1, 0, 3), value=4.0) + 1,
    "diagonal": lambda x, y: x.diagonal(2) + y[:, 0],
    "windows": lambda x, y: x.unfold(1, 5, 3) * y.unfold(1, 5, 3).cos(),
    "reshaped transpose": lambda x, y: (x.t().reshape(6, 110) + y.view(6, 110)).relu(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_chain_through_a_view_is_one_kernel(name):
    check(VIEWS[name], torch.randn(20, 33), torch.randn(20, 33), launches=1)


def test_a_chain_through_a_gather_is_one_kernel():
    def f(table, index):
        return (table * 2)[index.clamp(0, 9)].sigmoid()

    report = check(f, torch.randn(10, 7), torch.tensor([[3, 9], [0, 30]]))
    assert sum("libdevice.exp" in text for text in report.code.split("@triton.jit")) == 1
    assert report.launches <= 2  # The other one checks the indices.


def test_one_kernel_has_several_results():
    def f(x, y):
        shared = (x * y).exp()
        return shared + 1, shared > 1, shared.half(), y.mul_(2)

    check(f, torch.randn(700), torch.randn(700), launches=1)


@pytest.mark.parametrize(
    "dtype",
    [
        getattr(torch, x)
        for x in ["bool", "uint8", "int32", "int64", "half", "bfloat16", "double", "cfloat"]
    ],
    ids=str,
)
def test_each_type_is_loaded_computed_and_stored(dtype):
    x, y = (torch.rand(2, 5, 9) * 4).floor().to(dtype)
    check(lambda x, y: (x * y + x, x == y, torch.where(x != 0, x, y).sum(1)), x, y)


def test_bfloat16_is_rounded_to_nearest():
    check(lambda x: x.bfloat16(), torch.randn(2000), rtol=0, atol=0)


def test_a_short_row_is_reduced_in_registers_with_its_producer_and_consumer():
    def f(x, y):
        z = (x + y).tanh()
        return (z - z.mean(1, keepdim=True)) / z.amax(1, keepdim=True)

    assert "for start" not in check(f, *torch.rand(2, 9, 300), launches=1).code


def test_a_long_row_is_reduced_in_a_loop():
    assert "for start" in check(lambda x: x.log_softmax(1), torch.randn(2, 9001), launches=1).code


@pytest.mark.parametrize(("shape", "axis"), [((3001, 5), 0), ((70_001,), 0)])
def test_a_tall_reduction_is_split_over_programs(shape, axis):
    def f(x):
        return x.square().sum(axis)

    check(f, torch.randn(shape), launches=2, rtol=1e-5, atol=0)
    assert program_of(f, torch.randn(shape)).steps[0].programs > 1


@pytest.mark.parametrize("shape", [(1, 9000), (9000, 1)])
def test_16_bit_floats_are_summed_in_float32(shape):
    """In bfloat16, 256 + 1 is 256."""
    x = torch.rand(shape).bfloat16()
    total = ws.compile(torch.sum, DEVICE)(x)
    assert total == x.double().sum().bfloat16()


@pytest.mark.parametrize("axes", [0, 1, 2, (0, 2), (0, 1, 2)])
def test_each_kind_of_reduction_over_any_axes(axes):
    def f(x):
        return x.sum(axes), x.amax(axes), x.amin(axes), (x > 2).any(axes), x.var(axes)

    check(f, torch.randn(3, 17, 6))


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, w: x.softmax(1) * w,
        lambda x, w: F.layer_norm(x, (40,), w, w.flip(0)),
        lambda x, w: F.rms_norm(x, (40,), w),
        lambda x, w: F.batch_norm(x, None, None, w, training=True),
    ],
    ids=["softmax", "layer", "rms", "batch"],
)
def test_norms_and_their_gradients(norm):
    check(with_gradients(norm), torch.randn(12, 40), torch.randn(40))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int16], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "amax", "amin"])
def test_a_scatter_combines_repeated_indices(reduce, dtype):
    x, values = (torch.randn(5, 3) * 9).to(dtype), (torch.randn(40, 3) * 9).to(dtype)
    index = torch.randint(4, (40, 3))
    report = check(lambda *a: torch.scatter_reduce(a[0], 0, *a[1:], reduce), x, index, values)
    assert "tl.atomic_" in report.code


def test_an_embedding_gradient_is_scattered():
    check(with_gradients(F.embedding), torch.randint(6, (4, 9)), torch.randn(6, 10))


def test_deterministic_mode_adds_nothing_atomically():
    arguments = torch.randn(5), torch.randint(5, (40,)), torch.randn(40)
    torch.use_deterministic_algorithms(True)
    try:
        report = check(lambda x, i, y: x.index_add(0, i, y), *arguments)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "tl.atomic_" not in report.code


@pytest.mark.parametrize(("shape", "axis"), [((3, 2500), 1), ((70, 19), 0), ((2, 5, 3), 1)])
def test_a_scan_carries_across_tiles(shape, axis):
    x = torch.randint(-9, 9, shape)
    report = check(lambda x: (x.cumsum(axis), (1 + x / 1e3).cumprod(axis)), x, rtol=1e-4, atol=0)
    assert "tl.associative_scan" in report.code and "library call" not in report.code


def test_random_numbers_are_drawn_in_the_kernel_that_uses_them():
    def f(x):
        return F.dropout(x, 0.3) + torch.rand_like(x) * torch.randn_like(x)

    def drawn(device):
        compiled = ws.compile(f, device)
        torch.manual_seed(5)
        return compiled(torch.ones(3, 700)), ws.explain(compiled).launches

    (ours, launches), (defined, _) = drawn(DEVICE), drawn("ndarray")
    assert launches == 1
    assert_close(ours, defined)


@pytest.mark.parametrize("size", [2**31 - 2**21, 2**31 + 8])
def test_offsets_are_64_bit_exactly_where_32_could_overflow(size):
    x = torch.ones(1, dtype=torch.uint8)
    (call,) = program_of(lambda x: x.expand(size) + 1, x).calls({})
    assert ("program.to(tl.int64)" in call.code.body) == (size > 2**31)


def test_64_bit_offsets_give_the_same_results(monkeypatch):
    monkeypatch.setattr("wholestep.lowering.fusion.index.INT32_LIMIT", 0)
    monkeypatch.setattr("wholestep.lowering.triton.attention.INT32_LIMIT", 0)

    def f(x, index):
        y = (x.t() @ x)[index].cumsum(0).softmax(1)[None, None]
        return F.scaled_dot_product_attention(y, y, y)

    assert "program.to(tl.int64)" in check(f, torch.randn(9, 20), torch.tensor([3, 1, 19])).code
