import warnings

import pytest
import torch

import wholestep as ws


def _plain(value):
    """Numbers keep their types in the comparison."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return [[_plain(key), _plain(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _assert_same(actual, expected, where):
    assert type(actual) is type(expected), f"{where}: {actual!r} instead of {expected!r}"
    if isinstance(expected, list):
        assert len(actual) == len(expected), f"{where}: {actual!r} instead of {expected!r}"
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            _assert_same(*pair, f"{where}[{index}]")
    elif isinstance(expected, torch.Tensor | float):
        tolerances = {"rtol": 1e-4, "atol": 1e-5, "equal_nan": True}
        torch.testing.assert_close(actual, expected, msg=lambda x: f"{where}: {x}", **tolerances)
    else:
        assert actual == expected, where


@pytest.fixture
def told_twice():
    """Runs `story(wrap)` eagerly and compiled, and compares what it yields.

    It has to stay one graph, within `captures`, unless `split` gives part of the cause why not.
    """

    def compare(story, captures=1, split=None, device="ndarray"):
        compiled = []

        def wrap(function):
            compiled.append(ws.compile(function, device))
            return compiled[-1]

        torch.manual_seed(0)
        expected = [_plain(seen) for seen in story(lambda function: function)]
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ws.errors.WholestepWarning)
            actual = [_plain(seen) for seen in story(wrap)]
        assert expected
        _assert_same(actual, expected, "yield")
        said = [str(x.message) for x in caught if x.category is ws.errors.WholestepWarning]
        (report,) = map(ws.explain, compiled)
        if split is None:
            assert (said, report.pieces) == ([], 1)
            assert 1 <= report.captures <= captures, report.causes
        else:
            assert len(said) == 1 and split in said[0], said
        return report

    return compare
