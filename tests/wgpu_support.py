"""Runs programs on a WebGPU adapter, and skips the test where there is none."""

import os

import numpy as np
import pytest

import wholestep as ws
from support import assert_matches_eager
from wholestep.ir.graph import Role

FULL, BASELINE = "wgpu", "wgpu:baseline"
IS_CHOSEN = "wgpu" in os.environ.get("WHOLESTEP_TEST_DEVICES", "")
"""Under `make test-wgpu`, which has time for the slow tests."""
DEVICES = [FULL, BASELINE] if IS_CHOSEN else [BASELINE]


def device_or_skip(name):
    try:
        device = ws.Device(name)
        assert device.backend
    except ws.errors.DeviceError as error:
        if IS_CHOSEN:
            raise
        pytest.skip(str(error))
    return device


def check(function, *args, device=BASELINE, fallbacks=(), **tolerances):
    """Requires eager's results from one graph with just these fallbacks, and gives the report."""
    device = device_or_skip(device) if isinstance(device, str) else device
    report = ws.explain(assert_matches_eager(function, *args, device=device, **tolerances))
    assert (report.compilations, report.fallbacks) == (1, list(fallbacks))
    return report


def run_sketch(sketch, graph, device):
    """The outputs and then the updates, and the executable."""
    executable, given = device.backend.compile(graph), {role: [] for role in Role}
    for entry, array in zip(sketch.inputs, sketch.data, strict=True):
        given[entry.role].append(np.array(array))
    state, numbers = given[Role.STATE], [x.item() for x in given[Role.NUMBER]]
    outputs = executable.bind_arrays(state)(given[Role.ARGUMENT], numbers)
    return [*outputs, *(state[number] for number in graph.updated_positions())], executable


def with_limits(**limits):
    """A device whose adapter enforces limits below WebGPU's defaults."""
    device = device_or_skip(BASELINE)
    from wholestep.runtime.backends.wgpu.backend import WgpuBackend
    from wholestep.runtime.backends.wgpu.gpu import BASELINE_LIMITS, Gpu

    limits = BASELINE_LIMITS | {name.replace("_", "-"): x for name, x in limits.items()}
    return device.using(WgpuBackend(Gpu(device.backend.gpu.adapter, set(), limits)))
