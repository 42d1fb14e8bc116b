"""One process of the jobs that test_processes.py starts: `job.py ENDING FOLDER`."""

import os
import pathlib
import signal
import sys
import time

sys.path.insert(0, str(pathlib.Path(__file__).parents[2]))

import pytest
import torch
import torch.nn.functional as F

import wholestep as ws
from sharding_support import normalized_trainer
from support import assert_close, assert_same_state, batch, state_of
from wholestep.runtime.sharding import launch

ENDING, FOLDER = sys.argv[1], pathlib.Path(sys.argv[2])
RANK = int(os.environ["RANK"])


def own(tensor, first=4):
    return tensor[first:] if RANK else tensor[:first]


def training_equals_eager(step, ours, eager):
    for first in (4, 5, 8):  # The parts need not be equal, and one may be empty.
        x, y = batch(8)
        assert_close(step(own(x, first), own(y, first)), eager.step(x, y))
        assert_same_state(ours, eager)
    report = ws.explain(step)
    assert (report.devices, report.compilations) == (2 * int(os.environ["XLA_FLAGS"][-1]), 1)


def faults_of_one_process_are_raised_in_both(step, ours):
    x, y = map(own, batch(8))
    before = state_of(ours)
    with pytest.raises(IndexError):
        step(x, y + 3 * RANK)
    with pytest.raises(ws.errors.DeviceError, match=r"do not fit together.*\[4, 39\]"):
        step(x[:, RANK:], y)
    group = ours.optimizer.param_groups[0]
    group["lr"] += RANK
    with pytest.raises(ws.errors.DeviceError, match="lr differs between processes 0 and 1"):
        step(x, y)
    group["lr"] = 0.1
    ours.model[0].weight.data[0, 0] += RANK
    with pytest.raises(ws.errors.DeviceError, match=r"0\.weight differs between processes"):
        step(x, y)
    ours.model[0].weight.data.copy_(before["model"]["0.weight"])
    assert_close(state_of(ours), before, atol=0, rtol=0)


def arguments_and_draws_are_those_of_one_run():
    def noisy(batch, weights, power):
        batch["x"] += batch.pop("labels")[:, None]
        return F.dropout(batch["x"] ** power * weights, 0.5)

    x, labels, weights = torch.randn(8, 3), torch.arange(8), torch.randn(3)
    whole, part = {"x": x.clone(), "labels": labels}, {"x": own(x), "labels": own(labels)}
    compiled = ws.compile(noisy, shard="data")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        expected = ws.compile(noisy, device="ndarray")(whole, weights, 2)
        torch.manual_seed(RANK)
        assert_close(compiled(part, weights, 2), expected)
    assert_close(part, {"x": own(whole["x"])})
    assert part["x"].data_ptr() == own(x).data_ptr()
    with pytest.raises(ws.errors.DeviceError, match="weights differs between processes"):
        compiled({"x": own(x), "labels": own(labels)}, weights + RANK, 2)
    with pytest.raises(ws.errors.DeviceError, match="captured different programs"):
        compiled({"x": own(x), "labels": own(labels)}, weights, 2 + RANK)


def lose_a_peer(step):
    victim, how = ENDING.split(":")
    if int(victim) == RANK:
        (FOLDER / "lost_at").write_text(str(time.time()))
        if how == "raises":
            raise RuntimeError("a fault in the user's own code")
        os.kill(os.getpid(), signal.Signals[how])
    for _ in range(2):
        with pytest.raises(ws.errors.StateLostError, match="the state is lost"):
            step(*map(own, batch(8)))
    (FOLDER / "raised_at").write_text(str(time.time()))


def main():
    if "PATIENCE" in os.environ:  # A machine that stalls must not be taken for a lost peer.
        launch.HEARTBEAT_SECONDS = int(os.environ["PATIENCE"])
    torch.manual_seed(0)
    ours, eager = normalized_trainer(), normalized_trainer()
    step = ws.compile(ours.step, shard=os.environ.get("SHARD", "fsdp"))
    training_equals_eager(step, ours, eager)
    if "MISTAKES" in os.environ:
        faults_of_one_process_are_raised_in_both(step, ours)
        arguments_and_draws_are_those_of_one_run()
    if RANK == 0:  # Alone, with no call that the other has to join.
        torch.save([ours.model.state_dict(), ours.optimizer.state_dict()], FOLDER / "checkpoint")
        torch.save(state_of(eager), FOLDER / "expected")
        if ENDING == "dawdles":
            time.sleep(2 * launch.HEARTBEAT_SECONDS)
    training_equals_eager(step, ours, eager)
    if ":" in ENDING:
        lose_a_peer(step)


main()
