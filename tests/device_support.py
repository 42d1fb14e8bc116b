"""Checks that every device with memory of its own has to pass."""

import dataclasses
import functools

import pytest

import wholestep as ws
from agreement import Reference, results
from gpu_jobs import CHECKED_CALLS
from gpu_workloads import build
from support import assert_close, assert_same_state, batch, compile_whole, state_of, trainer


def _report_of_one_compilation(step, device):
    report = ws.explain(step)
    assert (report.device, report.fallbacks) == (device, [])
    assert report.captures == report.compilations == 1
    return report


def assert_small_workload_matches_eager(name, device):
    twin = functools.partial(build, name, small=True)
    reference = Reference.of(twin, dataclasses.replace(twin(), checked_calls=CHECKED_CALLS))
    step = ws.compile(twin().step, device)
    found = results(step, reference.batches)
    assert found.shape == reference.exact.shape
    assert reference.distance(found) <= reference.bound
    _report_of_one_compilation(step, device)


def assert_training_survives_edits_and_a_failed_check(device):
    """Returns the report."""
    ours, eager = trainer(), trainer()
    step = compile_whole(ours.step, device)
    for rate in (1e-3, 1e-3, 5e-3, 5e-3):
        x, y = batch()
        assert_close(step(x, y), eager.step(x, y))
        assert_same_state(ours, eager)
        for twin in (ours, eager):
            twin.optimizer.param_groups[0]["lr"] = rate
            twin.model[0].weight.data.mul_(0.9)
    before = state_of(ours)
    with pytest.raises(ws.errors.IndexOutOfRangeError):
        step(x, y + 3)
    assert_close(state_of(ours), before)
    return _report_of_one_compilation(step, getattr(device, "name", device))
