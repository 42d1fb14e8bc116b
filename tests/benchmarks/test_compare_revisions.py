"""The tool that times this checkout beside another revision."""

import shutil

import compare_revisions
import numpy as np
import pytest
from compare_revisions import ROOT, STEADY, compare, require_agreement, table, workers_for


def test_a_ratio_is_the_median_over_rounds_of_this_checkout_to_the_other():
    measured = {"slower": [(1e-3, 2e-3), (2e-3, 5e-3), (4e-3, 4e-3)], "once": [(8e-3, 1e-3)]}
    assert table(STEADY, "v1", measured).splitlines()[2:] == [
        "| slower | 2 | 4 | 2.000 | ±0.500 |",
        "| once | 8 | 1 | 0.125 |  |",
        "| geometric mean |  |  | 0.500 |  |",
    ]


@pytest.mark.parametrize("wrong", [[1, 2.01], [1, np.nan], [1]])
def test_results_that_differ_end_the_run(wrong):
    assert require_agreement("name", np.array([1, 2]), np.array([1, 2])) == 0
    with pytest.raises(SystemExit, match="name: the results differ"):
        require_agreement("name", np.array([1, 2]), np.array(wrong))


def test_each_worker_runs_its_own_revision(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    for folder in ("api", "benchmarks", *compare_revisions.LAYERS):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    with (tmp_path / "api" / "__init__.py").open("a") as file:
        file.write("def compile(f, device, dynamic): return lambda *args: -f(*args)\n")
    with workers_for(str(tmp_path)) as workers, pytest.raises(SystemExit, match=r"by 2\.0e\+00"):
        compare(workers, "tiny", rounds=1)
