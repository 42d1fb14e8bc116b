"""Random programs and the nine small workloads. `make test-wgpu` runs more."""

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
from wgpu_support import BASELINE, DEVICES, IS_CHOSEN, device_or_skip


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", gpu_check.WORKLOADS if IS_CHOSEN else ["train_mlp"])
def test_a_small_workload_matches_eager_with_one_capture_and_no_fallback(name, device):
    device_or_skip(device)
    twin = functools.partial(build, name, small=True)
    reference = Reference.of(twin, dataclasses.replace(twin(), checked_calls=CHECKED_CALLS))
    step = ws.compile(twin().step, device)
    found = results(step, reference.batches)
    assert found.shape == reference.exact.shape
    assert reference.distance(found) <= reference.bound
    report = ws.explain(step)
    assert (report.device, report.captures, report.fallbacks) == (device, 1, [])


def test_random_programs_match_eager():
    assert_match_eager_but_for_known_refusals(generate, range(6), device_or_skip(BASELINE).name)
