"""What the scenarios share. Each scenario runs in every process of a job."""

import warnings

import torch
import torch.distributed as dist
from twins import assert_same_yields, told

import wholestep as ws

SCENARIOS = {}
QUICK = set()
"""Those that `make test` runs."""


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def quick(function):
    QUICK.add(function.__name__)
    return scenario(function)


def own(*shape, seed=0):
    """Random data that differs between the ranks."""
    generator = torch.Generator().manual_seed(1000 * dist.get_rank() + seed)
    return torch.randn(shape, generator=generator)


def assert_like_eager(story, device="cpu", split=None, captures=None, **tolerances):
    """Runs a story of `twins.py` eagerly, compiled, and compiled on only some of the ranks.

    The mixed runs end well only if a compiled call sends just what eager sends. The last call has
    to be one graph, or else to be in pieces for a reason that contains `split`.
    """
    expected = list(told(story, lambda target: target))
    rank, reports = dist.get_rank(), []
    for is_compiled in (True, rank % 2 == 0, rank % 2 == 1):
        compiled = []

        def wrap(target, is_compiled=is_compiled, compiled=compiled):
            compiled.append(ws.compile(target, device) if is_compiled else target)
            return compiled[-1]

        with warnings.catch_warnings():
            warnings.filterwarnings("error" if split is None else "ignore", ".* is not one graph")
            found = list(told(story, wrap))
        assert_same_yields(found, expected, **tolerances)
        for report in map(ws.explain, compiled if is_compiled else ()):
            reports.append(report)
            if split:
                assert any(split in str(x) for x in report.splits), report.splits
            else:
                assert report.pieces == 1 and not report.splits, report.splits
                assert captures is None or report.captures == captures, report.causes
    return reports[0]
