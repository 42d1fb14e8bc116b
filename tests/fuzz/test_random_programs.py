"""A slice of what `make fuzz` runs."""

import pytest
from fuzz.comparison import faults, report
from fuzz.layers import generate_layers
from fuzz.programs import Program, generate, generate_wide
from fuzz.refusals import KNOWN_REFUSALS, assert_match_eager_but_for_known_refusals


@pytest.mark.parametrize(
    ("make", "device", "count"),
    [
        (generate, "ndarray", 150),
        (generate, "tch", 50),
        (generate, "cpu", 25),
        (generate, "xla:cpu", 25),
        (generate_wide, "cpu", 25),
        (generate_layers, "cpu", 10),
    ],
)
def test_random_programs_match_eager(make, device, count):
    assert_match_eager_but_for_known_refusals(make, range(count), device)


def test_one_refusal_more_or_fewer_or_another_cause_is_found(monkeypatch):
    monkeypatch.setitem(KNOWN_REFUSALS, (generate, 4), "a cause")
    monkeypatch.setitem(KNOWN_REFUSALS, (generate, 5), "another cause")
    monkeypatch.delitem(KNOWN_REFUSALS, (generate, 79))
    for seed, message in [(4, "the refusals are {}"), (5, "another cause"), (79, "# seed 79")]:
        with pytest.raises(AssertionError, match=message):
            assert_match_eager_but_for_known_refusals(generate, [seed], "ndarray")


def test_a_seed_always_gives_the_same_program():
    assert generate(7) == generate(7) != generate(8)


def test_a_difference_is_found_in_a_batch_and_cut_down():
    setup = ("b0 = data(0, torch.float32, 3)", "a1 = b0")
    body = ("t0 = a1 * 2", "t1 = a1 + torch.compiler.is_compiling()")
    differing = Program(-1, setup, body, ("t0", "t1"))
    ((program, fault),) = faults([Program(0, setup, (), ("a1",)), differing], "cpu")
    text = report(program, fault, "ndarray")
    assert body[1] in text and body[0] not in text
