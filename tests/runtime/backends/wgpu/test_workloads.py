"""Random programs and the nine small workloads. `make test-wgpu` runs more."""

import pytest
from device_support import assert_small_workload_matches_eager
from fuzz.programs import generate
from fuzz.refusals import assert_match_eager_but_for_known_refusals

import gpu_check
from wgpu_support import BASELINE, DEVICES, IS_CHOSEN, device_or_skip


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", gpu_check.WORKLOADS if IS_CHOSEN else ["train_mlp"])
def test_a_small_workload_matches_eager_with_one_capture_and_no_fallback(name, device):
    device_or_skip(device)
    assert_small_workload_matches_eager(name, device)


def test_random_programs_match_eager():
    assert_match_eager_but_for_known_refusals(generate, range(6), device_or_skip(BASELINE).name)
