"""Ops with no lowering, on the two back ends that can call PyTorch's kernels."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.library import custom_op
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from support import assert_close, assert_matches_eager, assert_same_state, batch, state_of, trainer
from wholestep.runtime.backends.cpu.executable import CpuExecutable

pytestmark = pytest.mark.filterwarnings("ignore::wholestep.errors.WholestepWarning")
calls = []


@pytest.fixture(params=["flex", "tch"])
def device(request):
    calls.clear()
    return request.param


def like_first(x, *_):
    return torch.empty_like(x)


@custom_op("wstest::cube", mutates_args=())
def cube(x: Tensor) -> Tensor:
    calls.append("cube")
    if x.isnan().any():
        raise ValueError("cube met a NaN")
    return torch.tensor(x.numpy() ** 3)


cube.register_fake(like_first)
cube.register_autograd(
    lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@custom_op("wstest::accumulate", mutates_args=["total"])
def accumulate(total: Tensor, x: Tensor, scale: float = 1.0) -> Tensor:
    total.add_(x, alpha=scale)
    return x.sum()


accumulate.register_fake(lambda total, x, scale=1.0: x.new_empty(()))


@custom_op("wstest::log", mutates_args=())
def log(x: Tensor, label: str) -> None:
    calls.append((label, x.tolist()))


@custom_op("wstest::powers", mutates_args=())
def powers(xs: list[Tensor], count: int) -> tuple[list[Tensor], Tensor]:
    return [xs[0] ** n for n in range(count)], xs[1].t().clone()


powers.register_fake(lambda xs, count: ([like_first(xs[0])] * count, xs[1].t().clone()))


@custom_op("wstest::noisy", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noisy(x: Tensor) -> Tensor:
    return torch.rand_like(x)


@custom_op("wstest::secretly_noisy", mutates_args=())
def secretly_noisy(x: Tensor) -> Tensor:
    return torch.rand_like(x)


noisy.register_fake(like_first)
secretly_noisy.register_fake(like_first)


class Cubed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(40, 64), nn.Linear(64, 3))

    def forward(self, x):
        return self[1](cube(cube(self[0](x)).tanh()))


def test_flex_is_cpu_for_a_graph_with_no_foreign_op():
    graph = ws.trace(torch.sin, torch.ones(2)).ir
    assert type(ws.Device("flex").backend.compile(graph)) is CpuExecutable


def test_flex_warns_once_per_op_at_the_users_line_and_lists_it():
    @custom_op("wstest::announced", mutates_args=())
    def announced(x: Tensor) -> Tensor:
        return x + 1

    announced.register_fake(like_first)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in (1, 2):
            compiled = ws.compile(lambda x: announced(announced(x)), device="flex")
            assert_close(compiled(torch.zeros(size)), torch.full((size,), 2.0))
    (warning,) = [x for x in caught if x.category is ws.errors.WholestepWarning]
    assert "wstest.announced" in str(warning.message) and warning.filename == __file__
    assert ws.explain(compiled).fallbacks == ["wstest.announced.default"]


def test_other_back_ends_name_the_op_and_the_remedy(lowered_device):
    with pytest.raises(ws.errors.UnsupportedOpError, match=r"wstest\.cube.*device='flex'"):
        ws.compile(cube, device=lowered_device)(torch.ones(2))


def test_training_through_a_custom_op_follows_eager_and_survives_its_error(device):
    eager, twin = trainer(make_model=Cubed), trainer(make_model=Cubed)
    step = ws.compile(twin.step, device=device)
    for _ in range(2):
        x, y = batch()
        assert_close(step(x, y), eager.step(x, y))
        before = state_of(twin)
        with pytest.raises(ValueError, match="cube met a NaN") as raised:
            step(x * torch.nan, y)
        assert __file__ in raised.value.__notes__[0]
        assert_close(state_of(twin), before, rtol=0, atol=0)
    assert_same_state(twin, eager)


def test_a_mutating_op_writes_through_views_of_arguments(device):
    def function(table, x):
        return accumulate(table[:, 0], x, 2.0) + accumulate(table[:, 1], table[:, 0]), table * 2

    assert_matches_eager(function, torch.randn(3, 2), torch.randn(3), device=device)


def test_a_mutating_op_sees_one_tensor_given_twice_as_one(device):
    assert_matches_eager(lambda x: accumulate(x, x), torch.randn(3), device=device)


@pytest.mark.parametrize("device", ["flex", "triton:interpret"])
def test_state_that_does_not_depend_on_an_op_is_untouched_when_it_raises(device):
    if device.startswith("triton"):
        pytest.importorskip("triton")
    total, copied, table = torch.zeros(3), torch.zeros(3), torch.zeros(4, 3)

    def function(x):
        total.add_(1)
        copied.copy_(x.sin())
        table[1] = x
        return cube(x + copied + table.sum(0))

    step = ws.compile(function, device=device)
    step(torch.ones(3))
    before = [x.clone() for x in (total, copied, table)]
    with pytest.raises(ValueError, match="NaN"):
        step(torch.full((3,), torch.nan))
    assert_close([total, copied, table], before, rtol=0, atol=0)
    assert ws.explain(step).launches > 1


def test_state_that_an_op_wrote_is_untouched_when_a_later_op_raises(device):
    total = torch.zeros(3)
    step = ws.compile(lambda x: cube(accumulate(total, x)), device=device)
    step(torch.ones(3))
    with pytest.raises(ValueError, match="NaN"):
        step(torch.full((3,), torch.nan))
    assert_close(total, torch.ones(3))


def test_a_write_that_overlaps_another_argument_is_refused():
    x = torch.ones(4)
    with pytest.raises(ws.errors.UnsupportedOpError, match="another argument also views"):
        ws.trace(lambda x: accumulate(x[1:], x[:-1]), x)
    with pytest.raises(ws.errors.UnsupportedOpError, match="another argument also views"):
        ws.trace(accumulate, x[1:], x[:-1])


def test_side_effects_happen_once_each_and_in_order(device):
    def function(x):
        log(x.exp().log().round(), "late")
        log(x, "twice")
        log(x, "twice")
        cube(x)

    compiled = ws.compile(function, device=device)
    for value in (1.0, 2.0):
        calls.clear()
        compiled(torch.tensor(value))
        assert calls == [("late", value), ("twice", value), ("twice", value), "cube"]


def test_no_kernel_runs_after_a_failed_index_check(device):
    def function(table, index):
        log(index, "before")
        return cube(F.embedding(index + 1, table))

    with pytest.raises(IndexError):
        ws.compile(function, device=device)(torch.ones(3, 2), torch.tensor([7]))
    assert calls == [("before", [7])]


def test_lists_go_in_and_come_out(device):
    def function(x, y):
        listed, transposed = powers([x, y], 3)
        return listed[2] + 1, listed[0], transposed, transposed.stride()

    assert_matches_eager(function, torch.randn(2), torch.randn(2, 3), device=device)


def test_random_ops_differ_between_calls_and_repeat_under_a_seed(device):
    compiled = ws.compile(lambda x: torch.stack([noisy(x), noisy(x)]), device=device)
    x = torch.ones(8)
    first, second = compiled(x), compiled(x)
    torch.manual_seed(0)
    assert torch.equal(compiled(x), first)
    assert not torch.equal(first, second) and not torch.equal(*first)


@pytest.mark.parametrize("draw", [noisy, secretly_noisy], ids=["tagged", "untagged"])
def test_a_recomputed_random_op_draws_the_same_numbers(device, draw):
    def function(x):
        y = checkpoint(lambda x: x * draw(x.detach()), x, use_reentrant=False)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    assert_close(*ws.compile(function, device=device)(torch.ones(8, requires_grad=True)))


def test_autocast_around_the_call_does_not_reach_the_kernels(device):
    @custom_op(f"wstest::gram_{device}", mutates_args=())
    def gram(x: Tensor) -> Tensor:
        return x @ x

    gram.register_fake(like_first)
    x = torch.randn(3, 3)
    with torch.autocast("cpu"):
        result = ws.compile(gram, device=device)(x)
    assert_close(result, x @ x)


@pytest.mark.parametrize(
    ("size", "note"), [(8, "XLA runs this graph,"), (320, "XLA runs 2 of this graph's steps")]
)
def test_complex_values_pass_between_xla_and_a_custom_op(size, note):
    calls.clear()
    total = torch.zeros(size, size)

    def function(x):
        spectrum = cube(torch.fft.rfft(x @ x / size).asinh())
        return total.add_(torch.fft.irfft(spectrum.asinh(), size) / size).clone()

    compiled, x = ws.compile(function, device="flex"), torch.randn(size, size)
    found = compiled(x)
    assert_close(total, found)
    assert_close(found * 2, function(x), rtol=1e-4, atol=1e-4)
    assert note in str(ws.explain(compiled)) and calls == ["cube"] * 2
    assert ws.explain(compiled).fallbacks == ["wstest.cube.default"]


def test_a_custom_op_may_call_compiled_code_and_even_its_own_caller():
    @custom_op("wstest::nested", mutates_args=())
    def nested(x: Tensor) -> Tensor:
        calls.append("nested")
        return x + (inner(x) + outer(x / 2) if len(calls) < 3 else 0)

    def products(x):
        return (x @ x).sin() @ (x @ x.T).cos() / 16

    def function(x):
        kept = products(x)
        return nested(kept @ x / 4) @ kept + x

    nested.register_fake(like_first)
    x, inner, outer = torch.randn(16, 16), products, function
    calls.clear()
    expected = function(x)
    inner, outer = (ws.compile(f, device="flex") for f in (products, function))
    inner(x)
    for _ in range(2):
        calls.clear()
        assert_close(outer(x), expected, rtol=1e-4, atol=1e-4)
        assert calls == ["nested"] * 3


def test_a_custom_op_may_keep_its_operands(device):
    @custom_op(f"wstest::keep_{device}", mutates_args=())
    def keep(xs: list[Tensor]) -> None:
        calls.append(xs)

    weight = torch.arange(6.0)
    compiled = ws.compile(lambda x: keep([x.sin(), x[1:], weight[2:]]), device=device)
    inputs = torch.randn(2, 6)
    for x in inputs:
        compiled(x.clone())
    assert ws.explain(compiled).time_by_line  # Timing it must not run the op.
    assert_close(calls, [[x.sin(), x[1:], weight[2:]] for x in inputs])


def test_a_wrong_fake_kernel_is_an_error(device):
    @custom_op(f"wstest::shorter_{device}", mutates_args=())
    def shorter(x: Tensor) -> Tensor:
        return x[1:].clone()

    shorter.register_fake(like_first)
    with pytest.raises(ws.errors.UnsupportedOpError, match="register_fake"):
        ws.compile(shorter, device=device)(torch.ones(3))


def test_an_op_that_returns_a_python_number_is_refused():
    @custom_op("wstest::count", mutates_args=())
    def count(x: Tensor) -> int:
        return int(x.sum())

    count.register_fake(lambda x: 0)
    with pytest.raises(ws.errors.UnsupportedOpError, match="returns a Python int"):
        ws.trace(count, torch.ones(3))


@custom_op("wstest::add_strides", mutates_args=["total"])
def add_strides(total: Tensor, x: Tensor) -> None:
    calls.append(x.data_ptr())
    total.add_(x + 10 * x.stride(0) + total.stride(0))


@pytest.mark.parametrize("dynamic", [None, {0: {0: "rows"}}])
def test_a_kernel_gets_eagers_layout_and_a_transposed_weight_is_not_copied(device, dynamic):
    weight = torch.randn(4, 2, 3)

    def step(x):
        add_strides(total := (x * weight[0, 0, 0]).permute(1, 2, 0), x.permute(1, 2, 0))
        add_strides(other := torch.zeros(2, 3, 4), weight.permute(1, 2, 0))
        return total, other

    compiled = ws.compile(step, device, dynamic=dynamic, options=ws.Options(whole=True))
    for rows in (4, 5):
        expected = step(x := torch.randn(rows, 2, 3))
        assert_close(compiled(x), expected)
        assert calls[-1] == weight.data_ptr()


def test_the_gradient_of_a_grouped_product_whose_rows_are_not_aligned(device):
    def step(x, weight, ends):
        x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
        y = F.grouped_mm(x, weight.mT, offs=ends)
        return torch.autograd.grad(y.square().sum(), (x, weight))

    if not hasattr(F, "grouped_mm"):
        pytest.skip("this torch has no grouped_mm")
    x, weight = (torch.randn(shape).bfloat16() for shape in [(5, 8), (2, 16, 8)])
    assert_matches_eager(step, x, weight, torch.tensor([2, 5]).int(), device=device)
