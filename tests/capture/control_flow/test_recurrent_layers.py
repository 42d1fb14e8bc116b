"""`nn.LSTM`, `nn.GRU` and `nn.RNN` as loops. Eager is the oracle."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import wholestep as ws
from support import assert_close, compile_whole

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
LAYERS = {
    "lstm": partial(nn.LSTM, 3, 4, num_layers=2, bidirectional=True),
    "projection": partial(nn.LSTM, 3, 4, proj_size=2, bias=False),
    "gru": partial(nn.GRU, 3, 4, bidirectional=True),
    "relu": partial(nn.RNN, 3, 4, nonlinearity="relu"),
}
CLOSE = {"rtol": 1e-5, "atol": 1e-5}


def with_gradients(layer, forward=None):
    def step(*args):
        results = [y for y in tree_leaves((forward or layer)(*args)) if y is not None]
        loss = sum(y.float().sin().sum() for y in results)
        return [y.detach() for y in results], torch.autograd.grad(loss, [*layer.parameters()])

    return step


def loops_in(graph):
    return sum(node.op == "loop" for node in graph.ir.nodes)


def assert_in_own_kernels(compiled):
    report = ws.explain(compiled)
    assert report.pieces == 1 and "): loop" in report.code and "XLA" not in str(report)


def test_a_layer_and_its_gradient_are_loops_on_every_device(device):
    step, x = with_gradients(LAYERS["gru"]()), torch.randn(3, 2, 3)
    graph = ws.trace(step, x)
    assert loops_in(graph) == 4
    assert_close(ws.compile(graph, device)(x), step(x), **CLOSE)


def test_neither_the_graph_nor_the_code_grows_with_the_length():
    step = with_gradients(nn.LSTM(3, 4))
    short, long = (ws.trace(step, torch.ones(n, 2, 3)).ir for n in (10, 2000))
    assert len(str(short).splitlines()) == len(str(long).splitlines())
    for loop in (node for node in long.nodes if node.op == "loop"):
        # The inputs' product comes before the loop, and the weights' gradients after it.
        assert sum(x.op == "dot" for x in loop.attrs["body"].nodes) == 1


def test_without_gradients_only_the_output_is_stacked():
    graph = ws.trace(nn.LSTM(3, 4).requires_grad_(False), torch.ones(5, 2, 3)).ir
    (loop,) = (node for node in graph.nodes if node.op == "loop")
    assert [x.shape for x in loop.parts] == [(2, 4), (2, 4), (5, 2, 4)]


@pytest.mark.parametrize("name", ["projection", "gru"])
def test_one_piece_of_code_serves_any_length_and_batch(name):
    step = with_gradients(LAYERS[name]())
    compiled = compile_whole(step, "cpu", dynamic={0: {0: "length", 1: "batch"}})
    for shape in (5, 3), (2, 2), (32, 7), (9, 32):
        x = torch.randn(*shape, 3)
        assert_close(compiled(x), step(x), rtol=1e-5, atol=1e-4)
    assert (ws.explain(compiled).captures, ws.explain(compiled).compilations) == (1, 1)
    assert_in_own_kernels(compiled)


@pytest.mark.filterwarnings("ignore:.*is rebuilt from its IR")
def test_a_file_serves_its_named_length(device, tmp_path):
    layer = nn.LSTM(3, 4, batch_first=True).requires_grad_(False)
    ws.save(ws.trace(layer, torch.ones(2, 5, 3), dynamic={0: {1: "length"}}), tmp_path / "f.wstep")
    program = ws.load(tmp_path / "f.wstep", device)
    for x in torch.randn(2, 3, 3), torch.randn(2, 1, 3):
        assert_close(program(x), layer(x), **CLOSE)


def test_weights_wider_than_a_panel_are_packed_once_and_shared_among_threads():
    layer = nn.LSTM(8, 72)
    step, x = with_gradients(layer), torch.randn(3, 20, 8)
    compiled = compile_whole(step, "cpu")
    for _ in range(2):
        assert_close(compiled(x), step(x), rtol=1e-5, atol=1e-4)
        layer.weight_hh_l0.data.mul_(2)
    assert_in_own_kernels(compiled)


def test_dropout_between_layers_has_one_mask_in_both_directions():
    layer = nn.RNN(8, 8, 2, nonlinearity="relu", bias=False, dropout=0.5)
    for name, weight in layer.named_parameters():
        weight.data.copy_(torch.eye(8) * ("_ih_" in name))

    def step(x):
        y = layer(x)[0]
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    y, grad = compile_whole(step, "ndarray")(torch.ones(4, 2, 8, requires_grad=True))
    assert_close(y, grad)
    assert set(y.flatten().tolist()) == {0, 2}


def gradient_penalty(layer, x):
    x = x.clone().requires_grad_()
    (grad,) = torch.autograd.grad(layer(x, layer(x)[1])[0].sum(), x, create_graph=True)
    return grad.square()


def under_torch_func(layer, x):
    return torch.func.grad(lambda x: layer(x)[0].sum())(x)


def in_a_branch(layer, x):
    functions = (lambda x: layer(x)[0]), (lambda x: layer(-x)[0])
    return (
        torch.cond(x[0, 0, 0] > 0, *functions, (x,))
        if torch.compiler.is_compiling()
        else (functions[int(x[0, 0, 0] <= 0)](x))
    )


USES = {
    "second derivative": gradient_penalty,
    "torch.func": under_torch_func,
    "checkpointed": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "unbatched": lambda layer, x: layer(x[:, 0]),
    "one step": lambda layer, x: layer(x[:1]),
    "chained": lambda layer, x: layer(x, layer(x.flip(0))[1]),
    "inference mode": lambda layer, x: (layer(x), torch.inference_mode()(layer)(x)),
    "in a branch": in_a_branch,
}


@pytest.mark.parametrize("use", USES)
def test_other_uses_of_a_layer(use):
    layer, x = nn.GRU(3, 4), torch.randn(3, 2, 3)
    step = with_gradients(layer, partial(USES[use], layer))
    assert_close(compile_whole(step, "ndarray")(x), step(x), **CLOSE)


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_gives_eagers_types(name, monkeypatch):
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():  # Eager's LSTM would raise, as on AVX2.
        monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    layer, x = LAYERS[name](), torch.randn(3, 2, 3)
    step = with_gradients(layer, torch.autocast("cpu")(layer))
    assert_close(compile_whole(step, "ndarray")(x), step(x), rtol=0.05, atol=0.05)


def test_a_weight_that_changes_before_the_backward_pass_raises_as_in_eager():
    layer = nn.GRU(3, 4)

    def step(x):
        loss = layer(x)[0].sum()
        layer.weight_hh_l0.detach().mul_(2)
        loss.backward()

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        ws.trace(step, torch.ones(3, 2, 3))


def through_packing(layer, x, lengths, total_length=None, is_sorted=False):
    packed = pack_padded_sequence(x, lengths, True, is_sorted)
    output, state = layer(packed)
    return pad_packed_sequence(output, True, -1.0, total_length), state


@pytest.mark.parametrize(("name", "device"), [("lstm", "cpu"), *((x, "ndarray") for x in LAYERS)])
def test_one_graph_serves_any_lengths_of_a_packed_batch(name, device):
    layer = LAYERS[name]()
    step = with_gradients(layer, partial(through_packing, layer, total_length=6))
    compiled = compile_whole(step, device)
    for lengths in torch.tensor([[2, 5, 3], [1, 1, 4]]):
        x = torch.randn(3, 5, 3)
        x[torch.arange(5) >= lengths[:, None]] = torch.nan
        assert_close(compiled(x, lengths), step(x, lengths), **CLOSE)
    assert ws.explain(compiled).captures == 1


def test_the_longest_length_is_a_branch_unless_total_length_gives_it():
    forward, x = partial(through_packing, nn.GRU(3, 4).requires_grad_(False)), torch.randn(2, 5, 3)
    compiled = ws.compile(forward, "ndarray")
    for lengths in torch.tensor([[5, 2], [1, 5], [3, 2], [2, 3], [5, 5]]):
        assert_close(compiled(x, lengths), forward(x, lengths), **CLOSE)
        assert ws.explain(compiled).pieces == 1
    assert ws.explain(compiled).captures == 2
    with pytest.raises(ws.errors.DataDependentShapeError, match="total_length"):
        ws.trace(forward, x, lengths)


def test_lengths_in_a_list_give_rows_of_a_known_shape():
    layer, x = LAYERS["gru"](), torch.randn(5, 3, 3)
    step = with_gradients(layer, lambda x: layer(pack_padded_sequence(x, [4, 2, 2])))
    assert_close(compile_whole(step, "ndarray")(x), step(x), **CLOSE)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_packed_sequence_as_an_argument(is_sorted):
    layer = LAYERS["lstm"]()
    step = with_gradients(layer, lambda x: (y := layer(x), pad_packed_sequence(y[0])))
    compiled = ws.compile(step, "ndarray")
    for lengths in (4, 3, 1), (4, 2, 2):
        lengths = lengths if is_sorted else lengths[::-1]
        x = pack_sequence([torch.randn(n, 3) for n in lengths], is_sorted)
        assert_close(compiled(x), step(x), **CLOSE)
    assert (ws.explain(compiled).captures, ws.explain(compiled).pieces) == (1, 1)


@pytest.mark.parametrize(
    ("lengths", "message"), [([2, 0], "from 1"), ([2, 3], "sorted"), ([5, 1], "total_length")]
)
def test_bad_lengths_raise(lengths, message):
    forward = partial(through_packing, nn.RNN(3, 4), total_length=4, is_sorted=True)
    with pytest.raises(ws.errors.CheckFailedError, match=message):
        compile_whole(torch.no_grad()(forward), "ndarray")(
            torch.ones(2, 5, 3), torch.tensor(lengths)
        )


def test_triton_issues_the_kernels_of_one_trip_again_for_each_row():
    step = with_gradients(nn.LSTM(3, 3))  # Its rows are not multiples of 16 bytes.
    compiled = compile_whole(step, "triton:interpret", dynamic={0: {0: "length"}})
    for x in torch.randn(3, 1, 3), torch.randn(2, 1, 3):
        assert_close(compiled(x), step(x), **CLOSE)
    assert ws.explain(compiled).compilations == 1
    assert ws.explain(compiled).code.count("loop over") == 2


@pytest.mark.parametrize("dynamic", [None, {0: {0: "length"}}])
def test_a_compiled_layer_under_eagers_autograd(dynamic):
    layer = nn.GRU(3, 4)
    compiled = compile_whole(layer, "cpu", dynamic=dynamic)
    for x in torch.randn(3, 2, 3), torch.randn(5 if dynamic else 3, 2, 3):
        assert_close(with_gradients(layer, compiled)(x), with_gradients(layer)(x), **CLOSE)
    assert_in_own_kernels(compiled)


def test_the_layers_settings_and_weights_are_guarded():
    layer, x = nn.RNN(3, 3, 2, dropout=1.0).requires_grad_(False), torch.randn(2, 2, 3)
    compiled = compile_whole(layer, "ndarray")
    new = nn.Parameter(torch.randn(3, 3), False)
    changes = [("training", True), ("training", False), ("batch_first", True)]
    for name, value in [*changes, ("weight_hh_l0", new)]:
        setattr(layer, name, value)
        assert_close(compiled(x), layer(x), **CLOSE)
