"""The scripts in examples/. Each downloads pretrained weights, and compares with eager."""

import os
import pathlib
import runpy

import pytest

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@pytest.mark.skipif(
    not os.environ.get("WHOLESTEP_TEST_PRETRAINED"), reason="set WHOLESTEP_TEST_PRETRAINED=1"
)
@pytest.mark.parametrize(
    ("name", "options", "captures"),
    [
        ("sentence_embeddings", {}, 1),
        ("greedy_decoding", {}, 2),
        ("finetune_gpt2", {}, 1),
        ("finetune_gpt2", {"lora": True}, 1),
    ],
)
def test_example_matches_eager_with_no_fallback_or_needless_capture(name, options, captures):
    report = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](**options)
    assert (report.device, report.captures, report.fallbacks) == ("flex", captures, [])
