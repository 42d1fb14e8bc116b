"""Random programs and the nine small workloads in the interpreter. `make test-triton` runs more."""

import dataclasses
import functools

import pytest
from fuzz.programs import generate
from fuzz.refusals import assert_match_eager_but_for_known_refusals

import gpu_check
import wholestep as ws
from agreement import Reference, results
from gpu_jobs import CHECKED_CALLS
from gpu_workloads import build
from triton_support import DEVICE, IS_CHOSEN

IN_CI = ("train_mlp", "train_pinn", "train_gru", "train_llama", "infer_resnet18", "infer_minilm")


@pytest.mark.parametrize("name", gpu_check.WORKLOADS if IS_CHOSEN else IN_CI)
def test_a_small_workload_matches_eager_with_one_capture_and_no_fallback(name):
    twin = functools.partial(build, name, small=True)
    reference = Reference.of(twin, dataclasses.replace(twin(), checked_calls=CHECKED_CALLS))
    step = ws.compile(twin().step, DEVICE)
    found = results(step, reference.batches)
    assert found.shape == reference.exact.shape
    assert reference.distance(found) <= reference.bound
    report = ws.explain(step)
    assert (report.device, report.captures, report.fallbacks) == (DEVICE, 1, [])


def test_random_programs_match_eager():
    for seed in range(30):
        assert_match_eager_but_for_known_refusals(generate, [seed], DEVICE)
