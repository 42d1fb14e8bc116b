import re

import pytest

from wholestep.cli import main


def test_the_demo_shows_equal_falling_losses_and_a_speed_up(capsys):
    assert main(["demo", "--steps", "7", "--device", "ndarray"]) == 0
    printed = capsys.readouterr()
    rows = re.findall(r"^ +\d+ +(\d\.\d{4}) +(\d\.\d{4})$", printed.out, re.MULTILINE)
    eager, compiled = ([float(row[side]) for row in rows] for side in (0, 1))
    assert len(eager) == 7
    assert compiled == pytest.approx(eager, abs=2e-4)
    assert compiled[-1] < compiled[0] - 0.5
    assert re.search(r"speed-up: \d+\.\d\dx", printed.out)
    assert "14/14" in printed.err


def test_an_error_is_one_message_and_a_failing_status(capsys):
    assert main(["demo", "--device", "cpuu"]) == 1
    assert capsys.readouterr().err.startswith("wholestep: Unknown BURN_DEVICE override: 'cpuu'.")


@pytest.mark.parametrize("arguments", [[], ["demo", "--steps", "0"], ["demo", "--steps", "x"]])
def test_bad_arguments_show_the_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: wholestep" in capsys.readouterr().err
