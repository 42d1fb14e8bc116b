"""Library models, compiled as modules and trained by an eager loop or by the Trainer.

WHOLESTEP_TEST_ARCHITECTURES=1 runs every architecture.
"""

import copy
import os
import pathlib
import runpy

import pytest
import torch
from models.architectures import ARCHITECTURES

import wholestep as ws
from support import assert_close

ALL = bool(os.environ.get("WHOLESTEP_TEST_ARCHITECTURES"))


def gradients(model, batches):
    for batch in batches:
        model(**batch)["loss"].backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("name", ARCHITECTURES if ALL else ["llama"])
def test_gradients_equal_eagers(name):
    model, make_batch = ARCHITECTURES[name]()
    batches = [make_batch() for _ in range(2)]
    compiled = ws.compile(copy.deepcopy(model), ws.Autodiff("cpu", "balanced"))
    expected = gradients(model, batches)
    assert_close(gradients(compiled, batches), expected, rtol=0, atol=1e-4 * expected.abs().max())
    assert_close(compiled.state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)
    assert ws.explain(compiled).captures == 1


def test_the_trainer_example_matches_eager():
    pytest.importorskip("accelerate")
    example = pathlib.Path(__file__).parents[3] / "examples" / "hugging_face_trainer.py"
    report = runpy.run_path(str(example))["main"]()
    # Training's forward and backward pass, and evaluation.
    assert (report.captures, report.compilations) == (2, 3)
