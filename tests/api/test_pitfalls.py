"""The kinds of fault that make graph compilers silently wrong, each on every back end."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import assert_same_story, raises_at

import wholestep as ws
from support import (
    assert_close,
    assert_matches_eager,
    batch,
    compile_whole,
    small_model,
    state_of,
    trainer,
)
from wholestep import errors

NAN = float("nan")


def plain_sgd(parameters):
    """Compiles fastest, for the tests that are not about an optimizer."""
    return torch.optim.SGD(parameters, 0.1)


def test_optimizer_scalars_are_not_frozen(device):
    def story(wrap):
        twin = trainer()
        scheduler = torch.optim.lr_scheduler.OneCycleLR(twin.optimizer, 0.01, total_steps=11)
        step = wrap(twin.step)
        for _ in range(10):
            yield step(*batch()), twin.model, twin.optimizer
            scheduler.step()

    assert_same_story(story, device, captures=1)


def test_a_python_argument_does_not_go_stale(device):
    def story(wrap):
        f, x = wrap(lambda x, eps: F.layer_norm(x, (4,), eps=eps)), torch.randn(2, 4)
        for eps in 1e-5, 0.1, 1.0, 10.0:
            yield f(x, eps)

    assert_same_story(story, device)


def test_randomness_differs_between_calls_and_repeats_under_a_seed(device):
    f = ws.compile(lambda x: (F.dropout(x), F.dropout(x)), device)

    def masks(seed):
        torch.manual_seed(seed)
        return torch.stack([*f(torch.ones(500)), *f(torch.ones(500))])

    first = masks(1)
    assert len(first.unique(dim=0)) == 4
    assert first.unique().tolist() == [0, 2] and 0.9 < first.mean() < 1.1
    assert torch.equal(masks(1), first) and not torch.equal(masks(2), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_repeats_the_random_draws(device, reentrant):
    def step(x):
        y = checkpoint(lambda x: F.dropout(x * x), x, use_reentrant=reentrant)
        before = torch.rand(200)
        y.sum().backward()
        return y, before, torch.rand(200)

    x = torch.ones(200, requires_grad=True)
    y, before, after = ws.compile(step, device)(x)
    assert torch.equal(y == 0, x.grad == 0) and 50 < y.count_nonzero() < 150
    assert not torch.equal(before, after)


def test_pythons_randomness_is_refused(device):
    with raises_at(errors.UncapturedRandomnessError, "the step draws", "random.random()"):
        compile_whole(lambda x: x if random.random() < 0.5 else x.relu(), device)(torch.ones(2))


def test_train_mode_is_not_frozen(device):
    model, x = nn.Sequential(nn.BatchNorm1d(40), nn.Dropout()), batch()[0]
    compiled = ws.compile(model, device)
    assert (compiled(x) == 0).any()
    model.eval()
    statistics = model[0].running_mean.clone()
    assert_close(compiled(x), model(x))
    assert torch.equal(model[0].running_mean, statistics) and model[0].num_batches_tracked == 1


def test_a_tensor_used_as_a_scalar_is_read_afresh(device):
    def story(wrap):
        held = torch.tensor(1.0)

        @wrap
        def f(x, s):
            filled = torch.full((2,), s), x.clone().fill_(held), x.masked_fill(x > 0, s)
            return torch.add(x, x, alpha=s), x.clamp(max=held.item()), *filled

        for value in 0.5, -2.0, 3.0:
            yield f(torch.randn(4), torch.tensor(value))
            held.fill_(value)

    assert_same_story(story, device, captures=1)


def test_a_size_is_not_frozen(device):
    def story(wrap):
        f = wrap(lambda x: x.sum() / len(x))
        for size in 8, 8, 3, 8:
            yield f(torch.randn(size))

    assert_same_story(story, device, captures=2)


def test_a_swapped_or_frozen_layer_is_seen(device):
    def story(wrap):
        twin = trainer(plain_sgd)
        step = wrap(twin.step)
        yield step(*batch())
        twin.model[1] = nn.ReLU()
        yield step(*batch()), twin.model
        twin.model[0].requires_grad_(False)
        yield step(*batch()), twin.model, twin.optimizer

    assert_same_story(story, device)


def test_no_result_is_overwritten_by_a_later_call(device):
    def story(wrap):
        twin = trainer(plain_sgd)
        weight = twin.model[0].weight
        step = wrap(lambda x, y: (twin.step(x, y), weight.detach().clone(), weight.grad))
        results, grads = [], []
        for _ in range(5):
            results.append(step(*batch()))
            grads.append(twin.model[0].bias.grad)
        yield results, grads

    assert_same_story(story, device)


def test_gradients_accumulate_across_calls(device):
    def story(wrap):
        twin = trainer()
        backward = wrap(lambda x, y: F.cross_entropy(twin.model(x), y).backward())
        update = wrap(lambda: (twin.optimizer.step(), twin.optimizer.zero_grad()))
        for _ in range(3):
            for _ in range(2):
                backward(*batch())
                yield twin.model
            update()
            yield twin.model, twin.optimizer

    assert_same_story(story, device, captures=2)


def test_the_first_call_moves_every_counter_once(device):
    def story(wrap):
        twin = trainer(make_model=lambda: nn.Sequential(nn.BatchNorm1d(40), nn.Linear(40, 3)))
        count, calls = torch.zeros((), dtype=torch.int64), []

        def step(x, y):
            calls.append("called")
            count.add_(1)
            return twin.step(x, y)

        yield wrap(step)(*batch()), twin.model, twin.optimizer, count, len(calls)

    assert_same_story(story, device)


def test_tied_weights_get_one_summed_gradient(device):
    def tied():
        model = nn.Sequential(nn.Embedding(50, 48), nn.Tanh(), nn.Linear(48, 50))
        model[2].weight = model[0].weight
        return model

    def story(wrap):
        twin = trainer(lambda p: torch.optim.SGD(p, 0.1, 0.9), tied)
        step = wrap(twin.step)
        for _ in range(3):
            yield step(*torch.randint(50, (2, 8))), twin.model, twin.optimizer
        yield twin.model[2].weight is twin.model[0].weight

    assert_same_story(story, device)


def test_views_cross_the_boundary(device):
    def story(wrap):
        state, argument = torch.zeros(60, 60), torch.zeros(4, 3)
        earlier = state[1]

        @wrap
        def f(x):
            state.add_(1)
            fresh = x.add_(1) * 2
            return state[2], x.t()[0], fresh, fresh[1:]

        for _ in range(3):
            of_state, of_argument, fresh, of_fresh = f(argument)
            for index, view in enumerate([earlier, of_state, of_argument, of_fresh]):
                view.add_(index + 1)
            yield state, argument, earlier, of_state, fresh

    assert_same_story(story, device)


@pytest.mark.parametrize("size", [3, 3000])
def test_a_copy_is_not_elided(device, size):
    def story(wrap):
        a, b = torch.zeros(size), torch.ones(size)

        @wrap
        def f(x):
            a.copy_(b)
            b.add_(1)
            return x.clone(), x + 0, a.clone(), a.clone()

        for _ in range(3):
            x = torch.randn(size)
            results = f(x)
            for index, result in enumerate(results):
                result.add_(index + 1)
            yield a, b, x, results

    assert_same_story(story, device)


@pytest.mark.parametrize("size", [4, 4000])
def test_state_that_is_reached_through_several_views(device, size):
    def story(wrap):
        flat = torch.randn(size)
        same, first, second = flat.view(2, -1), flat[: size // 2 + 1], flat[size // 2 - 1 :]

        @wrap
        def f():
            before = same.clone(), second.flip(0) @ first
            flat.mul_(2).add_(1)
            first.copy_(second.flip(0))
            return before, second + 1

        for _ in range(3):
            yield f(), flat

    assert_same_story(story, device, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("as_graph", [False, True])
def test_strides_are_not_assumed(device, as_graph):
    def f(x):
        return x.flatten().cumsum(0), x @ x

    compiled = ws.compile(ws.trace(f, torch.ones(4, 4)) if as_graph else f, device)
    base = torch.randn(9, 8)
    for x in (
        base[:4, :4].clone(),
        base[:4, :4].clone().t(),
        base[0, :4].expand(4, 4),
        base.view(-1)[3:19].view(4, 4),
        base[1::2, 1::2],
    ):
        assert_close(compiled(x), f(x))


def test_64_bit_values_keep_their_width(device):
    def f(n, x):
        return n + 1, n * 0 + (2**40 + 1), x + 1e-12, (n + 1).item(), (x + 1e-12).item()

    arguments = torch.tensor(2**40), torch.tensor(1.0, dtype=torch.float64)
    assert_matches_eager(f, *arguments, device=device, rtol=0, atol=0)


def test_promotion_is_pytorchs(device):
    def f(n, wide):
        return n * 2.0, n * wide, n.float() * wide, n / 2, n.byte() + 1, n.half() * wide

    assert_matches_eager(f, torch.arange(3), torch.tensor(2.0, dtype=torch.float64), device=device)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_integer_division_rounds_as_pytorch_does(device, dtype):
    def f(a, b):
        return a // b, a.div(b, rounding_mode="trunc"), a % b, a.fmod(b), a // -2, a % -2

    a, b = torch.tensor([[7, 7, -7, -7], [2, -2, 2, -2]], dtype=dtype)
    assert_matches_eager(f, a, b, device=device)


def test_float32_products_are_float32(device):
    a, b = torch.randn(2, 1024, 1024)
    error = ws.compile(torch.mm, device)(a, b) - a.double() @ b.double()
    assert error.abs().max() < 1e-3  # TF32 is off by about 5e-2.


def test_a_bad_index_raises_and_changes_nothing(device):
    model = nn.Sequential(nn.Embedding(60, 40), nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 3))
    optimizer = torch.optim.Adam(model.parameters())
    twin = trainer()
    twin.model, twin.optimizer = model, optimizer

    @ws.compile(device=device)
    def step(tokens, labels):
        optimizer.zero_grad()
        logits = model(tokens)
        F.cross_entropy(logits, labels).backward()
        optimizer.step()

    good = torch.tensor([0, 1, 2])
    for steps_before in range(2):
        before, generator = state_of(twin), torch.get_rng_state()
        version = model[0].weight._version
        for arguments, line in [
            ((good, good - 1), "cross_entropy"),
            ((good, good + 1), "cross_entropy"),
            ((good - 2, good), "model(tokens)"),
            ((good + 58, good), "model(tokens)"),
        ]:
            with raises_at(IndexError, "", line):
                step(*arguments)
            assert_close(state_of(twin), before, rtol=0, atol=0)
            assert torch.equal(torch.get_rng_state(), generator)
            assert model[0].weight._version == version
        step(good, good)
        assert optimizer.state[model[0].weight]["step"] == steps_before + 1


def test_ignored_labels_are_ignored(device):
    def story(wrap):
        f = wrap(lambda x, y: (loss := F.cross_entropy(x, y), *torch.autograd.grad(loss, x)))
        for labels in [0, -100, 2], [-100, -100, -100]:
            yield f(torch.randn(3, 3, requires_grad=True), torch.tensor(labels))

    assert_same_story(story, device)


def test_nan_goes_through_reductions(device):
    def f(x):
        return x.max(), x.amin(1), *x.max(1), x.argmax(1), x.argmin(1), *x.sort(), x.clamp(0, 1)

    x = torch.tensor([[NAN, 1, 2], [1, NAN, -2], [2, -1, NAN]])
    assert_matches_eager(f, x, device=device)


def test_empty_and_0d_tensors_reduce_as_in_eager(device):
    with pytest.raises(RuntimeError):
        ws.compile(torch.max, device)(torch.empty(0))
    assert_matches_eager(
        lambda e, s: (e.sum(), e.mean(), e * 2, s.mean(0), s.sum(-1), s.softmax(0)),
        torch.empty(0, 3),
        torch.tensor(2.0),
        device=device,
    )


def test_repeated_indices_accumulate(device):
    def f(x, index, values):
        return x.scatter_add(0, index, values), x.index_put_((index,), values, accumulate=True)

    assert_matches_eager(
        f, torch.ones(3), torch.tensor([0, 2, 0, 0]), torch.randn(4), device=device
    )


@pytest.mark.skipif("WHOLESTEP_LARGE_TESTS" not in os.environ, reason="needs 7 GB of memory")
def test_offsets_beyond_32_bits(device):
    x = torch.zeros(2**31 + 8, dtype=torch.uint8)
    x[-3] = 7
    index = torch.tensor([len(x) - 3, 5])
    shifted, picked = ws.compile(lambda x, index: (x + 1, x[index]), device)(x, index)
    assert shifted[-4:].tolist() == [1, 8, 1, 1] and picked.tolist() == [7, 0]


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_attention_row_gives_zeros(device, additive):
    def f(q, k, v, mask):
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return out, torch.autograd.grad(out.square().sum() + out.sum(), (q, k, v))

    mask = torch.ones(4, 4).tril(-1)
    inputs = [torch.randn(1, 2, 4, 8, requires_grad=True) for _ in range(3)]
    assert_matches_eager(f, *inputs, mask.log() if additive else mask.bool(), device=device)


def test_earlier_views_show_each_update(device):
    def story(wrap):
        twin = trainer(plain_sgd)
        step = wrap(twin.step)
        first, second = twin.model[0], twin.model[2]
        views = [first.weight.detach(), first.bias.detach(), second.bias.detach().numpy()]
        for index in range(5):
            step(*batch())
            if index == 2:
                views.append(first.weight.detach().numpy())
            yield [torch.tensor(view.tolist()) for view in views]

    assert_same_story(story, device)


def test_a_numpy_view_of_a_large_parameter_stays_live(device):
    twin = trainer(plain_sgd)
    view, step = twin.model[0].weight.detach().numpy(), ws.compile(twin.step, device)
    for _ in range(3):
        before = view.copy()
        step(*batch())
        assert (view != before).any() and view.tolist() == twin.model[0].weight.tolist()


def test_a_pending_eager_backward_notices_the_update(device):
    twin = trainer(plain_sgd)
    step = ws.compile(twin.step, device)
    for _ in range(2):
        pending = twin.model(batch()[0]).sum()
        step(*batch())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pending.backward()


def test_a_graph_refuses_a_scheduler_inside_the_step():
    twin = trainer()
    scheduler = torch.optim.lr_scheduler.StepLR(twin.optimizer, 1)
    before = dict(scheduler.state_dict())

    def step(x, y):
        twin.step(x, y)
        scheduler.step()

    with raises_at(errors.PythonWriteError, "a learning-rate scheduler", "scheduler.step()"):
        ws.trace(step, *batch())
    assert scheduler.state_dict() == before and twin.optimizer.param_groups[0]["lr"] == 1e-3


def test_a_graph_refuses_a_loss_appended_inside_the_step():
    twin, losses = trainer(), [1.0]
    with pytest.raises(errors.PythonWriteError, match=r"losses.*Return the value"):
        ws.trace(lambda x, y: losses.append(twin.step(x, y).item()), *batch())
    assert losses == [1.0] and not twin.optimizer.state


def test_a_rebound_hidden_state_is_replayed(device):
    class Recurrent(nn.Linear):
        h = None

        def forward(self, x):
            h = torch.tanh(super().forward(x) + (0 if self.h is None else self.h))
            self.h = h.detach()
            return h

    def story(wrap):
        twin = trainer(plain_sgd, lambda: Recurrent(40, 3))
        step, kept = wrap(twin.step), []
        for index in range(6):
            if index == 4:
                twin.model.h = None
            yield step(*batch()), twin.model
            kept.append(twin.model.h)
        yield kept

    assert_same_story(story, device, captures=3)


def test_a_compiled_module_keeps_its_checkpoint_keys(device):
    model = small_model()
    compiled = ws.compile(model, device)
    compiled(batch()[0])
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert list(nn.Sequential(compiled).state_dict()) == list(nn.Sequential(model).state_dict())
    other, x = small_model(), batch()[0]
    compiled.load_state_dict(other.state_dict())
    assert_close(compiled(x), other(x))
