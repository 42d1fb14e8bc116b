"""What programs commonly do with a size that changes costs no capture for each value."""

import copy
import functools
import operator
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import wholestep as ws
from support import assert_close, compile_whole

TABLE = torch.linspace(-1, 1, 80).view(20, 4)
ROWS = [(torch.linspace(-2, 3, 4 * n).view(n, 4).sin(),) for n in (5, 7, 6, 9, 11)]


def captures_for(make, calls):
    """`make` gives a step with state of its own, once for each side."""
    eager, compiled = make(), compile_whole(make(), "cpu")
    for arguments in calls:
        assert_close(compiled(*arguments), eager(*arguments))
    return ws.explain(compiled).captures


def frozen(layer):
    return layer.requires_grad_(False)


USES = {
    "int and float": lambda x: x[: int(len(x) * 0.75)] * float(len(x)),
    "a shift by it": lambda x: x * (1 << len(x)) + (4096 >> len(x)),
    "an index into an outer tensor": lambda x: x + TABLE[len(x) - 1] + TABLE[-len(x), 2],
    "max_pool1d": lambda x: F.max_pool1d(x.T[None], 3, 2, 1, ceil_mode=True),
    "fill_diagonal_": lambda x: (x @ x.T).fill_diagonal_(0),
    "einsum of three": lambda x: torch.einsum("ia,ja,jb->ib", x, x, x),
    "LSTMCell": frozen(nn.LSTMCell(4, 3)),
    "GRUCell": frozen(nn.GRUCell(4, 3, bias=False)),
    "RNNCell": frozen(nn.RNNCell(4, 3, nonlinearity="relu")),
}


@pytest.mark.parametrize("use", USES)
def test_a_size_stays_named_through(use):
    assert captures_for(lambda: USES[use], ROWS) == 2


def test_a_meter_that_weighs_by_the_batch_and_keeps_its_shape():
    def make():
        meter = SimpleNamespace(total=0.0, count=0, shape=torch.Size([1]))

        def step(x):
            meter.total += x.mean().item() * len(x)
            meter.count += len(x)
            meter.shape = x.shape
            return meter.total / meter.count, tuple(meter.shape)

        return step

    assert captures_for(make, ROWS) == 2


def test_data_divided_by_a_size_of_zero_raises():
    compiled = ws.compile(lambda x: x.sum().item() / (len(x) - 9), "cpu")
    for (x,) in ROWS[:3]:
        assert compiled(x) == pytest.approx(x.sum().item() / (len(x) - 9), rel=1e-4)
    assert ws.explain(compiled).captures == 2
    with pytest.raises(ZeroDivisionError), pytest.warns(ws.errors.WholestepWarning):
        compiled(*ROWS[3])


def test_equal_small_sizes_are_one_object():
    captures_for(lambda: lambda x: x * (len(x) is (x + 1).shape[0]), ROWS[:3])


def test_a_position_among_the_arguments_is_named():
    def make():
        cache = torch.zeros(32, 4)

        def step(x, start):
            cache[start : start + len(x)] = x
            return (x @ cache[: start + len(x)].T).softmax(-1)

        return step

    calls = [(TABLE[:4], 0), *((TABLE[n : n + 1].clone(), n) for n in range(4, 20))]
    assert captures_for(make, calls) == 3


def test_a_counter_that_only_indexes_is_looked_up_and_not_named():
    compiled = compile_whole(lambda n: TABLE[n] * 2, "cpu")
    for n in range(2, 12):
        assert_close(compiled(n), TABLE[n] * 2)
    assert ws.explain(compiled).captures == len(compiled.variants.callers) == 4


def test_sizes_in_places_with_one_label_are_told_apart():
    def growing(rows):
        kept = [TABLE[:2].clone()]

        def step():
            kept[0] = torch.cat([kept[0], TABLE[:rows]])
            return kept[0].softmax(0)

        return step

    def make():
        first, second = growing(1), growing(2)
        return lambda size: (first(), second(), TABLE[: size[0], : size[1]] * 2)

    assert captures_for(make, [((n + 2, 2 + n % 3),) for n in range(9)]) <= 4


@pytest.mark.parametrize(
    "construct",
    [
        lambda x, y: scan(lambda kept, row: (y * row + kept, kept.sum()), x, TABLE[:3]),
        lambda x, y: torch.cond(x.sum() > 0, lambda: x * 2, lambda: y * 3),
        lambda x, y: torch.while_loop(
            lambda i, _: i < 3, lambda i, kept: (i + 1, y + kept), (torch.tensor(0), x)
        ),
    ],
    ids=["scan", "cond", "while_loop"],
)
def test_control_flow_takes_equal_sizes_with_different_names(construct):
    compiled = compile_whole(lambda x, y: construct(x, y) if len(x) == len(y) else x * 2, "cpu")
    with torch.compiler.set_stance("force_eager"):
        for a, b in (4, 4), (5, 7), (6, 6), (7, 7), (9, 9):
            x, y = TABLE[:a].clone(), TABLE[:b].cos()
            assert_close(compiled(x, y), compiled.captured_function()(x, y))
    assert ws.explain(compiled).captures == 3


def test_the_batch_of_a_packed_sequence_is_named():
    layer = frozen(nn.GRU(4, 3))

    def step(x, lengths):
        output, last = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return pad_packed_sequence(output, total_length=len(x))[0], last

    calls = [(torch.randn(n + 1, n, 4), torch.randint(1, n + 2, (n,))) for n in (2, 3, 5, 4, 6)]
    assert captures_for(lambda: step, calls) == 2


def test_a_window_on_a_growing_tensor_is_captured_once():
    windows = [(torch.randn(2, n)[:, -4:], torch.randn(1, n)[:, -1:]) for n in range(5, 12)]
    assert captures_for(lambda: torch.mul, windows) == 1


QUESTIONS = {
    "method": lambda x: x.stride(0),
    "function": functools.partial(torch.Tensor.stride, dim=0),
    "methodcaller": operator.methodcaller("stride", 0),
    "op": lambda x: torch.ops.aten.sym_stride.int(x, 0),
    "offset of a row": lambda x: torch.Tensor.storage_offset(x[1]),
}


@pytest.mark.parametrize("question", QUESTIONS)
@pytest.mark.parametrize("start", [-4, 1])
def test_a_step_that_reads_a_stride_gets_the_real_one(start, question):
    windows, ask = [(torch.randn(2, n)[:, start:],) for n in range(5, 9)], QUESTIONS[question]
    assert captures_for(lambda: lambda x: x * ask(x), windows) == len(windows)


def test_an_empty_batch_leaves_a_cumulative_average_alone():
    eager = frozen(nn.BatchNorm1d(4, momentum=None))
    compiled = compile_whole(copy.deepcopy(eager), "cpu")
    for rows in (3, 0, 5):
        assert_close(compiled(x := TABLE[:rows].clone()), eager(x))
        assert_close(compiled.state_dict(), eager.state_dict())


def test_no_integers_may_be_divided_by_zero():
    def step(x):
        return x // 0, x % 0, torch.triu_indices(len(x), len(x))

    assert captures_for(lambda: step, [(torch.zeros(0, dtype=torch.int64),)]) == 1


def test_a_size_at_which_eager_raises_too_is_no_split():
    compiled = ws.compile(lambda x: x[5] * 2, "cpu")
    compiled(*ROWS[1])
    with pytest.raises(IndexError):
        compiled(*ROWS[0])
    assert ws.explain(compiled).splits == []
