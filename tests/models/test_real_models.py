"""Unmodified models from transformers and timm, with no fallback.

They run on `cpu`, or on the device that WHOLESTEP_TEST_MODELS names.
"""

import copy
import os

import pytest
import torch
from models.architectures import ARCHITECTURES

import wholestep as ws
from support import assert_close

DEVICE = os.environ.get("WHOLESTEP_TEST_MODELS", "cpu")
pytestmark = pytest.mark.parametrize("name", ARCHITECTURES)


def assert_as_accurate_as_eager(actual, eager, exact):
    """Deep stacks of norms magnify rounding, so eager's own error against float64 is the scale."""
    assert actual.keys() == exact.keys()
    for key, wanted in exact.items():
        assert actual[key].dtype == eager[key].dtype, key
        allowed = 10 * (eager[key] - wanted).abs().max() + 1e-5 * wanted.abs().max() + 1e-7
        assert (actual[key] - wanted).abs().max() <= allowed, key


def assert_compiled_once_and_whole(compiled, caplog):
    report = ws.explain(compiled)
    # A classifier notes the kind of its loss in its first call, and reads that note in later ones.
    causes = [cause for cause in report.causes if "problem_type" not in cause]
    assert (causes, report.fallbacks, report.splits) == (["the first call"], [], [])
    assert "compiling with XLA" not in caplog.text


def widened(batch):
    return {key: x.double() if x.is_floating_point() else x for key, x in batch.items()}


def test_inference_matches_eager(name, caplog):
    caplog.set_level("INFO", "wholestep")
    model, make_batch = ARCHITECTURES[name]()
    compiled = ws.compile(model.eval(), device=DEVICE)
    with torch.no_grad():
        for batch in (make_batch(), make_batch()):
            actual, expected = compiled(**batch), model(**batch)
            assert type(actual) is type(expected) and actual.keys() == expected.keys()
            assert_close([actual["logits"], actual["loss"]], [expected["logits"], expected["loss"]])
    assert_compiled_once_and_whole(compiled, caplog)


def training_step(model):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01, momentum=0.9)

    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    return step


def outcome(model, loss):
    grads = {f"{key}.grad": x.grad for key, x in model.named_parameters() if x.grad is not None}
    return {"loss": loss.detach(), **model.state_dict(), **grads}


def test_training_steps_match_eager(name, caplog):
    caplog.set_level("INFO", "wholestep")
    model, make_batch = ARCHITECTURES[name]()
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).double()
    step = ws.compile(training_step(model), device=DEVICE)
    eager_step, exact_step = training_step(eager), training_step(exact)
    for batch in (make_batch(), make_batch()):
        assert_as_accurate_as_eager(
            outcome(model, step(batch)),
            outcome(eager, eager_step(batch)),
            outcome(exact, exact_step(widened(batch))),
        )
    assert_compiled_once_and_whole(step, caplog)
