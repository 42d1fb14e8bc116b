"""The logic of `make gpu-check`, with the interpreter in place of a GPU."""

import os
import subprocess
import sys
import time

import pytest
import torch

import gpu_check
import gpu_jobs
import wholestep as ws
from gpu_check import COMPILE, EAGER, OURS, Findings, verdict
from triton_support import DEVICE, IS_CHOSEN
from workloads import WORKLOADS

SCRIPT = [sys.executable, gpu_check.__file__]
ENTERED = {f"{name} in bfloat16 with {OURS}": "" for name in "ab"}


def test_it_covers_every_workload_and_behaviour():
    assert set(gpu_check.WORKLOADS) <= set(WORKLOADS) and len(gpu_check.WORKLOADS) == 9
    assert list(gpu_check.BEHAVIOURS) == list(gpu_jobs.BEHAVIOURS)
    assert gpu_check.SIDES == (gpu_jobs.EAGER, gpu_jobs.COMPILE, gpu_jobs.OURS)


@pytest.mark.parametrize(("ours", "mean", "status"), [(1.0, "2.00x", 0), (4.0, "1.00x", 3)])
def test_the_speed_up_is_over_the_faster_peer_that_is_right(ours, mean, status):
    seconds = {"a": {EAGER: 9.0, COMPILE: 4.0, OURS: ours}, "b": {EAGER: 1.0, OURS: 1.0}}
    failed = {f"b in bfloat16 with {COMPILE}": "wrong"}
    report, found = verdict(Findings(ENTERED | {"x": ""}, failed, seconds), ["x"], "ab")
    assert found == status and f"mean is {mean}" in report and "| fails |" in report


@pytest.mark.parametrize(
    ("checks", "timed", "fault"),
    [("y", "a", "y: wrong"), ("z", "a", "z: did not finish"), ("", "ab", "b: was not timed")],
)
def test_what_is_wrong_or_unfinished_fails_however_fast_the_rest_is(checks, timed, fault):
    findings = Findings(ENTERED, {"y": "wrong"}, {"a": {EAGER: 9.0, OURS: 1.0}})
    report, status = verdict(findings, checks, timed)
    assert status == 1 and f"FAULT {fault}" in report


def test_jobs_that_hang_or_die_cost_only_their_own_results(tmp_path, monkeypatch):
    (tmp_path / "odd_jobs.py").write_text(
        "import os, time\n"
        "def hang(pipe): pipe.send(('passed', 'hang', os.getpid())); time.sleep(3600)\n"
        "def die(pipe): os._exit(1)\n"
        "def race(pipe):\n"
        "    pipe.send(('ready', 'a', None)); pipe.recv(); pipe.send(('timed', 'a', {}))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import odd_jobs

    # The time for compiling runs out once all three have been heard from, however long that takes.
    heard, clock, wait = set(), [0.0], gpu_check.wait

    def waiting(pipes, _):
        heard.update(found := wait(pipes, 600))
        clock[0] = 90.0 if len(heard) == 3 else 0.0
        return found

    monkeypatch.setattr(gpu_check, "wait", waiting)
    monkeypatch.setattr(gpu_check, "time", type(time)("time"))
    gpu_check.time.monotonic = lambda: clock[0]
    findings = gpu_check.run_jobs([(odd_jobs.hang,), (odd_jobs.die,), (odd_jobs.race,)], 100)
    assert findings.seconds == {"a": {}}
    with pytest.raises(ProcessLookupError):
        os.kill(findings.passed["hang"], 0)


@pytest.mark.parametrize("name", gpu_jobs.BEHAVIOURS)
def test_each_behaviour_passes_and_can_fail(name, monkeypatch):
    gpu_jobs.check(name, DEVICE, "cpu")
    for entry in "compile", "load":
        monkeypatch.setattr(ws, entry, lambda *_, **__: lambda x, *_: torch.ones(()).double())
    with pytest.raises((AssertionError, RuntimeError)):
        gpu_jobs.check(name, DEVICE, "cpu")


def test_a_side_that_does_not_learn_is_not_timed(monkeypatch):
    race = gpu_jobs.Race("train_mlp", DEVICE, "cpu")
    race.enter(OURS)

    def without_updates(step, _):
        first = []
        return lambda *batch: (first or first.append(step(*batch)) or first)[0]

    monkeypatch.setattr(gpu_jobs, "_torch_compiled", without_updates)
    with pytest.raises(AssertionError, match="differ from eager's"):
        race.enter(COMPILE)
    monkeypatch.setattr(gpu_jobs, "_ROUND_SECONDS", 0)
    assert list(race.run()) == [EAGER, OURS]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so():
    with pytest.raises(SystemExit, match=r"finds no GPU.*--rehearse"):
        gpu_check.main([])


@pytest.mark.skipif(not IS_CHOSEN, reason="make test-triton runs it")
def test_a_rehearsal_runs_from_start_to_end():
    options = ["--rehearse", "--workloads", "train_mlp", "--seconds", "3000"]
    output = subprocess.run([*SCRIPT, *options], check=True, capture_output=True, text=True).stdout
    assert "19 of 19 checks passed" in output and "| train_mlp |" in output
