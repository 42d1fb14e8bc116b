"""A slice of what `make fuzz` runs."""

import pytest
from fuzz.comparison import faults, is_refusal, report
from fuzz.layers import generate_layers
from fuzz.programs import Program, generate, generate_wide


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
    found = faults(list(map(make, range(count))), device)
    wrong = [report(program, fault, device) for program, fault in found if not is_refusal(fault)]
    assert not wrong, "\n".join(wrong)
    assert len(found) <= count // 10


def test_a_seed_always_gives_the_same_program():
    assert generate(7) == generate(7) != generate(8)


def test_a_difference_is_found_in_a_batch_and_cut_down():
    setup = ("b0 = data(0, torch.float32, 3)", "a1 = b0")
    body = ("t0 = a1 * 2", "t1 = a1 + (type(a1) is torch.Tensor)")
    differing = Program(-1, setup, body, ("t0", "t1"))
    ((program, fault),) = faults([Program(0, setup, (), ("a1",)), differing], "cpu")
    text = report(program, fault, "ndarray")
    assert body[1] in text and body[0] not in text


def test_programs_that_once_differed(lowered_device):
    assert not faults(list(map(generate, (78, 3441, 6892, 7955, 9969, 10145))), lowered_device)
