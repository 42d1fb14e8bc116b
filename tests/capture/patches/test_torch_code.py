"""PyTorch's own code that looks at data, and NumPy memory."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.distributions import MultivariateNormal
from torch.nn.functional import gaussian_nll_loss, one_hot
from twins import assert_same_story, raises_at

import wholestep as ws
from support import assert_close, assert_matches_eager, batch, compile_whole, trainer


@pytest.mark.parametrize(
    "function",
    [
        lambda x: gaussian_nll_loss(x, x, x),
        lambda x: one_hot(x.long(), 2),
        lambda x: torch.cov(torch.stack([x, x * x]), aweights=x, fweights=torch.arange(3)),
    ],
)
def test_a_check_holds_for_a_function_that_was_imported_by_name(function):
    compiled = assert_matches_eager(function, torch.rand(3), device="ndarray")
    with pytest.raises(ws.errors.CheckFailedError):
        compiled(-torch.ones(3))


def test_equal_and_allclose_give_symbolic_bools():
    compiled = ws.compile(lambda a, b: (torch.equal(a, b), a.allclose(b)), device="ndarray")
    x = torch.ones(3)
    results = [compiled(x, x + change) for change in (0, 1e-6, 1)]
    assert results == [(True, True), (False, True), (False, False)]


def test_ctc_loss_with_lists_of_lengths():
    def loss(scores, targets):
        return F.ctc_loss(scores.log_softmax(2), targets, [5, 4], [2, 1])

    targets = torch.tensor([[1, 2], [2, 0]])
    assert_matches_eager(loss, torch.randn(5, 2, 3), targets, device="ndarray")


def scaled_training(make_optimizer, overflows):
    def story(wrap):
        twin = trainer(make_optimizer)
        model, optimizer = twin.model, twin.optimizer
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)

        @wrap
        def step(x, y, factor):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y) * factor).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()

        for index in range(6):
            step(*batch(), torch.tensor(1e38 if index in overflows else 1.0))
            yield model.state_dict(), scaler.state_dict()
        yield optimizer

    return story


@pytest.mark.parametrize("overflows", [(0, 3), (2,)])
@pytest.mark.parametrize(
    "make_optimizer",
    [
        torch.optim.AdamW,
        functools.partial(torch.optim.Adam, fused=True),
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    ],
)
def test_a_grad_scaler_skips_the_steps_that_overflow(make_optimizer, overflows):
    assert_same_story(scaled_training(make_optimizer, overflows), "ndarray", captures=1)


def test_a_skipped_first_step_raises_where_its_state_would_be_wrong():
    dampened = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5)
    assert_same_story(scaled_training(dampened, (1,)), "ndarray", captures=1)
    with pytest.raises(ws.errors.CheckFailedError, match="very first step"):
        assert_same_story(scaled_training(dampened, (0,)), "ndarray")


def test_a_write_to_a_numpy_argument_is_made_or_in_a_graph_refused():
    def step(array):
        torch.from_numpy(array).add_(1)

    with raises_at(ws.errors.PythonWriteError, "the step writes to a tensor that shares", "add_"):
        ws.trace(step, np.zeros(3))
    compiled, arrays = compile_whole(step, device="ndarray"), [np.zeros(3), np.ones(3)]
    for array in arrays:
        compiled(array)
    assert [x.tolist() for x in arrays] == [[1] * 3, [2] * 3] and ws.explain(compiled).captures == 1


@pytest.mark.parametrize("size", [3, 5000])
def test_writes_pass_between_arrays_and_their_tensors(device, size):
    def story(wrap):
        arrays = held, given, reached = [np.ones(size, np.float32) for _ in range(3)]
        state = torch.from_numpy(held)

        @wrap
        def step(x):
            torch.from_numpy(reached).add_(state.add_(1))
            return x.mul_(2) + torch.from_numpy(held)

        for count in range(3):
            held[0], given[1], reached[2] = count, 7 * count, -count
            yield step(torch.from_numpy(given)), *map(torch.tensor, arrays)

    assert_same_story(story, device, captures=1)


def test_a_tensor_from_numpy_sees_later_writes_to_the_array():
    def step(x):
        array = np.zeros(3, np.float32)
        shared, copied = torch.from_numpy(array), torch.tensor(array).add_(1)
        before = x + shared
        array[0] = 5
        return before, x + shared, copied

    assert_matches_eager(step, torch.ones(3), device="ndarray")


def test_a_capture_leaves_eager_indexing_as_it_was():
    ws.trace(lambda x, i: x[i] + x[x > 0].sum(), torch.ones(3), torch.tensor(0))
    x = torch.tensor([1.0, -1.0])
    assert_close(x[x > 0], torch.ones(1))
    assert x[torch.tensor(1)].data_ptr() == x[1].data_ptr()


def forward_mode(x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x[:, 1:], x[:, :2] * 2)
        return forward_ad.unpack_dual(dual.tanh().clone().mul_(dual)).tangent


@pytest.mark.parametrize(
    "function",
    [
        forward_mode,
        lambda x: torch.func.jvp(torch.sin, (x,), (x,)),
        lambda x: MultivariateNormal(x[0], x.T @ x + torch.eye(3)).log_prob(x),
        lambda x: x[torch.eye(3).nonzero(as_tuple=True)] + x[torch.tensor([1, 1]).unique()],
        lambda x: x.repeat_interleave(torch.tensor([2, 0, 1]), 0),
        lambda x: x.tensor_split(torch.tensor([1]))[1] + x.new_tensor([x.sum().item()]),
        lambda x: torch.bincount(x.argmax(1), minlength=3) + x.argmax(0).bincount(x[0], 3),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 1, -5, 5),
        lambda x: torch.fake_quantize_per_channel_affine(x, x[0].abs(), x[1].int(), 1, -4, 4),
        lambda x: torch.addmm(x, x.log(), x, alpha=0),
    ],
)
def test_code_that_needs_an_equivalent(function):
    assert_matches_eager(function, torch.randn(3, 3), device="ndarray")


def test_a_count_beyond_minlength_raises():
    graph = ws.trace(lambda x: x.bincount(minlength=2), torch.tensor([0, 1]))
    with pytest.raises(ws.errors.CheckFailedError, match="minlength"):
        ws.compile(graph, device="ndarray")(torch.tensor([0, 2]))


def test_a_sparse_gradient_is_refused():
    table = torch.nn.Embedding(3, 2, sparse=True)
    with pytest.raises(ws.errors.UnsupportedOpError, match="sparse=False"):
        ws.trace(lambda x: table(x).sum().backward(), torch.tensor([1]))
