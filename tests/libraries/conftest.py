"""Jobs from public libraries, on tiny models, against eager. `make test-libraries` runs them."""

import os
import random
import warnings

import numpy as np
import pytest
import torch

import wholestep as ws
from support import assert_close

collect_ignore_glob = [] if os.environ.get("WHOLESTEP_TEST_LIBRARIES") else ["test_*.py"]
os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(params=["model", "step"])
def compare(request):
    """Runs `job(at_model, at_step)` eagerly, and again with one of the two being `ws.compile`.

    The job returns what is to be compared. `share` is the least that has to be compiled.
    """

    def run(job, share=0.9, **tolerances):
        compiled = []

        def compiling(target):
            compiled.append(ws.compile(target))
            return compiled[-1]

        def outcome(**wrappers):
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(0)
            return job(**{"at_model": lambda x: x, "at_step": lambda x: x} | wrappers)

        expected = outcome()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is not one graph")
            actual = outcome(**{f"at_{request.param}": compiling})
        (report,) = map(ws.explain, compiled)
        facts = report.compiled_share, report.pieces, report.captures, report.splits[:1]
        request.node.user_properties.append(("compiled", facts))
        assert_close(actual, expected, **{"rtol": 1e-3, "atol": 1e-4} | tolerances)
        assert report.compiled_share >= share, report.splits

    return run


def pytest_terminal_summary(terminalreporter):
    reports = (x for name in ("passed", "failed") for x in terminalreporter.stats.get(name, ()))
    rows = [(x.head_line, *y) for x in reports for key, y in x.user_properties if key == "compiled"]
    if rows:
        terminalreporter.section("compiled_share, pieces and captures")
    for name, share, pieces, captures, splits in sorted(rows):
        cause = splits[0].partition(". ")[0][:90] if splits else "whole"
        terminalreporter.line(f"{name:48}{share:5.2f}{pieces:4}{captures:4}  {cause}")
