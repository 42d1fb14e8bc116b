"""The benchmark's own check, on the workloads that compile quickly. `make bench` covers all."""

import pytest

import wholestep as ws
from agreement import Reference, results
from workloads import WORKLOADS


@pytest.mark.parametrize("name", ["train_mlp", "train_pinn", "train_gru", "infer_minilm"])
def test_a_workload_matches_eager_within_rounding_with_one_capture(name):
    reference = Reference.of(WORKLOADS[name], WORKLOADS[name]())
    step = ws.compile(WORKLOADS[name]().step, device="cpu")
    assert reference.distance(results(step, reference.batches)) <= reference.bound
    assert (ws.explain(step).captures, ws.explain(step).fallbacks) == (1, [])


def test_the_check_fails_a_learning_rate_that_is_one_percent_off():
    build = WORKLOADS["train_mlp"]
    reference, wrong = Reference.of(build, build()), build()
    wrong.optimizer.param_groups[0]["lr"] *= 1.01
    assert reference.distance(results(wrong.step, reference.batches)) > reference.bound
