import pytest
import torch
from torch import nn

import wholestep as ws
from ir_support import op_counts
from support import assert_matches_eager
from wholestep.lowering.xla import composites, prepare


def gradients_of(*layers):
    def step(x):
        x = x.detach().requires_grad_()
        y = x
        for layer in layers:
            y = layer(y)
        weights = [p for layer in layers for p in layer.parameters()]
        return y.detach(), torch.autograd.grad(y.square().sum(), [x, *weights])

    return step


def mixed_layers():
    return [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 3), padding=(2, 1), dilation=(2, 1), groups=2),
        nn.Conv2d(6, 6, 3, stride=2, padding=1, groups=6),
        nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1),
        nn.GroupNorm(2, 4),
        nn.MaxPool2d(3, 2, 1),
    ]


@pytest.mark.parametrize("batch", [1, 3])
def test_expanded_convolutions_match_eager(batch):
    step = gradients_of(*(layer.double() for layer in mixed_layers()))
    assert_matches_eager(step, torch.randn(batch, 4, 11, 13).double(), device="xla:cpu")


def test_convolutions_too_large_to_expand_match_eager(monkeypatch):
    monkeypatch.setattr(composites, "_MAX_PATCH_BYTES", 0)
    step = gradients_of(*(layer.double() for layer in mixed_layers()))
    x = torch.randn(2, 4, 11, 13).double()
    assert op_counts(prepare(ws.trace(step, x).ir, "xla:cpu"))["conv_weight_grad"] == 3
    assert_matches_eager(step, x, device="xla:cpu")


def test_images_are_transposed_only_where_they_enter_and_leave():
    block = [nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    graph = prepare(ws.trace(gradients_of(*block * 3), torch.randn(2, 4, 32, 32)).ir, "xla:cpu")
    moved = [node.shape for node in graph.nodes if node.op == "transpose" and node.ndim > 2]
    assert sorted(moved) == [(2, 4, 4, 4), (2, 4, 32, 32), (4, 32, 32, 2)]
