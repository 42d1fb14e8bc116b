"""Random programs and the nine small workloads in the interpreter. `make test-triton` runs more."""

import pytest
from device_support import assert_small_workload_matches_eager
from fuzz.programs import generate
from fuzz.refusals import assert_match_eager_but_for_known_refusals

import gpu_check
from triton_support import DEVICE, IS_CHOSEN

IN_CI = ("train_mlp", "train_pinn", "train_gru", "train_llama", "infer_resnet18", "infer_minilm")


@pytest.mark.parametrize("name", gpu_check.WORKLOADS if IS_CHOSEN else IN_CI)
def test_a_small_workload_matches_eager_with_one_capture_and_no_fallback(name):
    assert_small_workload_matches_eager(name, DEVICE)


def test_random_programs_match_eager():
    for seed in range(30):
        assert_match_eager_but_for_known_refusals(generate, [seed], DEVICE)
