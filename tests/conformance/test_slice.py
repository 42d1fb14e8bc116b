"""A seeded slice of the OpInfo sweep. `make conformance` runs all of it."""

import random
from pathlib import Path

import pytest
import torch

ENTRIES = 12


@pytest.mark.parametrize(
    ("device", "dtype", "mode"),
    [
        ("cpu", torch.float32, "forward"),
        ("cpu", torch.float32, "gradients"),
        ("cpu", torch.int64, "forward"),
        ("cpu", torch.float16, "forward"),
        ("xla:cpu", torch.float32, "forward"),
        ("ndarray", torch.bfloat16, "forward"),
        ("ndarray", torch.complex64, "forward"),
        ("ndarray", torch.float64, "inplace"),
    ],
    ids=str,
)
def test_entries_match_eager_or_are_refused(monkeypatch, device, dtype, mode):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    import opinfo_entries
    import opinfo_judge

    entries = opinfo_entries.entries()
    names = [name for name, x in entries.items() if opinfo_judge.applies(x, dtype, mode)]
    chosen = random.Random(f"{dtype} {mode}").sample(names, ENTRIES)
    verdicts = {name: opinfo_judge.judge(entries[name], device, dtype, mode, 2) for name in chosen}
    assert {name: x for name, x in verdicts.items() if x.status in ("crash", "WRONG")} == {}
    assert sum(x.status == "pass" for x in verdicts.values()) >= ENTRIES * 2 / 3
