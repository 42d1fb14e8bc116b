"""Compares a program that runs in pieces with eager, and asserts what was compiled."""

import warnings

import pytest
import torch
from torch import nn
from twins import assert_same_story

import wholestep as ws

expects_pieces = pytest.mark.filterwarnings("ignore:.* is not one graph")


def split(tensor):
    """Uses a tensor in a way that no graph can. It changes nothing."""
    return tensor.detach().flatten().nonzero().numpy()


def network(width=64, outputs=4):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, outputs))


def assert_in_pieces(story, pieces=None, share=0.9, device="ndarray", **tolerances):
    """`assert_same_story`, for a story that compiles one thing. Gives the report on it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is not one graph")
        (compiled,) = assert_same_story(story, device, whole=False, **tolerances)
    report = ws.explain(compiled)
    assert report.splits, "it was one graph"
    assert report.compiled_share >= share, (report.compiled_share, report.splits)
    assert pieces is None or report.pieces == pieces, (report.pieces, report.splits)
    return report


def training(make_model, loss_of, make_optimizer=torch.optim.SGD, calls=3):
    """A story that trains on `loss_of(model, x)`, in a step that cannot be one graph."""

    def story(wrap):
        model = make_model()
        optimizer = make_optimizer(model.parameters(), lr=0.01)

        @wrap
        def step(x):
            split(x)
            optimizer.zero_grad()
            loss = loss_of(model, x)
            loss.backward()
            optimizer.step()
            return loss

        for _ in range(calls):
            yield step(torch.randn(16, 64)), model, optimizer

    return story
