"""torch's `scan`. The oracle is the same program with a Python loop."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan
from torch.utils._pytree import tree_leaves, tree_map

import wholestep as ws
from support import assert_close, compile_whole


def python_scan(combine, carry, xs, dim=0, reverse=False):
    outputs, way = [], -1 if reverse else 1
    for row in range(tree_leaves(xs)[0].shape[dim])[::way]:
        carry, output = combine(carry, tree_map(lambda x, row=row: x.select(dim, row), xs))
        outputs.append(output)
    axis = dim if torch.__version__ >= "2.14" else 0  # Older torch stacks along the first axis.
    return carry, tree_map(lambda *rows: torch.stack(rows, axis), *outputs[::way])


def assert_matches_python(program, inputs, device, **settings):
    compiled = compile_whole(lambda *xs: program(scan, *xs), device, **settings)
    for tensors in inputs:
        assert_close(compiled(*tensors), program(python_scan, *tensors), rtol=1e-5, atol=1e-5)
    assert ws.explain(compiled).captures == 1
    return ws.explain(compiled)


def gradients(results, *leaves):
    results = tree_leaves(results)
    loss = sum(y.sin().sum() for y in results if y.is_floating_point())
    return [y.detach() for y in results], torch.autograd.grad(loss, leaves)


def test_trees_closures_and_their_gradients(device):
    weight, scale = torch.randn(3, 3, requires_grad=True), torch.randn(3, requires_grad=True)

    def program(scan, first, xs):
        def combine(carry, x):
            h = F.layer_norm(carry["h"] @ weight.T + x[0], (3,), scale.exp())
            return {"h": h, "n": carry["n"] + 1}, (h.max(1)[0] * carry["n"], x[1] @ weight)

        start = {"h": first, "n": torch.zeros((), dtype=torch.int64)}
        found = scan(combine, start, (xs, xs.cos()), dim=1, reverse=True)
        return gradients(found, first, xs, weight, scale)

    inputs = torch.randn(2, 3, requires_grad=True), torch.randn(2, 4, 3, requires_grad=True)
    assert_matches_python(program, [inputs], device)


def test_scans_nest_and_hold_branches(lowered_device):
    weight = torch.randn(3, requires_grad=True)

    def program(run, xs):
        def inner(total, x):
            sides = (lambda: total * weight + x), (lambda: total.sin())
            new = torch.cond(x > 0, *sides) if run is scan else sides[int(x <= 0)]()
            return new, new.sum()

        return gradients(run(lambda c, x: run(inner, c.tanh(), x), torch.ones(3), xs), xs, weight)

    assert_matches_python(program, [[torch.randn(3, 4, requires_grad=True)]], lowered_device)


def test_carries_that_swap_stay_or_are_written_in_place():
    table = torch.randn(5)

    def program(scan, xs):
        def combine(carry, x):
            a, b, same, counts = carry
            counts = counts.index_add(0, x[None], table[:1] * torch.tensor([2.0]))
            return (b, a + torch.tensor([1.0, 2.0]) * table[x], same, counts), (a, x, table)

        return scan(combine, (table[:2], table[2:4], table.flip(0), torch.zeros(5)), xs)

    report = assert_matches_python(program, [[torch.randint(5, (7,))]], "cpu")
    assert "): loop" in report.code


def test_a_bad_index_in_any_row_raises(device):
    table = torch.randn(3, 2)
    compiled = compile_whole(lambda xs: scan(lambda c, i: (c + table[i], c), table[0], xs), device)
    assert_close(compiled(torch.tensor([1, 2]))[0], table.sum(0))
    with pytest.raises(IndexError):
        compiled(torch.tensor([7, 2]))


@pytest.mark.parametrize("device", ["cpu", "triton:interpret"])
def test_a_body_may_combine_a_named_axis(device):
    def program(run, xs):
        def combine(carry, x):
            new = (carry + x).softmax(0) + x.mean(0)
            return new, new.sum(0) / len(x)

        return gradients(run(combine, xs[0].detach(), xs), xs)

    inputs = [[torch.randn(*shape, 2, requires_grad=True)] for shape in ((3, 4), (5, 2))]
    dynamic = {0: {0: "length", 1: "batch"}}
    assert assert_matches_python(program, inputs, device, dynamic=dynamic).compilations == 1


def test_a_body_with_an_op_that_has_no_kernel_runs_on_xla():
    def program(scan, xs):
        return scan(lambda c, x: (((c + x).sin() / 2).erfinv(), c), xs[0], xs)

    assert "XLA runs" in str(assert_matches_python(program, [[torch.randn(3, 4)]], "cpu"))


def test_a_body_with_transforms_and_a_complex_carry_is_generated():
    def program(scan, xs):
        modes, rows = scan(lambda c, x: (torch.fft.fft(c * x) / 2, c.abs()), xs[0] * 1j, xs)
        return modes.abs(), rows

    assert "XLA runs" not in str(assert_matches_python(program, [[torch.randn(3, 4)]], "cpu"))


def second_derivative(x):
    return torch.autograd.grad(scan(lambda c, y: (c * y, c), x[0], x)[0], x, create_graph=True)


REFUSED = {
    "agree in number": lambda x: scan(lambda c, y: (c.double(), y), x[0], x),
    "a carry like": lambda x: scan(lambda c, y: ((c, c), y), x[0], x),
    "draws random numbers": lambda x: scan(lambda c, y: (c + torch.rand(()), y), x[0], x),
    "create_graph": second_derivative,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_right_is_refused_at_the_users_line(message):
    with pytest.raises(ws.errors.WholestepError, match=message) as raised:
        ws.trace(REFUSED[message], torch.ones(3, requires_grad=True))
    assert raised.value.source.file == __file__
