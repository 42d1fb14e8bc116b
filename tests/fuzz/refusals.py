"""The random programs that the tests expect to be refused, and why."""

from fuzz.comparison import faults, is_refusal, report
from fuzz.programs import generate

RESHAPED_IN_PLACE = (
    "the step changes the shape or strides of a tensor that requires grad and is or has a view. "
    "Use the form without the trailing underscore, and keep its result."
)
KNOWN_REFUSALS = {
    (generate, 5): RESHAPED_IN_PLACE,  # x.mT.squeeze_()
    (generate, 79): RESHAPED_IN_PLACE,  # x.squeeze().t_()
}
"""By generator and seed. Capture refuses them, so they are the same on every device."""


def assert_match_eager_but_for_known_refusals(make, seeds, device):
    """Fails for a wrong result, for any other refusal, and for a known one that is gone."""
    found = faults(list(map(make, seeds)), device)
    expected = {x: KNOWN_REFUSALS[make, x] for x in seeds if (make, x) in KNOWN_REFUSALS}
    unexpected = [
        report(program, fault, device)
        for program, fault in found
        if not (is_refusal(fault) and program.seed in expected)
    ]
    assert not unexpected, "\n".join(unexpected)
    causes = {program.seed: str(fault).splitlines()[0] for program, fault in found}
    assert causes == expected, f"the refusals are {causes}, and {expected} are expected"
