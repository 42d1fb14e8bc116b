import html.parser
import json
import logging
import os
import shutil
import sys
import time

import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, batch, state_of, trainer
from wholestep.cli import main
from wholestep.explanation.picture import picture
from wholestep.runtime import progress

HOSTILE = '</script><img src=x onerror="window.ran=1"><!--\x1b[2J'


class Lopsided(nn.Module):
    def __init__(self, name="heavy"):
        super().__init__()
        self.light, self.name = nn.Linear(4, 512), name
        self.add_module(name, nn.Linear(512, 1024))

    def forward(self, x):
        x = self.light(x)
        return getattr(self, self.name)(x)


def explained(model, *args, device="ndarray"):
    compiled = ws.compile(model, device=device)
    with torch.no_grad():
        compiled(*args)
    return ws.explain(compiled)


@pytest.mark.parametrize("device", ["ndarray", "cpu", "xla:cpu"])
def test_work_memory_and_time_are_told_by_line_and_module(device):
    report = explained(Lopsided(), torch.ones(64, 4), device=device)
    assert report.flops == 64 * (2 * 4 * 512 + 512 + 2 * 512 * 1024 + 1024)
    weights, result = 4 * (5 * 512 + 513 * 1024), 4 * 64 * 1024
    assert weights + result < report.peak_bytes < 2 * (weights + result)
    assert report.bytes_moved > weights + result
    assert set(report.time_by_module) == {"Lopsided.light", "Lopsided.heavy"}
    line = Lopsided.forward.__code__.co_firstlineno
    assert set(report.time_by_line) == {f"{__file__}:{line + 1}", f"{__file__}:{line + 2}"}
    assert "return getattr(self, self.name)(x)" in str(report) == repr(report)


def ranked(x):
    y = (x @ x).tanh()
    return y.sort().values


def test_the_kernels_of_xla_are_timed_even_if_they_come_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WHOLESTEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("WHOLESTEP_CACHE_MB", "10")
    line = ranked.__code__.co_firstlineno
    for compilations in (1, 0):
        report = explained(ranked, torch.ones(64, 64), device="xla:cpu")
        assert report.compilations == compilations and report.launches >= 3
        assert "measured for each kernel on this device" in str(report)
        assert {f"{__file__}:{line + 1}", f"{__file__}:{line + 2}"} <= set(report.time_by_line)


def test_a_graph_that_cpu_gives_to_xla_says_why():
    report = explained(lambda x: x.tanh(), torch.ones(4, dtype=torch.complex64), device="cpu")
    assert "since no kernel is generated for aten.tanh at test_explain.py:" in str(report)
    assert "note" not in str(explained(torch.tanh, torch.ones(4), device="cpu"))


def test_a_loop_that_would_not_end_on_made_up_data_is_not_timed():
    def shrink(x):
        return torch.while_loop(lambda y: y.sum() > 0.5, lambda y: (y * y,), (x.abs(),))

    assert "leaves out while ops" in str(explained(shrink, torch.full((4,), 0.5), device="cpu"))


def test_a_profile_of_the_users_own_is_left_running(tmp_path):
    import jax

    report = explained(ranked, torch.ones(4, 4), device="xla:cpu")
    with jax.profiler.trace(tmp_path):
        assert "measured op by op" in str(report)
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_explaining_changes_no_state():
    twin = trainer()
    step = ws.compile(twin.step, device="ndarray")
    step(*batch())
    before, random_state = state_of(twin), torch.get_rng_state()
    assert "optimizer.step()" in str(ws.explain(step))
    assert_close(state_of(twin), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_ir_after_each_pass_and_the_generated_code():
    report = explained(nn.Softmax(0), torch.ones(3), device="xla:cpu")
    passes = dict(report.passes)
    assert "softmax(" in passes["capture"] and len(passes) > 2
    assert "softmax(" not in report.passes[-1][1] and "exp(" in report.passes[-1][1]
    assert "HloModule" in report.code


@pytest.mark.parametrize("device", ["cpu", "xla:cpu", "triton:interpret"])
def test_the_picture_groups_fused_ops_into_a_kernel(device):
    if device.startswith("triton"):
        pytest.importorskip("triton")
    report = explained(lambda x: x.sin().exp(), torch.ones(64, 64), device=device)
    drawn = picture(report.profiles)
    assert [op["op"] for op in drawn["ops"]] == ["sin", "exp"] and report.launches == 1
    assert {drawn["groups"][op["group"]]["kind"] for op in drawn["ops"]} == {"kernel"}
    assert all(op["seconds"] > 0 for op in drawn["ops"]) and "exp" in report.code
    assert report.bytes_moved == 2 * 4 * 64 * 64


@pytest.mark.filterwarnings("ignore:.*has no lowering")
def test_the_code_on_both_sides_of_a_fallback_is_listed():
    doubled = torch.library.custom_op(
        "explained::doubled", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    doubled.register_fake(torch.empty_like)
    report = explained(lambda x: doubled(x.sin()).exp(), torch.ones(3), device="flex")
    before, after = report.code.split(f"# PyTorch runs {report.fallbacks[0]}")
    assert "sin(" in before and "exp(" in after and "explained.doubled" in str(report)


def test_a_backward_pass_that_was_compiled_apart_is_included():
    compiled = ws.compile(nn.Linear(4, 3, bias=False), device="ndarray")
    result = compiled(torch.ones(2, 4))
    forward = ws.explain(compiled).flops
    result.sum().backward()
    assert forward == 48 and ws.explain(compiled).flops == 96


def test_a_loaded_program_has_a_report(tmp_path, capsys):
    ws.save(ws.trace(Lopsided(), torch.ones(1, 4)), tmp_path / "model.wstep", targets=[])
    report = ws.explain(ws.load(tmp_path / "model.wstep", device="ndarray"))
    assert (report.name, report.captures) == ("model.wstep", 0)
    assert set(report.time_by_module) == {"Lopsided.light", "Lopsided.heavy"}
    assert main(["explain", str(tmp_path / "model.wstep"), "--device", "ndarray"]) == 0
    assert "Lopsided.heavy" in capsys.readouterr().out
    assert main(["verify", str(tmp_path / "model.wstep")]) == 1
    assert "no eager side" in capsys.readouterr().err
    with pytest.raises(ws.errors.WholestepError, match="give the code that was captured"):
        ws.verify(ws.load(tmp_path / "model.wstep", device="ndarray"), torch.ones(1, 4))


def test_a_function_that_was_never_called_has_a_report(tmp_path):
    report = ws.explain(ws.compile(torch.sin))
    report.save_html(tmp_path / "page.html")
    assert (report.captures, report.launches, report.flops, report.passes) == (0, 0, 0, [])
    assert "captures: 0" in str(report)


def tags_in(page):
    parser, tags = html.parser.HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page)
    return tags


def test_names_stay_text_and_the_page_needs_no_network(tmp_path):
    report = explained(Lopsided(HOSTILE.replace(".", "_")), torch.ones(1, 4))
    report.save_html(tmp_path / "page.html")
    page = tags_in((tmp_path / "page.html").read_text())
    assert [tag for tag, _ in page if tag in ("script", "img", "link")] == ["script"] * 2
    assert not any("src" in attributes for _, attributes in page)
    notebook = {tag for tag, _ in tags_in(report._repr_html_())}
    assert notebook == {"table", "tr", "td", "h3", "meter"}
    assert "&lt;img" in report._repr_html_() and "<img" in str(report) and "\x1b" not in str(report)


@pytest.mark.skipif(not os.environ.get("WHOLESTEP_TEST_BROWSER"), reason="run by make test-browser")
def test_the_page_of_a_large_graph_in_a_browser(tmp_path):
    from playwright.sync_api import expect, sync_playwright

    layers = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(1700)))
    layers.add_module(HOSTILE.replace("window.ran", "ran"), nn.Sigmoid())
    explained(layers, torch.ones(1, 2)).save_html(tmp_path / "page.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, problems, requests = browser.new_page(), [], []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        page.click("nav >> text=Graph")
        assert page.evaluate("leaves.length") > 5000 and page.locator(".box").count() < 100
        page.click(".box.run >> nth=3")
        assert page.locator(".box.run.open .box.module").count() > 10
        page.fill("#search", "onerror")
        page.press("#search", "Enter")
        assert page.locator(".box.op.selected").is_visible() and page.locator(".box").count() < 200
        assert '</script><img src=x onerror="ran=1">' in page.inner_text("#details")
        page.click("#details button")
        assert "Sequential.1699.1" in page.inner_text("#details")
        page.click("nav >> text=IR and code")
        expect(page.locator("#listing pre").first).to_contain_text("graph(", use_inner_text=True)
        assert page.evaluate("window.ran") is None and not page.locator("img").count()
        assert not problems and len(requests) == 1
        browser.close()


def test_the_log_tells_of_captures_compilations_and_passes(caplog):
    with caplog.at_level(logging.DEBUG, logger="wholestep"):
        ws.compile(lambda x: x + 1, device="ndarray")(torch.ones(1))
    assert {record.name for record in caplog.records} == {"wholestep"}
    for part in (": the first call", "after simplify: ", " nodes for 'ndarray' took "):
        assert part in caplog.text


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_has_a_status_line_on_a_terminal_only(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    shown, deadline = "", time.monotonic() + (60 if is_terminal else 0.1)
    with progress.progress("compiling"), progress.progress("something within it"):
        while not shown and time.monotonic() < deadline:
            time.sleep(0.01)
            shown = capsys.readouterr().err
    shown += capsys.readouterr().err
    assert shown.startswith("\rwholestep: compiling, ") == is_terminal and "within" not in shown
    assert shown.endswith("    \r") if is_terminal else not shown


STEPS = """
import torch
def right():
    return torch.nn.Linear(4, 2), (torch.ones(3, 4),)
def two_faced(x):
    return x * 2 + torch.compiler.is_compiling()
"""


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("BURN_DEVICE", "ndarray")
    (tmp_path / "explained_steps.py").write_text(STEPS)
    assert main(["explain", "explained_steps.py:right", "--json", "--html", "page.html"]) == 0
    assert json.loads(capsys.readouterr().out)["flops"] == 3 * (2 * 4 * 2 + 2)
    assert "<title>Linear" in (tmp_path / "page.html").read_text()
    assert main(["verify", "explained_steps.py:right"]) == 0
    assert capsys.readouterr().out.startswith("ok: ")
    assert main(["verify", "explained_steps.py:two_faced", "--input", "f32[2]", "--json"]) == 1
    assert "result" in json.loads(capsys.readouterr().out)["mismatches"][0]
