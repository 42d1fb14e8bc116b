"""`x[i]`, `narrow` and `x[mask]`, where only the running program knows the places."""

import pytest
import torch
import torch.nn.functional as F
from twins import assert_same_story, raises_at

import wholestep as ws
from support import assert_close, assert_matches_eager


def follows_its_base(x, i):
    row = x[i]
    x.mul_(2)
    return row + 1


def writes_through(x, i):
    x[i].add_(1)
    x[i, 1:][0] = 7
    x[:, i] += x[i - 1].sum()
    x[i, i] = -1
    x.narrow(1, i - 1, 2).neg_()


def copies_where_eager_does(x, i):
    x[:, i].contiguous().zero_()
    x[i].contiguous().add_(1)


def in_a_loop(x, i):
    start = torch.zeros_like(i), torch.zeros(4)
    return torch.while_loop(lambda k, _: k < 3, lambda k, sum: (k + 1, sum + x[k]), start)


def with_gradient(function):
    def differentiated(x, *rest):
        x = x.detach().requires_grad_()
        result = function(x * 1, *rest)
        return result.detach(), *torch.autograd.grad(result.square().sum(), x)

    differentiated.__name__ = f"gradient_of_{function.__name__}"
    return differentiated


def stores(x, i):
    cache = torch.zeros(4, 4)
    cache[i] = x[0]
    cache[i, i] = x[1, 1]
    cache.narrow(1, i, 1).copy_(x[:, :1])
    x[i] = x[i] + cache[i]
    return cache * x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: (x[i] * 1, x[..., None, i] * 1, x[i, [0, 2]], x[i.int()] * 1),
        lambda x, i: x.narrow(0, i, 2) + x.narrow(0, i.item(), 2),
        *(follows_its_base, writes_through, copies_where_eager_does),
        with_gradient(lambda x, i: x[i] * x[:, i] + x.narrow(0, i, 1)),
        with_gradient(stores),
    ],
)
def test_an_index_that_is_a_tensor(function):
    compiled = assert_matches_eager(function, torch.randn(4, 4), torch.tensor(1), device="ndarray")
    x, i = torch.randn(4, 4), torch.tensor(-2)
    ours, theirs = x.clone(), x.clone()
    assert_close((compiled(ours, i), ours), (function(theirs, i), theirs))
    assert ws.explain(compiled).captures == 1
    with pytest.raises(IndexError):
        compiled(x, torch.tensor(4))


def test_an_index_that_a_loop_carries():
    x = torch.randn(4, 4)
    assert_close(ws.compile(in_a_loop, device="ndarray")(x, torch.tensor(0))[1], x[:3].sum(0))


def test_a_ring_buffer_in_state(device):
    def story(wrap):
        ring, head = torch.zeros(3, 2), torch.tensor(0)

        @wrap
        def push(x):
            ring[head] = x
            head.add_(1).remainder_(3)
            return ring[head].sum()

        for _ in range(5):
            yield push(torch.randn(2)), ring

    assert_same_story(story, device, captures=1)


def test_a_write_that_autograd_would_miss_is_refused():
    def step(x, i):
        y = torch.zeros(4, 4)
        y[i].add_(x[0])
        return y

    with raises_at(ws.errors.CaptureError, "the step needs gradients", "add_"):
        ws.trace(step, torch.randn(4, 4, requires_grad=True), torch.tensor(1))


def masked_updates(x, y):
    x[x > 0] *= 2
    x[y > 1] += y[y > 1].float()
    x[y[:, 0] > 0, 1] = 1 - x[y[:, 0] > 0, 2].abs()
    return x


def mask_token(x, y):
    h = x.sin()
    h[y[:, 0] > 0] = x[0]
    h[:, y[0] > 0] = x[1, 1]
    return h.index_fill(0, y[0], x[2, 2])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x[y > 0].mean() + x[y > 0].sum() + (y[x > 0] == 1).float().mean(),
        lambda x, y: (x[0, 0] * x[x > 0].log()).sum() + x.masked_select(y[0] > 0).sum(),
        lambda x, y: (x[y[:, 0] > 0] - x[0]).pow(2).sum(1).mean(0),
        lambda x, y: x[y[:, 0] > 0].mean(0),
        lambda x, y: F.mse_loss(x[y > 0], y[y > 0].float()),
        lambda x, y: F.binary_cross_entropy(x[y < 2].sigmoid(), y[y < 2].float(), reduction="sum"),
        lambda x, y: F.cross_entropy(x[y[:, 0] > 0], y[:, 1][y[:, 0] > 0], label_smoothing=0.1),
        lambda x, y: x[torch.ones(4, 4).tril().bool()] + x[:, torch.arange(4) > 1].sum(),
        *(masked_updates, mask_token),
    ],
)
def test_a_masked_selection_that_ends_in_a_fixed_shape(function):
    function = with_gradient(function)
    x, y = torch.randn(4, 4), torch.arange(16).view(4, 4) % 3
    compiled = assert_matches_eager(function, x, y, device="ndarray")
    for x, y in [(torch.randn(4, 4), torch.randint(3, (4, 4))), (-x.abs(), y * 0)]:  # noqa: B020
        assert_close(compiled(x, y), function(x, y))


@pytest.mark.parametrize(
    "use",
    [
        *(lambda s: s, len, bool, torch.Tensor.tolist, torch.Tensor.numel, torch.Tensor.max),
        *(lambda s: s.shape, lambda s: s[0], lambda s: torch.cat([s]), lambda s: s + torch.ones(3)),
        *(lambda s: s.item(), lambda s: torch.ones(3)[s.long()], torch.zeros_like),
    ],
)
def test_any_other_use_of_a_selection_is_refused(use):
    with raises_at(ws.errors.DataDependentShapeError, "the shape that x[mask]", "x[x > 0]"):
        ws.trace(lambda x: use(x[x > 0]), torch.randn(3))


def test_a_selection_that_is_stored_is_refused_and_taken_back():
    kept, module = [], torch.nn.Identity()
    for store in (lambda s: kept.append(s), lambda s: setattr(module, "last", s)):
        with pytest.raises(ws.errors.CaptureError):
            ws.trace(lambda x, store=store: store(x[x > 0]), torch.randn(3))
    assert not kept and not hasattr(module, "last")


def test_selections_under_different_masks_are_not_combined():
    graph = ws.trace(lambda x: (x[x > 0] + x[x < 0]).sum(), torch.ones(2))
    compiled = ws.compile(graph, device="ndarray")
    with pytest.raises(ws.errors.CheckFailedError, match="another mask"):
        compiled(torch.tensor([1.0, -1.0]))


def test_a_tensor_index_beside_and_after_named_dimensions():
    def pick(x, i):
        y = x.clone()
        y[i] = x[x.shape[0] - 1]
        return y + x[i]

    x, i = torch.randn(5, 3), torch.tensor(2)
    for dynamic in ({0: {0: "rows"}}, None):
        torch.testing.assert_close(
            ws.compile(pick, device="ndarray", dynamic=dynamic)(x, i), pick(x, i)
        )
