import pytest
import torch

import wholestep as ws


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ws.compile(torch.ones(2)), "Give a function or an nn.Module, without calling it"),
        (lambda: ws.compile("cpu"), "write device='cpu'"),
        (lambda: ws.compile(torch.sin, options={"max_nodes": 3}), r"ws\.Options"),
        (lambda: ws.trace(torch.sin, torch.ones(2), options=3), r"ws\.Options"),
        (lambda: ws.compile(torch.sin, fullgraph=True), r"no fullgraph=\. .* torch\.compile"),
        (lambda: ws.trace(torch.sin, input=torch.ones(2)), r"kwargs=\{'input': "),
        (lambda: ws.Options(max_nodes=0), "positive integer"),
        (lambda: ws.Spec(3, torch.float32), r"Spec\(\(8, 3\)"),
        (lambda: ws.explain(torch.sin), "takes what ws.compile returned"),
    ],
)
def test_a_misused_entry_point_says_what_to_write(call, message):
    with pytest.raises(ws.errors.WholestepError, match=message):
        call()


def test_explain_gives_the_cause_of_each_capture():
    double = ws.compile(lambda x: x * 2, device="ndarray")
    for size in (2, 3, 2):
        double(torch.ones(size))
    assert str(ws.explain(double)).splitlines()[:6] == [
        "device: ndarray",
        "captures: 2",
        "  1. the first call",
        "  2. the shape of argument 0 changed from (2,) to (3,)",
        "compilations: 2",
        "fallbacks: none",
    ]
