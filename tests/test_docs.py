"""Runs the manual's examples. docs/contributing.md says how to write one."""

import doctest
import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pieces_support import expects_pieces
from torch import nn

import wholestep as ws
from support import batch, trainer
from wholestep.cli import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
DOWNLOADS = os.environ.get("WHOLESTEP_TEST_PRETRAINED")
EXAMPLE = re.compile(
    r"^(?P<skipped><!-- not run: .+? -->\n)?```python\n(?P<code>(?s:.*?))^```\n"
    r"(?:\s*```output\n(?P<output>(?s:.*?))^```\n)?",
    re.MULTILINE,
)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def with_examples(page):
    """On any other page, the warning that a function has split is an error."""
    return pytest.param(page, id=page.stem, marks=[expects_pieces] * (page.stem == "pieces"))


@pytest.mark.parametrize("page", [with_examples(x) for x in PAGES if "```python" in x.read_text()])
def test_the_examples_run_and_print_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    if page.stem not in ("README", "getting_started"):  # A newcomer pastes these as they are.
        twin, (x, y) = trainer(), batch()
        names |= {"torch": torch, "nn": nn, "F": F, "np": np, "ws": ws, "x": x, "y": y}
        names |= {"model": twin.model, "optimizer": twin.optimizer, "train_step": twin.step}
    text = page.read_text()
    examples = list(EXAMPLE.finditer(text))
    assert len(examples) == text.count("```python")
    for example in examples:
        # Padded, so that tracebacks and reports give the page's own lines.
        padding = "\n" * text.count("\n", 0, example.start("code"))
        code = compile(padding + example["code"], str(page), "exec")
        if example["skipped"] and not (DOWNLOADS and "downloads" in example["skipped"]):
            continue
        exec(code, names)
        printed = capsys.readouterr().out
        if example["output"]:
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(example["output"], printed, flags), printed


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_source_files_that_a_page_names_exist(page):
    """A table may give them relative to a folder, so any path that ends in the name will do."""
    folders = ("api", "capture", "ir", "lowering", "runtime", "tests", "benchmarks", "examples")
    paths = [x for folder in folders for x in (ROOT / folder, *(ROOT / folder).rglob("*"))]
    known = [f"{x.as_posix()}{'/' * x.is_dir()}" for x in paths]
    named = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", prose(page))
    assert [name for name in named if not any(x.endswith(f"/{name}") for x in known)] == []


def test_the_reference_has_every_public_name_option_and_command():
    reference = (ROOT / "docs" / "api.md").read_text()
    wanted = [f"ws.{name}" for name in ws.__all__] + [f"wholestep {name}" for name in COMMANDS]
    assert [name for name in [*wanted, *vars(ws.Options())] if f"`{name}" not in reference] == []


def test_the_page_of_errors_has_every_class():
    page = (ROOT / "docs" / "errors.md").read_text()
    classes = [name for name, x in vars(ws.errors).items() if isinstance(x, type)]
    assert [name for name in classes if name.endswith("Error") and f"`{name}`" not in page] == []
