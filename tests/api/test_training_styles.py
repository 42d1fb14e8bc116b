"""Training steps in the forms that people write."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import twins
from torch import nn, optim
from torch.optim import swa_utils
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import wholestep as ws
from support import assert_matches_eager, batch, small_model, trainer

# torch's own tolerances for float32. A loss from .item() would otherwise be held to float64's.
assert_same_story = functools.partial(twins.assert_same_story, rtol=1.3e-6, atol=1e-5)


def with_step(body, make_model=small_model, steps=3):
    """A story of `body(model, optimizer, x, y)`, whose model and optimizer are arguments."""

    def story(wrap):
        twin = trainer(lambda p: optim.SGD(p, 0.1, 0.9), make_model)
        step = wrap(body)
        for _ in range(steps):
            yield step(twin.model, twin.optimizer, *batch()), twin.model, twin.optimizer

    return story


def finish(optimizer, loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad * (ctx.saved_tensors[0].abs() < 1), None


def zeroing_in_place(model, optimizer, x, y):
    optimizer.zero_grad(set_to_none=False)
    F.cross_entropy(model(x), y).backward()
    optimizer.step()


def zeroing_the_model_late(model, optimizer, x, y):
    loss = F.cross_entropy(model(x), y)
    model.zero_grad()
    loss.backward()
    optimizer.step()


def micro_batches(model, optimizer, x, y):
    total = 0.0
    for part, labels in zip(x.chunk(4), y.chunk(4), strict=True):
        loss = F.cross_entropy(model(part), labels) / 4
        loss.backward()
        total += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    return total


def clipping(model, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.05)
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1, float("inf"), foreach=True)
    optimizer.step()
    return norm, sum(p.grad.norm().item() ** 2 for p in model.parameters()) ** 0.5


def metrics(model, optimizer, x, y):
    model.train()
    logits = model(x)
    accuracy = 100 * (logits.argmax(1) == y).sum().item() / len(y)
    return {"loss": finish(optimizer, F.cross_entropy(logits, y)), "accuracy": accuracy}


def gradient_penalty(model, optimizer, x, y):
    x = x.requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return finish(optimizer, (slope.norm(dim=1) - 1).square().mean())


def adversarial(model, optimizer, x, y):
    delta = torch.zeros_like(x, requires_grad=True)
    F.cross_entropy(model(x + delta), y).backward()
    optimizer.zero_grad()
    return finish(optimizer, F.cross_entropy(model(x + 0.1 * delta.grad), y))


def two_losses(model, optimizer, x, y):
    logits = model(x)
    logits.square().mean().backward(retain_graph=True, inputs=[model[0].weight])
    return finish(optimizer, F.cross_entropy(logits, y))


def assigned_gradients(model, optimizer, x, y):
    grads = torch.autograd.grad(F.cross_entropy(model(x), y), list(model.parameters()))
    for p, grad in zip(model.parameters(), grads, strict=True):
        p.grad = grad
    optimizer.step()


def custom_function(model, optimizer, x, y):
    return finish(optimizer, F.cross_entropy(Reversed.apply(model(x) * 3, 0.5), y))


def hook_in_the_step(model, optimizer, x, y):
    hidden = model[0](x)
    hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    hidden.retain_grad()
    return finish(optimizer, F.cross_entropy(model[1:](hidden), y)), hidden.grad


def checkpointed(model, optimizer, x, y):
    return finish(optimizer, F.cross_entropy(checkpoint(model, x, use_reentrant=False), y))


def checkpointed_reentrant(model, optimizer, x, y):
    logits = checkpoint(model[1:], model[0](x), use_reentrant=True)
    return finish(optimizer, F.cross_entropy(logits, y))


def checkpointed_in_segments(model, optimizer, x, y):
    logits = checkpoint_sequential(model, 2, x, use_reentrant=False)
    return finish(optimizer, F.cross_entropy(logits, y))


def disabled_scaler(model, optimizer, x, y):
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    optimizer.zero_grad()
    scaler.scale(F.cross_entropy(model(x), y)).backward()
    scaler.step(optimizer)
    scaler.update()


def sharpness_aware(model, optimizer, x, y):
    F.cross_entropy(model(x), y).backward()
    saved = [p.data.clone() for p in model.parameters()]
    with torch.no_grad():
        for p in model.parameters():
            p += 0.05 * p.grad
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    for p, old in zip(model.parameters(), saved, strict=True):
        p.data = old
    optimizer.step()
    optimizer.zero_grad()


def functional_gradients(model, optimizer, x, y):
    def loss(parameters, x, y):
        return F.cross_entropy(torch.func.functional_call(model, parameters, x), y)

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, x, y)
    for name, p in model.named_parameters():
        p.grad = each[name].mean(0)
    optimizer.step()


def teacher_copy(model, optimizer, x, y):
    teacher = copy.deepcopy(model)
    with torch.no_grad():
        target = teacher(-x)
    return finish(optimizer, F.mse_loss(model(x), target))


def distribution(model, optimizer, x, y):
    policy = torch.distributions.Categorical(logits=model(x))
    return finish(optimizer, -(policy.log_prob(y) + 0.1 * policy.entropy()).mean())


def evaluation_inside(model, optimizer, x, y):
    model.train()
    loss = finish(optimizer, F.cross_entropy(model(x), y))
    model.eval()
    with torch.inference_mode():
        return loss, model(x)


STEPS = [
    *(zeroing_in_place, zeroing_the_model_late, micro_batches, clipping, metrics),
    *(gradient_penalty, adversarial, two_losses, assigned_gradients, custom_function),
    *(hook_in_the_step, checkpointed, checkpointed_reentrant, checkpointed_in_segments),
    *(disabled_scaler, sharpness_aware, functional_gradients, teacher_copy, distribution),
    evaluation_inside,
]


@pytest.mark.parametrize("body", STEPS)
def test_a_step_as_it_is_written(body):
    assert_same_story(with_step(body), "ndarray", captures=1)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: F.gaussian_nll_loss(x, x, x),
        # Explicit, since torch.export in another test turns the default off for the process.
        lambda x: torch.distributions.Normal(x, x, validate_args=True).log_prob(x),
        lambda x: F.one_hot(x.long(), 2),
        lambda x: clipped_or_refused(x.log()),
    ],
)
def test_stock_code_that_looks_at_data_only_to_raise_does_so_on_each_call(f):
    compiled = assert_matches_eager(f, torch.rand(3), device="ndarray")
    with pytest.raises(ws.errors.CheckFailedError, match="test_training_styles"):
        compiled(-torch.ones(3))


def clipped_or_refused(grad):
    p = torch.zeros_like(grad)
    p.grad = grad
    return nn.utils.clip_grad_norm_([p], 1, error_if_nonfinite=True)


def test_autocast_to_bfloat16(lowered_device):
    def body(model, optimizer, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(x)
            loss = F.cross_entropy(logits, y)
        finish(optimizer, loss)
        return logits

    # One unit in the last of bfloat16's eight bits.
    assert_same_story(with_step(body), lowered_device, captures=1, rtol=2**-7, atol=2**-8)


@pytest.mark.parametrize(
    "make_layer",
    [
        lambda: nn.BatchNorm1d(40, momentum=None),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(40, 40)),
        lambda: nn.utils.spectral_norm(nn.Linear(40, 40)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(40, 40)),
    ],
)
def test_a_layer_with_state_of_its_own(make_layer):
    story = with_step(metrics, lambda: nn.Sequential(make_layer(), nn.Linear(40, 3)), steps=4)
    assert_same_story(story, "ndarray", captures=1)


def test_accumulation_chosen_by_an_argument(lowered_device):
    def story(wrap):
        twin = trainer()

        @wrap
        def step(x, y, update):
            F.cross_entropy(twin.model(x), y).backward()
            if update:
                twin.optimizer.step()
                twin.optimizer.zero_grad()

        for index in range(9):
            yield step(*batch(), index % 3 == 2), twin.model, twin.optimizer

    assert_same_story(story, lowered_device, captures=2)


def test_a_compiled_backward_pass_with_an_eager_optimizer(lowered_device):
    def story(wrap):
        twin = trainer()
        backward = wrap(lambda x, y: F.cross_entropy(twin.model(x), y).backward())
        for index in range(4):
            twin.optimizer.zero_grad(set_to_none=index % 2)
            backward(*batch())
            nn.utils.clip_grad_norm_(twin.model.parameters(), 0.1)
            twin.optimizer.step()
            yield twin.model, twin.optimizer

    assert_same_story(story, lowered_device, captures=1)


def test_an_eager_backward_pass_with_a_compiled_optimizer(lowered_device):
    def story(wrap):
        twin = trainer()
        update = wrap(twin.optimizer.step)
        for _ in range(4):
            twin.optimizer.zero_grad()
            F.cross_entropy(twin.model(batch()[0]), batch()[1]).backward()
            update()
            yield twin.model, twin.optimizer

    assert_same_story(story, lowered_device, captures=1)


def average_in_place(average, model):
    with torch.no_grad():
        for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
            ours.lerp_(theirs, 0.1)


def average_by_data(average, model):
    for ours, theirs in zip(average.parameters(), model.parameters(), strict=True):
        ours.data = 0.9 * ours.data + 0.1 * theirs.data


def average_by_state_dict(average, model):
    theirs = model.state_dict()
    average.load_state_dict({k: 0.9 * v + 0.1 * theirs[k] for k, v in average.state_dict().items()})


def averaged_model(**options):
    return lambda m: swa_utils.AveragedModel(m, **options), lambda a, m: a.update_parameters(m)


@pytest.mark.parametrize(
    ("make", "update"),
    [
        (copy.deepcopy, average_in_place),
        (copy.deepcopy, average_by_data),
        (copy.deepcopy, average_by_state_dict),
        averaged_model(),
        averaged_model(multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True),
        averaged_model(multi_avg_fn=swa_utils.get_swa_multi_avg_fn()),
        averaged_model(avg_fn=swa_utils.get_ema_avg_fn(0.9)),
    ],
)
def test_a_moving_average_of_the_weights(make, update):
    def story(wrap):
        twin = trainer(lambda p: optim.SGD(p, 0.5))
        average = make(twin.model)
        step = wrap(lambda x, y: (twin.step(x, y), update(average, twin.model)))
        for _ in range(4):
            yield step(*batch()), average

    assert_same_story(story, "ndarray", captures=1)


def test_two_optimizers_in_one_step(lowered_device):
    def story(wrap):
        generator, critic = nn.Linear(4, 40), small_model()
        of_generator = optim.Adam(generator.parameters(), betas=(0.5, 0.9))
        of_critic = optim.RMSprop(critic.parameters(), 1e-3, eps=1e-3)

        @wrap
        def step(real, noise):
            fake = generator(noise)
            of_critic.zero_grad()
            F.softplus(critic(fake.detach()) - critic(real)).mean().backward()
            of_critic.step()
            for p in critic.parameters():
                p.data.clamp_(-0.1, 0.1)
            critic.requires_grad_(False)
            of_generator.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            of_generator.step()
            critic.requires_grad_(True)

        for _ in range(3):
            step(batch()[0], torch.randn(8, 4))
            yield generator, critic, of_generator, of_critic

    assert_same_story(story, lowered_device, captures=1)


def test_hooks_run_on_every_call_until_they_are_removed():
    def story(wrap):
        twin = trainer()
        model, seen = twin.model, torch.zeros(())
        handles = [
            model[0].register_forward_hook(lambda _, x, y: y + seen.add_(1)),
            model[2].register_full_backward_pre_hook(lambda _, grads: (grads[0] * 2,)),
            model[0].weight.register_hook(torch.neg),
            model[2].bias.register_post_accumulate_grad_hook(
                lambda p: p.grad.mul_(3) is None or None
            ),
            twin.optimizer.register_step_post_hook(lambda *_: seen.mul_(0.5)),
        ]
        step = wrap(twin.step)
        for handle in [None, None, *handles]:
            if handle:
                handle.remove()
            yield step(*batch()), model, seen

    assert_same_story(story, "ndarray", captures=6)


def test_a_hook_can_pass_activations_to_the_loss_through_a_dict():
    def story(wrap):
        twin, features = trainer(), {}
        twin.model[1].register_forward_hook(lambda _, x, y: features.update(hidden=y))

        @wrap
        def step(x, y):
            loss = F.cross_entropy(twin.model(x), y) + features.pop("hidden").abs().mean()
            return finish(twin.optimizer, loss)

        for _ in range(4):
            yield step(*batch()), twin.model

    assert_same_story(story, "ndarray")


def test_an_optimizer_fused_into_the_backward_pass():
    def story(wrap):
        model = small_model()
        optimizers = {p: optim.Adam([p]) for p in model.parameters()}

        def update(p):
            optimizers[p].step()
            optimizers[p].zero_grad()

        for p in model.parameters():
            p.register_post_accumulate_grad_hook(update)
        step = wrap(lambda x, y: F.cross_entropy(model(x), y).backward())
        for _ in range(3):
            yield step(*batch()), model, *optimizers.values()

    assert_same_story(story, "ndarray", captures=1)


def test_training_alternates_with_inference_mode(lowered_device):
    def story(wrap):
        twin = trainer()
        step, predict = wrap(twin.step), wrap(twin.model)
        for _ in range(3):
            with torch.inference_mode():
                yield predict(batch()[0])
            yield step(*batch()), twin.model

    assert_same_story(story, lowered_device, captures=2)


def test_a_hidden_state_is_carried_through_the_arguments():
    def story(wrap):
        cell, head = nn.GRUCell(40, 3), torch.zeros(8, 3)
        optimizer = optim.SGD(cell.parameters(), 0.1)

        @wrap
        def step(x, y, h):
            h = cell(x, h.detach())
            return finish(optimizer, F.cross_entropy(h, y)), h

        for _ in range(3):
            loss, head = step(*batch(), head)
            yield loss, head, cell

    assert_same_story(story, "ndarray", captures=1)
