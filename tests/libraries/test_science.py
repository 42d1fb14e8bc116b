import pytest
import torch
import torch.nn.functional as F
import torch_geometric
import torchdiffeq
from torch import nn
from torch.distributions import Beta, Gamma


def trained(model, loss_of, at_step, *batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    @at_step
    def step(*batch):
        optimizer.zero_grad()
        (loss := loss_of(*batch)).backward()
        optimizer.step()
        return loss

    return [step(*batch) for _ in range(3)], model.state_dict()


@pytest.mark.parametrize("kind", ["GCN", "GAT"])
def test_geometric(compare, kind):
    def job(at_model, at_step):
        model = at_model(getattr(torch_geometric.nn, kind)(128, 128, 2, 4))
        graph = torch_geometric.data.Data(
            torch.randn(40, 128), torch.randint(40, (2, 100)), y=torch.randint(4, (40,))
        )
        graph.train_mask = torch.rand(40) < 0.5

        def loss_of(graph):
            logits = model(graph.x, graph.edge_index)
            return F.cross_entropy(logits[graph.train_mask], graph.y[graph.train_mask])

        return trained(model, loss_of, at_step, graph)

    compare(job, share=0.8)


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 256), nn.Tanh(), nn.Linear(256, 4))

    def forward(self, time, state):
        return self.layers(state) * time.cos()


@pytest.mark.parametrize("solver", ["odeint", "odeint_adjoint"])
def test_torchdiffeq(compare, solver):
    def job(at_model, at_step):
        field, solve = at_model(Field()), getattr(torchdiffeq, solver)

        def loss_of(start):
            return (
                solve(field, start, torch.tensor([0.0, 1.0]), rtol=1e-4, atol=1e-5)[-1]
                .square()
                .mean()
            )

        return trained(field, loss_of, at_step, torch.randn(32, 4))

    compare(job, share=0.8, atol=1e-3)


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.tanh())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: -2 * gradient)


def test_func_over_a_custom_function(compare):
    def job(at_model, at_step):
        layer = nn.Linear(16, 16)

        def loss_of(weights, row):
            return Reversed.apply(torch.func.functional_call(layer, weights, row)).square().sum()

        per_example = at_model(torch.func.vmap(torch.func.grad(loss_of), (None, 0)))

        @at_step
        @torch.no_grad()
        def step(x):
            weights = {name: x.detach() for name, x in layer.named_parameters()}
            for name, gradients in per_example(weights, x).items():
                weights[name].sub_(gradients.clamp(-1, 1).mean(0), alpha=0.1)

        for x in torch.randn(3, 8, 16):
            step(x)
        return layer.state_dict()

    compare(job)


class Encoder(nn.Linear):
    def forward(self, x):
        a, b = F.softplus(super().forward(x)).unbind(-1)
        return Gamma(a + 0.5, b + 0.5).rsample() + Beta(a + 0.5, b + 0.5).rsample()


def test_gamma_and_beta_samples(compare):
    """The draws are not eager's bits, so there are enough of them to average that out."""

    def job(at_model, at_step):
        model = at_model(Encoder(4, 2))
        x = torch.randn(4, 4).repeat(10_000, 1)
        losses, weights = trained(model, lambda x: 4 * model(x).mean(), at_step, x)
        return torch.stack(losses) / 10, weights

    compare(job, atol=1e-2)
