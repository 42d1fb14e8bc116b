"""A size that is seen to change becomes a named dimension."""

import pickle
import re
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, batch, compile_whole, trainer


def captures_after(function, shapes, **settings):
    compiled = compile_whole(function, "cpu", **settings)
    for shape in shapes:
        arguments = [torch.randn(x) for x in (shape if isinstance(shape, list) else [shape])]
        found, expected = compiled(*arguments), function(*arguments)
        assert_close(found, expected)
        assert found.stride() == expected.stride()
    return ws.explain(compiled)


def doubled(x):
    return x * 2 + len(x)


def test_a_training_step_is_captured_twice_for_any_number_of_batch_sizes():
    eager, ours = trainer(), trainer()
    step = compile_whole(ours.step, "cpu")
    for size in (8, 8, 5, 17, 8, 3, 30, 5):
        x, y = batch(size)
        assert_close(step(x, y), eager.step(x, y))
        assert_close(*([p.grad for p in side.model.parameters()] for side in (ours, eager)))
    assert_close(ours.model.state_dict(), eager.model.state_dict())
    report = ws.explain(step)
    assert (report.captures, report.compilations) == (2, 2)
    assert report.profiles[0].checked.sizing.note == "one piece of code serves x.shape[0] 2 to 32"


def test_only_the_axes_that_change_are_named_each_when_it_does():
    report = captures_after(doubled, [(2, 3), (4, 3), (5, 3), (5, 6), (7, 2), (9, 9)])
    assert report.captures == 3 and "f32[x.shape[0],x.shape[1]]" in report.ir


def test_sizes_that_were_equal_by_chance_get_names_of_their_own():
    shapes = [[(2,), (2,)], [(3,), (3,)], [(4,), (4,)], [(4,), (5,)], [(7,), (2,)]]
    assert captures_after(lambda x, y: x[:, None] * y, shapes).captures == 3


def test_sizes_of_one_and_zero_are_served_too():
    def squeezed(x):
        return x.squeeze().sum(-1)

    report = captures_after(squeezed, [(1, 3), (4, 3), (0, 3), (1, 3), (5, 3), (6, 3)])
    assert report.captures == 3


def test_dynamic_false_captures_each_shape_and_is_pickled():
    assert captures_after(doubled, [(2,), (3,), (4,)], dynamic=False).captures == 3
    copy = pickle.loads(pickle.dumps(ws.compile(nn.ReLU(), dynamic=False)))
    for size in (2, 3, 4):
        copy(torch.ones(size))
    assert ws.explain(copy).captures == 3


@pytest.mark.parametrize(
    ("function", "obstacle"),
    [
        (lambda x: sum(x[i] for i in range(len(x))), r"capture assumed x.shape\[0\] == 4"),
        (lambda x: x * x.shape[0].to_bytes(1, "big")[0], "a named size raised"),
    ],
)
def test_a_size_that_capture_cannot_carry_stays_fixed_with_no_warning(function, obstacle):
    report = captures_after(function, [(2, 4), (3, 4), (3, 4), (4, 4), (5, 4)])
    assert report.captures == 4 and "shape[0]" not in report.ir
    assert re.search(obstacle, report.causes[-1])


def test_an_error_of_the_step_leaves_the_size_free():
    weight = torch.randn(4, 2)
    compiled = compile_whole(lambda x: x @ weight, "cpu")
    compiled(torch.ones(2, 4))
    with pytest.raises(RuntimeError):
        compiled(torch.ones(3, 5))
    for size in (5, 6, 7):
        assert_close(compiled(x := torch.randn(size, 4)), x @ weight)
    assert ws.explain(compiled).captures == 2


def test_results_keep_eagers_strides_and_arguments_may_have_gaps():
    compiled = compile_whole(doubled, "cpu")
    wide = torch.randn(3, 20)
    inputs = [torch.randn(3, 2), torch.randn(3, 4), torch.randn(5, 3).T, torch.randn(6, 3).T]
    for x in (*inputs, wide[:, :7], wide[:, :8], wide[:, 2:11]):
        assert_close(found := compiled(x), doubled(x))
        assert found.stride() == doubled(x).stride()
    assert ws.explain(compiled).captures == 4


def test_each_calls_effects_happen_once_with_its_own_size():
    seen, totals = [], {"rows": 0}

    def noting(x):
        seen.append(len(x))
        totals["rows"] += x.shape[0]
        return x / totals["rows"]

    compiled, sizes = ws.compile(noting, "cpu"), [2, 3, 4, 3, 9, 2]
    for size in sizes:
        assert_close(compiled(torch.ones(size)), torch.ones(size) / totals["rows"])
    assert seen == sizes and {*map(type, seen)} == {int} and totals == {"rows": sum(sizes)}
    assert ws.explain(compiled).pieces == 1


def test_a_piece_whose_size_comes_from_data_is_compiled_twice():
    expert = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 4)).requires_grad_(False)

    def routed(x):
        return expert(torch.from_numpy(x.numpy()[x.numpy()[:, 0] > 0]))

    compiled = ws.compile(routed, "cpu")
    with pytest.warns(ws.errors.WholestepWarning, match="not one graph"):
        for count in (5, 3, 9, 14):
            x = torch.rand(20, 4) + 1
            x[count:] *= -1
            assert_close(compiled(x), routed(x))
    assert ws.explain(compiled).compilations == 2


def test_sizes_that_keep_their_distance_share_a_name_until_they_part():
    shapes = [[(2,), (3,)], [(4,), (5,)], [(9,), (10,)], [(40,), (41,)]]
    report = captures_after(lambda x, y: x[:, None] * y, shapes)
    assert report.captures == 2 and "y.shape" not in report.ir
    shapes += [[(4,), (9,)], [(7,), (2,)]]
    assert captures_after(lambda x, y: x[:, None] * y, shapes).captures == 3


def test_autograd_goes_through_a_module_whose_batch_size_changes():
    eager, ours = trainer().model, trainer().model
    compiled = compile_whole(ours, "cpu")
    for size in (8, 5, 17, 3):
        x = batch(size)[0]
        inputs = [x.clone().requires_grad_() for _ in range(2)]
        for model, given in zip((eager, compiled), inputs, strict=True):
            model(given).square().sum().backward()
        assert_close(inputs[1].grad, inputs[0].grad)
    assert_close(*([p.grad for p in side.parameters()] for side in (ours, eager)))
    assert ws.explain(compiled).captures == 2
    assert ws.verify(compiled, batch(6)[0]).ok


def test_xla_compiles_each_shape_with_no_capture():
    compiled = compile_whole(doubled, "xla:cpu")
    for size in (2, 3, 4, 3):
        assert_close(compiled(x := torch.randn(size)), doubled(x))
    report = ws.explain(compiled)
    assert (report.captures, report.compilations) == (2, 3)


def test_a_function_does_not_compile_for_ever_where_each_shape_needs_its_own_code():
    compiled = ws.compile(doubled, "ndarray")
    with pytest.warns(ws.errors.WholestepWarning, match="Pad the inputs"):
        for size in range(2, 50):
            assert_close(compiled(x := torch.randn(size)), doubled(x))
    assert ws.explain(compiled).compilations == 32


class Memory:
    """A cache of no library's: it grows, and counts its rows."""

    def __init__(self, rows):
        self.parts, self.count = [torch.randn(rows, 3)], rows

    def __eq__(self, other):
        assert_close(vars(self), vars(other))
        return type(self.count) is type(other.count)


def grown(x, memory):
    memory.parts[0] = rows = torch.cat([memory.parts[0], x])
    return rows.sum(0) / len(rows)


def windowed(x, memory):
    memory.parts[0] = rows = torch.cat([memory.parts[0], x])[-6:]
    memory.count += len(x)
    return rows.sum(0) + torch.arange(memory.count).sum()


def written(x, memory):
    return memory.parts[0].add_(x).mean(0)


def only_read(x, memory):
    return x * memory.parts[0].shape[0]


@pytest.mark.parametrize(
    ("step", "most"), [(grown, 3), (windowed, 5), (written, 3), (only_read, 3)]
)
def test_sizes_that_the_step_finds_in_an_object_are_named(step, most):
    compiled = compile_whole(step, "cpu")
    for rows in (2, 4, 3, 9, 40):
        ours, eager = Memory(rows), Memory(rows)
        ours.parts[0].copy_(eager.parts[0])
        for _ in range(4):
            assert_close(compiled(x := torch.randn(1, 3), ours), step(x, eager))
            assert ours == eager
    assert ws.explain(compiled).captures <= most


def test_a_tensor_that_grows_in_a_closure_is_named():
    ours, eager = torch.zeros(2), torch.zeros(2)

    def step(x):
        nonlocal ours
        ours = torch.cat([ours, x])
        return ours.mean()

    compiled = compile_whole(step, "cpu")
    for _ in range(8):
        eager = torch.cat([eager, x := torch.randn(2)])
        assert_close(compiled(x), eager.mean())
    assert_close(ours, eager)
    assert ws.explain(compiled).captures == 2


def test_a_position_that_counts_up_is_named_where_it_is_used_as_a_size():
    table, state = torch.randn(12, 3), SimpleNamespace(position=2)

    def step():
        state.position += 1
        return table[: state.position].sum(0)

    compiled = compile_whole(step, "cpu")
    for position in range(3, 16):
        assert_close(compiled(), table[:position].sum(0))
        assert state.position == position and type(state.position) is int
    assert ws.explain(compiled).captures <= 3


def test_a_tensor_that_is_an_argument_and_is_also_looked_up_keeps_its_real_size():
    state = SimpleNamespace(last=None)

    def step(x):
        return x.sum() + state.last.sum() * len(state.last)

    compiled = compile_whole(step, "cpu")
    for size in (2, 3, 4, 5):
        state.last = torch.randn(size)
        assert_close(compiled(state.last), step(state.last))


def test_two_slots_that_held_one_tensor_may_come_to_hold_two():
    state = SimpleNamespace()

    def step():
        return state.a.sum() * len(state.b) + (state.a is state.b)

    compiled = compile_whole(step, "cpu")
    for a, b in ((2, None), (3, None), (4, None), (5, None), (6, 6), (7, 3), (8, 4)):
        state.a = torch.randn(a)
        state.b = state.a if b is None else torch.randn(b)
        assert_close(compiled(), step())


def test_a_named_size_does_what_a_plain_int_does():
    def step(x):
        try:
            _ = 1 / (len(x) - 5)
        except ZeroDivisionError:
            x = -x
        return x + 1, max(len(x), 3.5)

    compiled = compile_whole(step, "ndarray")
    for size in (2, 3, 4, 5, 6):
        assert repr(compiled(torch.ones(size))) == repr(step(torch.ones(size)))
    assert ws.explain(compiled).captures == 4


def test_a_size_that_doubles_its_expression_in_each_layer_is_fixed():
    def same_padding(x):
        for _ in range(12):
            length = x.shape[2]
            x = torch.max_pool1d(torch.constant_pad_nd(x, (0, 1 + length % 2)), 3, 2)
        return x

    step = ws.compile(same_padding, "tch", options=ws.Options(whole=True))
    for rows, length in (2, 5000), (3, 5003), (4, 5003), (5, 5003):
        torch.testing.assert_close(step(x := torch.randn(rows, 2, length)), same_padding(x))
    report = ws.explain(step)
    assert report.captures == 2, report.causes  # The rows are still free.


def test_branches_on_the_parity_of_each_layers_size_end():
    def same_padding(x):
        for _ in range(6):
            length = x.shape[2]
            total = max(3 - length % 2, 0) if length % 2 else 1
            x = torch.constant_pad_nd(x, (total // 2, total - total // 2))
            x = torch.max_pool1d(x, 3, 2)
        return x

    step = ws.compile(same_padding, "tch", options=ws.Options(whole=True))
    for length in 140, 172, 189:
        torch.testing.assert_close(step(x := torch.randn(1, 2, length)), same_padding(x))
