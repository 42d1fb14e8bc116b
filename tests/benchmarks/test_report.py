"""How the benchmark counts, stores and judges."""

import json

import pytest
import torch
from torch import nn

import report
import run
from floor import count_flops
from workloads import WORKLOADS, training


def timed(**turns_ms):
    sides = {side: {"turns_ms": [ms] * 3, "ms": ms} for side, ms in turns_ms.items()}
    return {"speed": {"sides": sides}}


def with_peers(ours, eager, compiled):
    row = timed(**{"wholestep": ours, "eager": eager, "torch.compile": compiled})
    row["speed"]["sides"]["torch.compile+"] = {"problem": "wrong", "error": 1.0}
    return row


def verdict(results, target):
    lines = report.sections(results)["targets"].splitlines()
    return next(line for line in lines if line.startswith(f"| {target}")).split(" | ")[1:]


def test_the_peer_is_the_fastest_correct_side():
    results = {name: with_peers(1, 8, 4) for name in WORKLOADS}
    results["train_gpt2"] = with_peers(1, 1, 4)
    assert verdict(results, "training: a geometric") == [f"{4 ** (5 / 6):.2f}", "met |"]
    assert verdict(results, "training: each") == ["train_gpt2 1.00", "**missed** |"]


def test_a_run_against_eager_alone_does_not_meet_a_target_against_the_peer():
    results = {name: timed(wholestep=1, eager=9) for name in WORKLOADS}
    assert verdict(results, "training: each") == ["", "not measured |"]


def test_wall_times_from_a_busy_machine_are_not_compared():
    ours = {"wall_s": 2, "cpu_s": 3, "others_cpu_s": 0}
    idle, busy = ({"wall_s": 40, "cpu_s": 10, "others_cpu_s": others} for others in (1, 60))
    assert report.start_share({"start": {"wholestep": ours, "torch.compile": idle}}) == 2 / 40
    assert report.start_share({"start": {"wholestep": ours, "torch.compile": busy}}) == 3 / 10


def test_a_new_timing_replaces_the_old_one_and_leaves_the_other_parts(tmp_path):
    path = tmp_path / "results.json"
    run.merge(path, ["a", "speed"], {"eager": 1, "peer": 2}, whole=True)
    run.merge(path, ["a"], {"floor": 3}, whole=False)
    run.merge(path, ["a", "speed"], {"eager": 4}, whole=True)
    assert json.loads(path.read_text()) == {"a": {"speed": {"eager": 4}, "floor": 3}}


def test_the_page_gets_its_tables_and_the_chart_its_bars(tmp_path):
    results = {"train_mlp": with_peers(1, 8, 4)}
    page = "Before\n<!-- bench:speed -->\nstale\n<!-- /bench -->\nAfter"
    page = report.filled(page, report.sections(results))
    assert "| train_mlp | 8.00 | 4.00 | wrong | 1.00 | 8.00x | 4.00x |\n" in page
    assert "stale" not in page and page.endswith("After")
    report.draw_chart(results, tmp_path / "chart.svg")
    assert "8.00x" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("model", "multiplies"),
    [
        (nn.Linear(5, 7), 2 * 4 * 5 * 5 * 7),
        (nn.Conv2d(4, 4, 3, groups=4), 2 * 4 * 3 * 3 * 9),
        (nn.ConvTranspose2d(4, 6, 2, stride=2), 2 * 4 * 5 * 5 * 6 * 4),
    ],
)
def test_flops_count_the_forward_pass_and_the_weight_gradient(model, multiplies):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    workload = training(
        model, lambda x: model(x).sum(), optimizer, lambda: (torch.ones(2, 4, 5, 5),)
    )
    assert count_flops(workload) == 2 * 2 * multiplies
