"""A slice of what `make fuzz-state` runs."""

import collections

import pytest
from fuzz import run_state
from fuzz.state_programs import generate

from wholestep.capture.tracking import python_state


@pytest.mark.parametrize(("device", "seeds"), [("ndarray", range(200)), ("cpu", range(200, 215))])
def test_programs_over_python_state_match_eager(device, seeds):
    levels = collections.Counter(run_state.judge(seed, device)[0] for seed in seeds)
    assert levels["whole"] > 2 * levels["in pieces"] > 0


def test_a_seed_always_gives_the_same_program():
    assert generate(7) == generate(7) != generate(8)


@pytest.mark.parametrize("part", ["guards", "effects"])
def test_a_missing_guard_or_effect_is_found(monkeypatch, part):
    nothing = {"guards": ([], []), "effects": []}[part]
    monkeypatch.setattr(python_state.PythonState, part, lambda *_: nothing)
    with pytest.raises(AssertionError, match="instead of"):
        for seed in range(40):
            run_state.judge(seed)
