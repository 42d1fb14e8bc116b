"""A compiled function with named dimensions compiles once for each range of sizes."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws
from support import assert_close, batch, trainer
from wholestep.runtime.cache import ranges

BATCHES = {0: {0: "batch"}, 1: {0: "batch"}}
SEQUENCES = {0: {0: "batch", 1: "length"}}


def sizes_note(compiled):
    return ws.explain(compiled).profiles[0].checked.sizing.note


@pytest.mark.parametrize("device", ["cpu", "triton:interpret"])
def test_a_training_step_is_compiled_once_for_all_small_batches(device):
    eager, ours = trainer(), trainer()
    step = ws.compile(ours.step, device, dynamic=BATCHES)
    for size in (8, 3, 32, 8, 17):
        x, y = batch(size)
        assert_close(step(x, y), eager.step(x, y))
    assert_close(ours.model.state_dict(), eager.model.state_dict())
    assert ws.explain(step).compilations == 1
    assert sizes_note(step) == "one piece of code serves batch 2 to 32"


def test_a_module_under_autograd_has_one_forward_and_one_backward_pass_for_each_range():
    eager = nn.TransformerEncoderLayer(16, 2, 24, dropout=0.0, batch_first=True)
    model = copy.deepcopy(eager)
    compiled = ws.compile(model, "cpu", dynamic=SEQUENCES)
    inputs = [torch.randn(*shape, 16) for shape in [(2, 5), (3, 31), (7, 2), (2, 40), (4, 64)]]
    for side in (compiled, eager):  # Each backward pass comes after forward passes of other sizes.
        sum(side(x).sin().mean() for x in inputs).backward()
    assert_close(*([x.grad for x in side.parameters()] for side in (model, eager)))
    assert ws.explain(compiled).compilations == 4


def test_random_draws_and_the_work_reported_are_those_of_the_exact_sizes():
    def noisy(x):
        heads = x.unsqueeze(1)
        attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3)
        return F.dropout(x, 0.5) + torch.randn_like(x), attended

    ranged = ws.compile(noisy, "cpu", dynamic=SEQUENCES)
    for shape in (3, 5), (2, 19):
        x, exact, results = torch.randn(*shape, 4), ws.compile(noisy, "cpu"), []
        for side in (ranged, exact):
            torch.manual_seed(0)
            results.append(side(x))
        assert_close(*results)
        assert ws.explain(ranged).flops == pytest.approx(ws.explain(exact).flops, rel=0.02)
    assert ws.explain(ranged).compilations == 1


def test_transforms_and_complex_numbers_take_the_number_of_lines_at_run_time():
    weight = torch.randn(3, 5, dtype=torch.cfloat)

    def spectral(x):
        modes = torch.fft.rfft(x, 12)[..., :3] @ weight
        return modes, modes.sum(1).exp(), torch.fft.irfft(modes, 14)

    compiled = ws.compile(spectral, "cpu", dynamic=SEQUENCES)
    for shape in (3, 5), (2, 19):
        x = torch.randn(*shape, 4) / 8
        assert_close(compiled(x), spectral(x))
    assert ws.explain(compiled).compilations == 1


def test_an_index_is_checked_against_the_real_size_and_padding_fails_no_check():
    total = torch.zeros(4)

    def pick(x, index):
        total.add_(x[index].sum(0))

    compiled = ws.compile(pick, "cpu", dynamic={0: {0: "rows"}, 1: {0: "picks"}})
    compiled(torch.ones(9, 4), torch.tensor([8, -9, 3]))
    with pytest.raises(IndexError, match="but got 5"):
        compiled(torch.ones(5, 4), torch.tensor([1, 5]))
    compiled(torch.ones(2, 4), torch.tensor([1, -2]))
    assert total.tolist() == [5] * 4 and ws.explain(compiled).compilations == 1


def test_a_size_that_keeps_coming_back_gets_code_of_its_own(monkeypatch):
    monkeypatch.setattr(ranges, "CALLS_FOR_OWN_CODE", 3)
    eager = trainer()
    step = ws.compile(trainer().step, "cpu", dynamic=BATCHES)
    for size, compilations in (8, 1), (8, 1), (5, 1), (8, 1), (8, 2), (5, 2), (8, 2), (8, 2):
        x, y = batch(size)
        assert_close(step(x, y), eager.step(x, y))
        assert step.whole.compiler.compilations == compilations
    assert "they have come back 3 times" in sizes_note(step) and ws.explain(step).captures == 1


def input_gradient(x):
    return F.conv_transpose1d(x[:, None], torch.tensor([[[torch.inf, 1.0]]]))


@pytest.mark.parametrize(
    ("function", "settings", "reason"),
    [
        (lambda x: x * 2, {"device": "tch"}, "this device has no code that takes sizes"),
        (lambda x: torch.fft.rfft(x).abs(), {}, r"fft has a named length at test_ranges.py:\d+"),
        (lambda x: (x / 2).frac().erfinv(), {}, r"XLA runs erfinv at test_ranges.py:\d+"),
        (lambda x: x * 2, {"options": ws.Options(check_nan=True)}, "check_nan"),
        (input_gradient, {"options": ws.Options(winograd=False)}, "winograd=False"),
    ],
)
def test_a_graph_that_cannot_take_sizes_is_compiled_for_each_shape(function, settings, reason):
    compiled = ws.compile(function, **{"device": "cpu"} | settings, dynamic={0: {1: "length"}})
    for length in (4, 6):
        x = torch.rand(2, length) + 1
        assert_close(compiled(x), function(x))
    assert ws.explain(compiled).compilations == 2
    assert re.search(f"compiled for these sizes alone, since .*{reason}", sizes_note(compiled))


def test_large_tensors_get_narrow_ranges():
    def total(x):
        return (x[:, None] * torch.arange(1 << 18)).amax(1)

    compiled = ws.compile(total, "cpu", dynamic={0: {0: "batch"}})
    for size, served in (5, "5 to 8"), (130, "129 to 192"):
        assert_close(compiled(x := torch.arange(size).float()), x * ((1 << 18) - 1))
        assert sizes_note(compiled).endswith(f"batch {served}")


@pytest.mark.parametrize("device", ["cpu", "triton:interpret"])
def test_a_report_names_the_range_and_times_the_code(device, tmp_path):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x).flip(2)

    compiled = ws.compile(attend, device, dynamic={0: {2: "length"}})
    compiled(torch.randn(1, 2, 5, 4))
    report = ws.explain(compiled)
    assert "\nsizes: one piece of code serves length 2 to 32\n" in str(report)
    assert report.time_by_line and report.code and report.passes
    report.save_html(tmp_path / "report.html")
