"""One file for many shapes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws
from support import assert_close, batch, trainer
from wholestep.errors import ArtifactError, GuardError


@pytest.mark.parametrize("device", ["ndarray", "xla:cpu", "cpu"])
def test_all_batch_sizes_train_one_set_of_weights(reloaded, device):
    eager, batches = trainer(), {0: {0: "batch"}, 1: {0: "batch"}}
    program = reloaded(ws.trace(trainer().step, *batch(), dynamic=batches), device)
    for size in (8, 1, 8, 1):
        x, y = batch(size)
        assert_close(program(x, y), eager.step(x, y))
    assert program.compiler.compilations == {"ndarray": 2, "xla:cpu": 1, "cpu": 0}[device]
    later = reloaded(program, device)
    assert_close(later(x, y), eager.step(x, y))
    assert_close(later.state_dict(), eager.model.state_dict())
    assert later.compiler.compilations == (1 if device == "ndarray" else 0)


def test_sizes_views_and_a_branch_on_length_1_follow_the_call(reloaded):
    table, positions = nn.Embedding(9, 4), torch.randn(6, 4)

    def f(ids):
        x = table(ids) + positions[: ids.shape[1]]
        if ids.shape[1] > 1:
            x = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return x.transpose(0, 1), x[:, -1], x.sum() / len(ids), ids.shape[1] * 2

    graph = ws.trace(f, torch.randint(9, (2, 3)), dynamic={0: {0: "batch", 1: "length"}})
    program = reloaded(reloaded(graph))
    for shape in [(2, 3), (1, 1), (5, 1), (1, 6), (3, 2)]:
        ids = torch.randint(9, shape)
        assert_close(program(ids), f(ids))
    assert "tensor<4x5xi64>" in program.stablehlo(batch=4, length=5)
    for shape, message in [((1, 7), "'length' is 7.*length <= 6"), ((0, 2), "'batch' is 0")]:
        with pytest.raises(GuardError, match=message):
            program(np.zeros(shape, int))


def test_other_axes_stay_fixed_and_a_shared_name_is_one_size(reloaded):
    batches = {0: {0: "batch"}, 1: {0: "batch"}}
    program = reloaded(ws.trace(trainer().step, *batch(), dynamic=batches))
    x, y = batch(3)
    with pytest.raises(GuardError, match=r"argument x changed from \(batch, 40\) to \(3, 39\)"):
        program(x[:, 1:], y)
    with pytest.raises(GuardError, match=r"'batch' is 3 in .*x.* but 2 in .*y"):
        program(x, y[1:])
    with pytest.raises(GuardError, match=r"to \(40,\). Pass that number of axes. x\[None\]"):
        program(x[0], y)
    with pytest.raises(GuardError, match=r"as keywords: program\(\*\*inputs\)"):
        program(x, y, {"x": x})


def test_a_module_may_note_and_return_the_shape_of_its_input(reloaded):
    class Noting(nn.Module):
        def forward(self, x):
            self.last_shape = x.shape
            return x + 1, x.shape

    program = reloaded(ws.trace(Noting(), torch.ones(2, 3), dynamic={0: {0: "n"}}))
    assert_close(program(torch.ones(4, 3)), (torch.full((4, 3), 2.0), (4, 3)))


def encoder():
    table, positions, layer = nn.Embedding(9, 4), torch.randn(100, 4), nn.Linear(4, 3)

    @torch.no_grad()
    def encode(ids):
        x = layer(table(ids) + positions[: ids.shape[1]])
        return x.softmax(1), (x[:, 3:] * 2).sum(1)

    return encode, ws.trace(encode, torch.randint(9, (2, 5)), dynamic={0: {0: "b", 1: "length"}})


def test_no_size_in_the_stated_range_is_compiled_and_one_outside_it_is(tmp_path):
    encode, graph = encoder()
    ws.save(graph, tmp_path / "first.wstep", sizes={"b": (2, 3), "length": (4, 70)})
    ws.save(ws.load(tmp_path / "first.wstep"), tmp_path / "again.wstep")
    program = ws.load(tmp_path / "again.wstep")
    for length in range(4, 71):
        ids = torch.randint(9, (2 + length % 2, length))
        assert_close(program(ids), encode(ids))
    assert program.compiler.compilations == 0
    assert "serves b 2 to 3 and length 65 to 70" in str(ws.explain(program))
    ids = torch.randint(9, (2, 71))
    assert_close(program(ids), encode(ids))
    assert program.compiler.compilations == 1
    with pytest.raises(GuardError, match=r"'length' is 101.*length <= 100"):
        program(np.zeros((2, 101), int))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((1, 8), "Give each dimension's least and greatest"),
        ({"length": 8}, "the range of 'length' is 8"),
        ({"length": (0, 8)}, r"the range of 'length' is \(0, 8\)"),
        ({"n": (1, 8)}, "'n' is not a named dimension. The program has 'b', 'length'"),
        ({"length": (4, 200)}, "capture assumed that it is at most 100"),
    ],
)
def test_a_range_that_cannot_be_served_is_refused_and_no_file_is_written(tmp_path, sizes, message):
    with pytest.raises(ArtifactError, match=message):
        ws.save(encoder()[1], tmp_path / "file.wstep", sizes=sizes)
    assert not [*tmp_path.iterdir()]


def test_a_graph_that_needs_code_for_each_size_has_no_range(tmp_path):
    def f(x):
        return F.adaptive_avg_pool1d(x, 3)

    graph, path = ws.trace(f, torch.ones(2, 7), dynamic={0: {1: "n"}}), tmp_path / "file.wstep"
    with pytest.raises(ArtifactError, match=r"serve n 5 to 64.*resamples an axis of a named size"):
        ws.save(graph, path, sizes={"n": (5, 64)})
    ws.save(graph, path)
    program, x = ws.load(path), torch.randn(2, 11)
    assert_close(program(x), f(x))
    assert program.compiler.compilations == 1
    ws.save(graph, path, sizes={"n": (10, 11)})  # So few sizes can each have code of their own.
    program = ws.load(path)
    assert_close(program(x), f(x))
    assert program.compiler.compilations == 0
