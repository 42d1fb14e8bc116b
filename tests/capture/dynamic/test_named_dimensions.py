"""One capture at many sizes, against eager."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, trainer
from wholestep.capture.recording import recorder
from wholestep.errors import CaptureError, GuardError, InvalidGraphError, WholestepWarning
from wholestep.ir.graph import Graph

BOTH = {0: {0: "batch", 1: "length"}}
BATCHES = {0: {0: "batch"}, 1: {0: "batch"}}
SIZES = [(3, 5), (1, 1), (1, 4), (2, 1), (4, 4), (7, 9)]


def sequences(count, length):
    return torch.randn(count, length, 4)


def traced(function, *args, dynamic=BOTH, **kwargs):
    return ws.compile(ws.trace(function, *args, dynamic=dynamic, kwargs=kwargs), "ndarray")


def shifted_write(x):
    y = x.clone()
    y[:, 1:] += x[:, :-1]
    y[-1, :, 0] = 5
    y[..., x.shape[1] // 2, 1:] = 7
    return y


def write_through_contiguous(x):
    """Where a size is 1, `contiguous` does not copy, and the write shows in `y`."""
    y = x * 1
    y.transpose(0, 1).contiguous().add_(1)
    return y


def padded_to_a_multiple(x):
    return F.pad(x, (0, 0, 0, -x.shape[1] % 4)).view(len(x), -1, 4, 4).sum(2)


def with_gradient(x):
    x = x.detach().requires_grad_()
    loss = (x[:, -1:] * x.transpose(0, 1).mean(0)[:, None]).softmax(1).square().mean()
    return torch.autograd.grad(loss, x)


def resampled_gradient(x):
    x = x.detach().requires_grad_()
    modes = ("nearest", "bilinear", "bicubic")
    loss = sum(F.interpolate(x[:, None], scale_factor=2, mode=m).sin().mean() for m in modes)
    return torch.autograd.grad(loss, x)


CARRIED = {
    "divisor": lambda x: x.sum(0) / x.shape[0] + x.sum(0) / len(x) + x.mean(),
    "floats": lambda x: x * x.numel() ** -0.5 + math.sqrt(x.size(1)) + math.log(x.size(0), 2),
    "rounding": lambda x: x[:, : math.ceil(x.shape[1] * 0.3)] * max(x.shape[0], 3),
    "with_item": lambda x: x * (x.shape[0] * x.sum().item() - x.shape[1]),
    "returned": lambda x: (x.shape, x.shape[0] * 2, x.shape[1] / 2),
    "as_tensor": lambda x: torch.tensor(x.shape[0]) + torch.tensor([x.shape[1], 1]),
    "isinstance": lambda x: x * isinstance(x.shape[0], int),
    "view": lambda x: x.view(-1, 4).t().contiguous().view(2, -1),
    "reshape": lambda x: x.transpose(0, 1).reshape(-1, 2),
    "slices": lambda x: (x[:, -1], x[:, 1:] * 2, x[:, :3] + 1, x[:, ::2] * 1, x[:, -2:] * 1),
    "index": lambda x: x[:, x.shape[1] - 1] + x.narrow(1, x.shape[1] // 2, 1).sum(1),
    "mixed_index": lambda x: x[None, torch.tensor([0, 0]), x.shape[1] // 2, 1:],
    "arange": lambda x: x + torch.arange(x.shape[1])[:, None] + torch.arange(len(x), 0, -1).sum(),
    "mask": lambda x: (x @ x.mT).masked_fill(torch.ones(x.size(1), x.size(1)).triu(1) > 0, -9),
    "cat": lambda x: torch.cat([x, x[:, :1], x], 1).chunk(2, 2),
    "squeeze": lambda x: x.squeeze() * 1,
    "branch_on_one": lambda x: x * 2 if x.shape[0] == 1 else x - 1 if x.shape[1] > 1 else x,
    "broadcast": lambda x: x[:, :1] * x[:1] + x.sum(1, keepdim=True).expand_as(x),
    "variance": lambda x: x.var(1, correction=0) + x.flatten(0, 1).cumsum(0)[-1],
    "resampling": lambda x: (
        F.interpolate(x.mT, scale_factor=1.5, mode="linear"),
        F.interpolate(x[:, None], size=(x.shape[0], 3)),
        F.adaptive_avg_pool1d(x.mT, 3),
        F.adaptive_max_pool1d(x.mT, 2),
    ),
    "write": shifted_write,
    "alias": write_through_contiguous,
    "pad": padded_to_a_multiple,
    "gradient": with_gradient,
    "resampled_gradient": resampled_gradient,
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.mean(1), lambda x: x[:, 0] * 2, (x,)),
}


@pytest.mark.parametrize("name", CARRIED)
def test_one_trace_serves_every_size(name):
    function = CARRIED[name]
    program = traced(function, sequences(*SIZES[0]))
    for size in SIZES:
        x = sequences(*size)
        assert_close(program(x), function(x))


def test_the_last_step_of_a_fixed_batch_leaves_the_length_named():
    def step(x):
        return x[:, -1] * x[:, 0].amax(1, keepdim=True), x[:, -1].T + x[:, 0].T

    compiled = traced(step, sequences(3, 5), dynamic={0: {1: "length"}})
    for length in (5, 2, 9):
        actual, expected = compiled(x := sequences(3, length)), step(x)
        assert_close(actual, expected, check_stride=True)


def test_an_example_of_size_one_serves_the_others_too():
    function = CARRIED["branch_on_one"]
    program = traced(function, ws.Spec((1, 1, 4)))
    for x in (sequences(*size) for size in SIZES):
        assert_close(program(x), function(x))


TABLE = torch.randn(8, 4)


@pytest.mark.parametrize(
    ("function", "served", "refused", "assumed"),
    [
        (lambda x: x * 2 if x.shape[1] > 4 else x, 9, 4, "length >= 5"),
        (lambda x: x + TABLE[: x.shape[1]], 8, 9, "length <= 8"),
        (lambda x: x[:, 3] * 1, 4, 3, "length >= 4"),
        (lambda x: x.view(3, -1, 2, 4) * 1, 10, 7, "length%2 == 0"),
        (lambda x: x[:, ::2] + x[:, 1::2], 10, 7, "length"),
        (lambda x: x * int(x.shape[1] / 4), 7, 8, r"trunc\(length/4\) == 1"),
    ],
)
def test_a_size_outside_what_python_decided_is_refused_by_name(function, served, refused, assumed):
    program = traced(function, sequences(3, 6), dynamic={0: {1: "length"}})
    x = sequences(3, served)
    assert_close(program(x), function(x))
    pattern = f"dimension 'length' is {refused}, but capture assumed .*{assumed}.* at test_named"
    with pytest.raises(GuardError, match=pattern):
        program(sequences(3, refused))


def exact_int_only(x):
    return x * (x.shape[0]).to_bytes(1, "big")[0]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[i] for i in range(x.shape[0])),
        lambda x: torch.stack([row * 2 for row in x]),
        lambda x: x / float(x.shape[0]),
        lambda x: x * {3: 2.0}.get(x.shape[0], 5.0),
        lambda x: x * len(f"{x.shape[0]}"),
        lambda x: x * int(torch.ones(x.shape[0]).sum()),
        lambda x: x + TABLE[:3, None],
        exact_int_only,
    ],
)
def test_code_that_needs_the_number_fixes_that_dimension_and_says_so(function):
    with pytest.warns(WholestepWarning, match="'batch' can only be 3"):
        program = traced(function, sequences(3, 5))
    x = sequences(3, 2)
    assert_close(program(x), function(x))
    with pytest.raises(GuardError, match="'batch' is 12, but capture assumed batch == 3"):
        program(sequences(12, 5))


def test_other_changes_of_shape_are_refused():
    program = traced(
        torch.add, torch.ones(3, 4), torch.ones(3, 4), dynamic={0: {0: "n"}, 1: {0: "n"}}
    )
    for shapes, message in [
        (((2, 4), (5, 4)), "'n' is 2 in argument 'arg0' but 5 in argument 'arg1'"),
        (((0, 4), (0, 4)), "'n' is 0"),
        (((2, 5), (2, 5)), r"changed from \(2, 4\) to \(2, 5\)"),
        (((), ()), "no axis 0 for the dimension 'n'"),
    ]:
        with pytest.raises(GuardError, match=message):
            program(*map(torch.ones, shapes))


def test_two_names_that_an_op_equates_have_to_agree():
    dynamic = {0: {0: "rows"}, 1: {0: "labels"}}
    program = traced(F.cross_entropy, torch.randn(3, 4), torch.arange(3), dynamic=dynamic)
    x = torch.randn(2, 4)
    assert_close(program(x, torch.arange(2)), F.cross_entropy(x, torch.arange(2)))
    with pytest.raises(GuardError, match="'labels' is 3 and the dimension 'rows' is 2"):
        program(x, torch.arange(3))


def test_arguments_are_named_by_position_keyword_or_item():
    def function(items, scale, *, bias):
        return items["x"].sum(0) * scale.mean() + items["y"].sum() + bias.mean()

    def inputs(n, m):
        return {"x": torch.randn(n, 2), "y": torch.randn(3)}, torch.randn(2, m), torch.randn(n)

    dynamic = {0: {"x": {0: "n"}}, "scale": {-1: "m"}, "bias": {0: "n"}}
    *args, bias = inputs(2, 3)
    program = traced(function, *args, dynamic=dynamic, bias=bias)
    *args, bias = inputs(5, 1)
    assert_close(program(*args, bias=bias), function(*args, bias=bias))


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        (True, "dynamic is True"),
        ({0: "batch"}, "dynamic is"),
        ({0: {0: 5}}, "not an axis and an identifier"),
        ({1: {0: "n"}}, "argument 1, which this call does not have"),
        ({"y": {0: "n"}}, "argument 'y'"),
        ({0: {2: "n"}}, "no tensor with an axis 2"),
        ({0: {0: "n", 1: "n"}}, "'n' is 2 in argument 'x' but 3"),
        ({0: {0: "n"}, "x": {0: "m"}}, "both 'n' and 'm'"),
        ({0: {"key": {0: "n"}}}, "no item 'key'"),
    ],
)
def test_a_bad_declaration_is_refused(dynamic, message):
    with pytest.raises(CaptureError, match=message):
        ws.trace(lambda x: x + 1, torch.ones(2, 3), dynamic=dynamic)


def test_eager_errors_are_raised_as_they_are():
    with pytest.raises(RuntimeError, match="invalid for input of size 60"):
        ws.trace(lambda x: x.view(7, -1), sequences(3, 5), dynamic=BOTH)


def test_the_graph_prints_its_names_and_assumptions():
    text = str(ws.trace(lambda x: x[:, 2:].flatten(0, 1) * 2, sequences(3, 5), dynamic=BOTH))
    assert "assume length >= 3 at test_named" in text
    assert "f32[batch,length,4]" in text and "f32[batch*length-2*batch,4]" in text


def test_writes_to_an_argument_and_views_of_it_stay_live():
    def function(x):
        return x.mul_(2)[:, -1]

    program = traced(function, sequences(3, 5))
    for x in (sequences(*size) for size in SIZES):
        expected = x.clone()
        program(x).zero_(), function(expected).zero_()
        assert_close(x, expected)


def test_arguments_may_have_gaps_or_another_order():
    function = CARRIED["reshape"]
    compiled = ws.compile(function, "ndarray", dynamic=BOTH)
    for x in (sequences(3, 9)[:, :5], sequences(2, 2), sequences(4, 6).transpose(0, 1)):
        assert_close(compiled(x), function(x))
    assert ws.explain(compiled).captures == 1


def test_a_write_to_an_argument_with_gaps_is_captured_as_it_lies():
    compiled = ws.compile(lambda x: x.contiguous().add_(1), "ndarray", dynamic=BOTH)
    x = torch.zeros(3, 9)
    with pytest.warns(WholestepWarning, match="has gaps"):
        compiled(x[:, :5])
    assert not x.any()


def test_a_training_step_is_captured_once_for_all_batch_sizes(device):
    ours, theirs, runs = trainer(), trainer(), []

    def step(x, y):
        runs.append(None)
        return ours.step(x, y)

    compiled = ws.compile(step, device, dynamic=BATCHES)
    for x, y in map(batch, (8, 1, 8, 1)):
        assert_close(compiled(x, y), theirs.step(x, y).detach())
    assert_same_state(ours, theirs)
    assert (len(runs), ws.explain(compiled).captures) == (4, 1)


def test_every_case_of_a_step_shares_the_optimizer_state_that_one_creates():
    ours, theirs = trainer(), trainer()

    def step(twin, x, y):
        return twin.step(x * 2 if len(x) == 1 else x, y).detach()

    program = traced(lambda x, y: step(ours, x, y), *batch(), dynamic=BATCHES)
    for x, y in map(batch, (1, 8, 3, 1)):
        assert_close(program(x, y), step(theirs, x, y))
    assert_same_state(ours, theirs)


def test_compile_captures_again_only_for_a_size_that_python_treats_otherwise():
    function = lambda x: x * 2 if x.shape[1] > 4 else x - 1  # noqa: E731
    compiled = ws.compile(function, "ndarray", dynamic=BOTH)
    for x in (sequences(*size) for size in [*SIZES, (0, 5)]):
        assert_close(compiled(x), function(x))
    report = ws.explain(compiled)
    assert report.captures == 3
    assert "the dimension 'length' is 1" in report.causes[1]


def test_a_compiled_module_keeps_its_guards_and_its_backward_pass():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh())
    eager = copy.deepcopy(model)
    compiled = ws.compile(model, "ndarray", dynamic={0: {0: "batch"}})
    for size, training in ((3, True), (5, True), (1, False), (4, False), (2, True)):
        x = torch.randn(size, 4)
        for module in (compiled, eager):
            module.train(training)(x).square().sum().backward()
        assert_close(*([p.grad for p in m.parameters()] for m in (model, eager)), atol=1e-4, rtol=0)
    assert_close(model.state_dict(), eager.state_dict())
    assert ws.explain(compiled).captures == 2
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        compiled(torch.randn(1, 4))
    assert_close(pickle.loads(pickle.dumps(compiled))(x), eager(x))


def test_a_size_that_a_module_keeps_is_replayed():
    class Remembering(nn.Module):
        def forward(self, x):
            self.count, self.last = len(x), x * 2
            return x + 1

    module = Remembering()
    compiled = ws.compile(module, "ndarray", dynamic={0: {0: "batch"}})
    for size in (3, 5):
        compiled(torch.ones(size))
        assert type(module.count) is int and module.count == len(module.last) == size


def test_random_draws_take_the_size_of_the_call():
    program = traced(
        lambda x: F.dropout(torch.ones_like(x)) + torch.rand(len(x), 1, 1), sequences(3, 5)
    )
    result = program(sequences(20, 30))
    assert result.shape == (20, 30, 4) and 0.45 < (result >= 2).float().mean() < 0.55
    assert len((result[:, 0, 0] % 1).unique()) == 20


def test_a_graph_with_named_sizes_is_verified(monkeypatch):
    def drop_inputs(graph, *_):
        return Graph([], graph.outputs)

    monkeypatch.setattr(recorder, "rewrite", drop_inputs)
    with pytest.raises(InvalidGraphError, match="after the pass 'capture'"):
        traced(torch.exp, sequences(3, 5))
