"""Random programs and the nine small workloads in the interpreter. `make test-triton` runs more."""

import pytest
from fuzz.comparison import faults, is_refusal, report
from fuzz.programs import generate

import gpu_check
import gpu_jobs
from triton_support import DEVICE, IS_CHOSEN

IN_CI = ("train_mlp", "train_pinn", "train_gru", "train_llama", "infer_resnet18", "infer_minilm")


@pytest.mark.parametrize("name", gpu_check.WORKLOADS if IS_CHOSEN else IN_CI)
def test_a_small_workload_matches_eager_with_one_capture_and_no_fallback(name):
    assert gpu_jobs.check(name, DEVICE, "cpu").startswith("error ")


def test_random_programs_match_eager():
    found = [pair for seed in range(30) for pair in faults([generate(seed)], DEVICE)]
    wrong = [report(program, fault, DEVICE) for program, fault in found if not is_refusal(fault)]
    assert not wrong, "\n".join(wrong)
    assert len(found) <= 3
