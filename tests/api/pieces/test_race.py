"""A piece that is clearly slower than eager stops running compiled. The clock here is made up."""

import itertools
import types

import pytest
import torch
from pieces_support import expects_pieces, split
from torch import nn

import wholestep as ws
from support import assert_close
from wholestep.pieces import race

pytestmark = expects_pieces
CALLS = race.WARM_CALLS + 40


@pytest.fixture
def slowdown(monkeypatch):
    """Makes each compiled run seem to take so many times as long as an eager one."""

    def set_to(*ratios):
        timed, pattern, clock = race.Race.timed, itertools.cycle(ratios), []

        def with_clock(self, run, is_eager):
            clock.extend([1.0 if is_eager else next(pattern), 0.0])
            return timed(self, run, is_eager)

        monkeypatch.setattr(race, "time", types.SimpleNamespace(perf_counter=clock.pop))
        monkeypatch.setattr(race.Race, "timed", with_clock)

    return set_to


def names_of_nodes(model, sizes=(2,)):
    step = ws.compile(lambda x: (split(x), model(x))[1], "ndarray")
    nodes = [step(torch.ones(n, 2)).grad_fn for _ in range(CALLS) for n in sizes]
    return step, [type(node).__name__ for node in nodes]


def test_a_clear_loss_moves_the_piece_to_eager_after_many_calls(slowdown):
    slowdown(2.0)
    model = nn.Linear(2, 2)
    step, names = names_of_nodes(model)
    assert set(names[: race.WARM_CALLS]) == {"WholestepBackward"}
    assert set(names[-10:]) == {"AddmmBackward0"}
    report = ws.explain(step)
    assert (report.pieces, report.compiled_share) == (0, 0)
    assert "Linear took 2.0 times as long" in report.splits[1]
    assert_close(step(x := torch.ones(500, 2)), model(x))
    assert ws.explain(step).pieces == 1


@pytest.mark.parametrize("ratios", [(0.5,), (1.05,), (3.0, 3.0, 0.9)])
def test_a_win_a_tie_or_a_noisy_loss_stays_compiled(slowdown, ratios):
    slowdown(*ratios)
    step, names = names_of_nodes(nn.Linear(2, 2))
    assert set(names[-10:]) == {"WholestepBackward"} and ws.explain(step).compiled_share > 0.5
    assert names.count("AddmmBackward0") == (3 if ratios == (0.5,) else 12)


def test_random_draws_never_depend_on_the_clock(slowdown):
    slowdown(2.0)
    _, names = names_of_nodes(nn.Sequential(nn.Linear(2, 2), nn.Dropout()))
    assert set(names) == {"WholestepBackward"}


@pytest.mark.filterwarnings("ignore::wholestep.errors.WholestepWarning")
def test_a_function_that_has_long_run_eagerly_becomes_whole_once_it_can(capsys):
    settings = {"prints": True}
    step = ws.compile(lambda x: (settings["prints"] and print("a call")) or x * 2, "ndarray")
    for _ in range(200):
        assert step(torch.ones(())) == 2
    assert capsys.readouterr().out.count("a call") == 200
    assert ws.explain(step).captures == 0
    settings["prints"] = False
    for _ in range(32):
        assert step(torch.ones(())) == 2
    report = ws.explain(step)
    assert (report.captures, report.pieces, report.compiled_share) == (1, 1, 1.0)
