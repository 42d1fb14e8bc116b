"""Small training programs of many fields. Each gives its modules, a loss, and a maker of batches.

None draws random numbers inside its loss, so each can be compared with eager exactly.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

RECIPES = {}


def recipe(make):
    RECIPES[make.__name__] = make
    return make


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 20), nn.Tanh(), nn.Linear(20, outputs))


def normal(*shapes):
    return lambda: [torch.randn(shape) for shape in shapes]


@recipe
def critic_with_gradient_penalty():
    critic = nn.Sequential(
        parametrizations.spectral_norm(nn.Conv2d(3, 8, 4, 2, 1)),
        nn.InstanceNorm2d(8, affine=True),
        nn.LeakyReLU(0.2),
        nn.Conv2d(8, 1, 4),
    )

    def loss(real, fake):
        between = torch.lerp(real, fake, 0.3).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return critic(fake).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()

    return critic, loss, normal((3, 3, 8, 8), (3, 3, 8, 8))


@recipe
def denoising_diffusion():
    net, kept = mlp(5 + 8, 5), (1 - torch.linspace(1e-4, 0.02, 100)).cumprod(0)

    def loss(x, noise, t):
        angles = t[:, None] * torch.exp(-math.log(100) * torch.arange(4) / 4)
        noisy = kept[t, None].sqrt() * x + (1 - kept[t, None]).sqrt() * noise
        return F.mse_loss(net(torch.cat([noisy, angles.sin(), angles.cos()], 1)), noise)

    return net, loss, lambda: [*normal((9, 5), (9, 5))(), torch.randint(100, (9,))]


@recipe
def clipped_policy_gradient():
    net = mlp(6, 5)

    def loss(states, rewards, actions):
        logits, values = net(states).split([4, 1], 1)
        returns = rewards.clone()
        for t in reversed(range(len(rewards) - 1)):
            returns[t] += 0.9 * returns[t + 1]
        advantage = (returns - returns.mean()) / returns.std()
        policy = torch.distributions.Categorical(logits=logits)
        ratio = (policy.log_prob(actions) + 1.4).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        return F.smooth_l1_loss(values[:, 0], returns) - (gain + policy.entropy() / 100).mean()

    return net, loss, lambda: [*normal((11, 6), 11)(), torch.randint(4, (11,))]


@recipe
def graph_attention():
    net = nn.ModuleList([nn.Linear(6, 9), nn.Linear(18, 1)])

    def loss(x, edges):
        (source, target), x = edges, net[0](x)
        scores = F.leaky_relu(net[1](torch.cat([x[source], x[target]], 1)))[:, 0]
        top = x.new_zeros(len(x)).scatter_reduce(0, target, scores, "amax", include_self=False)
        weights = (scores - top[target]).exp()
        weights = weights / x.new_zeros(len(x)).index_add_(0, target, weights)[target]
        return F.elu(torch.zeros_like(x).index_add_(0, target, weights[:, None] * x[source])).var()

    return net, loss, lambda: [torch.randn(13, 6), torch.randint(13, (2, 40))]


@recipe
def experts_with_a_capacity():
    net = nn.ParameterList([torch.randn(8, 4), torch.randn(4, 8, 8) / 3])

    def loss(x):
        gates = (x @ net[0]).softmax(1)
        gate, expert = gates.max(1)
        chosen = F.one_hot(expert, 4)
        slot = (chosen.cumsum(0) * chosen).sum(1) - 1
        buffers = x.new_zeros(4, 6, 8).index_put((expert, slot.clamp(max=5)), x, accumulate=True)
        y = torch.bmm(buffers, net[1])[expert, slot.clamp(max=5)] * (gate * (slot < 5))[:, None]
        return y.square().mean() + (gates.mean(0) * chosen.float().mean(0)).sum()

    return net, loss, normal((17, 8))


@recipe
def contrast_with_a_queue():
    net = mlp(6, 8)
    net.register_buffer("queue", F.normalize(torch.randn(8, 12), dim=0))
    net.register_buffer("position", torch.zeros((), dtype=torch.long))

    def loss(first, second):
        query, key = F.normalize(net(first)), F.normalize(net(second)).detach()
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ net.queue.clone()], 1)
        net.queue[:, (net.position + torch.arange(5)) % 12] = key.T
        net.position += 5
        return F.cross_entropy(logits / 0.2, torch.zeros(5, dtype=torch.long), label_smoothing=0.1)

    return net, loss, normal((5, 6), (5, 6))


@recipe
def quantized_autoencoder():
    net = nn.ModuleList([nn.Conv1d(2, 4, 4, 2, 1), nn.ConvTranspose1d(4, 2, 4, 2, 1)])
    net.register_buffer("codes", torch.randn(7, 4) / 2)

    def loss(x):
        latent = net[0](x).mT
        nearest = torch.cdist(latent.flatten(0, 1), net.codes).argmin(1)
        chosen = F.embedding(nearest, net.codes).view_as(latent)
        members = F.one_hot(nearest, 7).to(x.dtype)
        means = members.T @ latent.detach().flatten(0, 1) / members.sum(0).clamp(min=1)[:, None]
        net.codes.lerp_(means, 0.1)
        decoded = net[1]((latent + (chosen - latent).detach()).mT)
        return F.mse_loss(decoded, x) + F.mse_loss(latent, chosen)

    return net, loss, normal((3, 2, 18))


@recipe
def physics_residual():
    net = mlp(2, 1)

    def loss(points):
        points = points.clone().requires_grad_()
        u = net(points)[:, 0]
        (first,) = torch.autograd.grad(u.sum(), points, create_graph=True)
        (second,) = torch.autograd.grad(first[:, 0].sum(), points, create_graph=True)
        return (first[:, 1] + u * first[:, 0] - 0.01 * second[:, 0]).square().mean()

    return net, loss, normal((33, 2))


@recipe
def volume_rendering():
    net, depths = mlp(12, 4), torch.linspace(0.1, 2, 19)

    def loss(directions, colours):
        points = (directions[:, None] * depths[:, None])[..., None] * 2 ** torch.arange(2)
        fields = net(torch.cat([points.sin(), points.cos()], -1).flatten(2))
        alpha = 1 - torch.exp(-F.softplus(fields[..., 3]) * depths.diff(append=depths[-1:] + 1))
        passed = F.pad(1 - alpha + 1e-10, (1, -1), value=1).cumprod(1)
        return F.l1_loss(((alpha * passed)[..., None] * fields[..., :3].sigmoid()).sum(1), colours)

    return net, loss, normal((6, 3), (6, 3))


@recipe
def chain_of_tags():
    net = nn.ModuleList([nn.GRU(4, 3, bidirectional=True), nn.Linear(6, 5)])
    net.moves = nn.Parameter(torch.randn(5, 5))

    def loss(words, tags):
        scores = net[1](net[0](words)[0])
        reached = scores[0]
        for row in scores[1:]:
            reached = (reached[:, :, None] + net.moves).logsumexp(1) + row
        gold = scores.gather(2, tags[..., None]).sum() + net.moves[tags[:-1], tags[1:]].sum()
        return (reached.logsumexp(1).sum() - gold) / tags.numel()

    return net, loss, lambda: [torch.randn(5, 3, 4), torch.randint(5, (5, 3))]


@recipe
def selective_state_space():
    net = nn.ModuleList([nn.Conv1d(6, 6, 4, padding=3, groups=6), nn.Linear(6, 6 + 3 + 3)])
    net.decay = nn.Parameter(torch.rand(6, 3))

    def loss(x):
        x = F.silu(net[0](x.mT)[..., : x.shape[1]]).mT
        step, into, out_of = net[1](x).split([6, 3, 3], -1)
        kept = torch.einsum("bld,dn->bldn", F.softplus(step), -net.decay.exp()).exp()
        state, y = 0, torch.empty_like(x)
        for t in range(x.shape[1]):
            state = kept[:, t] * state + x[:, t, :, None] * into[:, t, None]
            y[:, t] = torch.einsum("bdn,bn->bd", state, out_of[:, t])
        return y.square().mean()

    return net, loss, normal((2, 5, 6))


@recipe
def shifted_windows():
    net = nn.ModuleList([nn.Linear(8, 24), nn.Embedding(25, 2)])
    grid = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    offsets = ((grid[:, None] - grid + 2) * torch.tensor([5, 1])).sum(-1)

    def loss(image):
        windows = image.roll((-1, -1), (1, 2)).view(2, 2, 3, 2, 3, 8).transpose(2, 3)
        heads = net[0](windows.reshape(8, 9, 8)).view(8, 9, 3, 2, 4).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(*heads, net[1](offsets).permute(2, 0, 1))
        return F.pixel_shuffle(y.mT.reshape(8, 8, 3, 3), 2).diff().square().mean()

    return net, loss, normal((2, 6, 6, 8))


@recipe
def learning_to_adapt():
    net = mlp(3, 1)

    def error(weights, x):
        return F.mse_loss(torch.func.functional_call(net, weights, x), x.sin().prod(-1, True))

    def task(support, query):
        weights = dict(net.named_parameters())
        grads = torch.func.grad(error)(weights, support)
        return error({name: x - 0.1 * grads[name] for name, x in weights.items()}, query)

    return net, lambda *tasks: torch.vmap(task)(*tasks).mean(), normal((3, 5, 3), (3, 7, 3))


@recipe
def spatial_transformer():
    net = nn.Sequential(nn.Conv2d(1, 3, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(27, 6))

    def loss(image, target):
        theta = torch.eye(2, 3) + net(image).view(-1, 2, 3) / 4
        warped = F.grid_sample(image, F.affine_grid(theta, image.shape, False), align_corners=False)
        return F.huber_loss(warped, target)

    return net, loss, normal((2, 1, 9, 9), (2, 1, 9, 9))


@recipe
def fourier_operator():
    net = nn.ModuleList([nn.Conv1d(3, 3, 1)])
    net.modes = nn.Parameter(torch.randn(3, 3, 4, dtype=torch.complex64) / 3)

    def loss(x):
        mixed = torch.einsum("bim,iom->bom", torch.fft.rfft(x)[..., :4], net.modes)
        return F.gelu(torch.fft.irfft(mixed, x.shape[-1]) + net[0](x)).square().mean()

    return net, loss, normal((2, 3, 10))


@recipe
def box_regression():
    net = nn.Sequential(nn.Conv2d(3, 5, 3, 2), nn.BatchNorm2d(5))

    def loss(images, corners):
        cells = net(images).flatten(2).mT
        boxes, truth = cells[..., :4].clone(), torch.cat([corners, corners + 2], -1)
        boxes[..., 2:] = boxes[..., :2] + boxes[..., 2:].exp()
        low = torch.max(boxes[:, :, None, :2], truth[:, None, :, :2])
        high = torch.min(boxes[:, :, None, 2:], truth[:, None, :, 2:])
        overlap = (high - low).clamp(min=0).prod(-1).amax(2)
        found = overlap.detach() > 0.1
        objectness = F.binary_cross_entropy_with_logits(cells[..., 4], found.float())
        return objectness - overlap[found].sum() / found.sum().clamp(min=1)

    return net, loss, normal((2, 3, 9, 9), (2, 3, 2))
