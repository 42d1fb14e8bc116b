"""torch.cond and torch.while_loop. The oracle is that program with Python's `if` and `while`."""

import pytest
import torch
import torch.nn.functional as F
from torch import cond as cond_by_name
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, trainer
from wholestep.ir.verifier import verify


def python_cond(predicate, true_fn, false_fn, operands=()):
    return (true_fn if predicate else false_fn)(*operands)


def python_while(cond_fn, body_fn, carried):
    while cond_fn(*carried):
        carried = body_fn(*carried)
    return tuple(carried)


def assert_matches_python(program, inputs, device):
    """`program(cond, while_loop, *tensors)`, captured once for all of `inputs`."""
    compiled = ws.compile(lambda *xs: program(torch.cond, torch.while_loop, *xs), device=device)
    for tensors in inputs:
        assert_close(compiled(*tensors), program(python_cond, python_while, *tensors))
    assert ws.explain(compiled).captures == 1


def both_signs(requires_grad=False):
    x = torch.rand(3) + 0.5
    return [((sign * x).requires_grad_(requires_grad),) for sign in (1, -1)]


def test_cond_follows_the_data_with_closures_and_nested_results(device):
    weight = torch.randn(3)

    def program(cond, _, x):
        doubled = x * 2
        return cond(
            x.sum() > 0,
            lambda x: {"a": x.sin().add_(weight), "b": (doubled, x.argmax())},
            lambda x: {"a": x.cos(), "b": (weight, x.argmin())},
            (x,),
        )

    assert_matches_python(program, both_signs(), device)


def test_a_branch_is_a_graph_of_its_own_even_if_cond_was_imported_by_name():
    graph = ws.trace(lambda x: cond_by_name(x.item() > 0, x.sin, x.cos, ()), torch.ones(())).ir
    verify(graph)
    assert "cond" in {x.op for x in graph.nodes} and "sin" not in {x.op for x in graph.nodes}
    assert "sin(" in str(graph)


def test_gradients_come_only_from_the_taken_branch(device):
    def program(cond, _, x):
        # The other branch has NaN gradients, and `scaled` must not be counted twice through `x`.
        scaled = x * 3

        def negative():
            return cond(x.max() < -9, lambda: x.sqrt() * x, lambda: (-x).sqrt() + scaled, ())

        y = cond(x.sum() > 0, lambda: x.sqrt() * scaled, negative, ())
        return torch.autograd.grad((y * y.cos()).sum(), x)

    assert_matches_python(program, both_signs(requires_grad=True), device)


class Routed(nn.Module):
    def __init__(self, cond):
        super().__init__()
        self.cond, self.left, self.right = cond, nn.Linear(40, 3), nn.Linear(40, 3)

    def forward(self, x):
        return self.cond(x.mean() > 0, self.left, lambda x: self.right(x).tanh(), (x,))


def test_modules_in_branches_train(device):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    eager = trainer(sgd, lambda: Routed(python_cond))
    twin = trainer(sgd, lambda: Routed(torch.cond))
    step = ws.compile(twin.step, device=device)
    for shift in (1, -1, 1):
        x, y = batch()
        assert_close(step(x + shift, y), eager.step(x + shift, y))
        for parameter in eager.model.parameters():
            if parameter.grad is None:  # As with torch.cond in eager, the other branch gets zeros.
                parameter.grad = torch.zeros_like(parameter)
        assert_same_state(twin, eager)


def test_dropout_in_a_branch_has_one_mask_in_both_directions(device):
    def function(x):
        y = torch.cond(x.sum() > 0, lambda x: F.dropout(x), torch.neg, (x,))
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    y, grad = ws.compile(function, device=device)(torch.ones(64, requires_grad=True))
    assert_close(y, grad)
    assert set(y.tolist()) == {0, 2}


def test_only_the_taken_branch_checks_its_indices(device):
    table, count = torch.randn(3, 2), torch.zeros(())

    def function(index, look):
        count.add_(1)
        return torch.cond(look, lambda: F.embedding(index, table), lambda: table[:1] * 2, ())

    compiled = ws.compile(function, device=device)
    assert_close(compiled(torch.tensor([7]), torch.tensor(False)), table[:1] * 2)
    with pytest.raises(IndexError):
        compiled(torch.tensor([7]), torch.tensor(True))
    assert count == 1


def test_while_loop_runs_as_often_as_the_data_says(device):
    def program(cond, while_loop, start):
        def body(count, n):
            return count + 1, cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1, ())

        return while_loop(lambda _, n: n != 1, body, (0, start))

    assert_matches_python(program, [(torch.tensor(n),) for n in (1, 6, 27)], device)


def test_nested_loops_read_outer_tensors(device):
    matrix = torch.randn(3, 3) / 2

    def program(_, while_loop, x, limit):
        def outer(i, x):
            inner = while_loop(lambda j, _: j < i, lambda j, x: (j + 1, matrix @ x), (i * 0, x))
            return i + 1, inner[1].tanh()

        return while_loop(lambda i, _: i < limit, outer, (limit * 0, x))

    assert_matches_python(program, [(torch.randn(3), torch.tensor(n)) for n in (0, 4)], device)


def test_a_bad_index_ends_a_loop_that_would_never_end(device):
    def function(links):
        start = torch.zeros(1, dtype=torch.int64)
        return torch.while_loop(lambda i: i != 2, lambda i: (links.index_select(0, i),), (start,))

    compiled = ws.compile(function, device=device)
    assert_close(compiled(torch.tensor([1, 2, 0])), (torch.tensor([2]),))
    with pytest.raises(IndexError):
        compiled(torch.tensor([1, 9, 0]))


@pytest.mark.filterwarnings("ignore::wholestep.errors.WholestepWarning")
@pytest.mark.parametrize("device", ["flex", "tch"])
def test_a_custom_op_runs_only_when_its_branch_or_iteration_does(device):
    seen, count = [], torch.zeros((), dtype=torch.int64)

    @torch.library.custom_op(f"wstest::note_{device}", mutates_args=())
    def note(x: torch.Tensor) -> None:
        seen.append(x.item())

    def body(i):
        return (torch.cond(i % 2 == 1, lambda: note(i) or i + 1, lambda: i + 1, ()),)

    def function(n):
        count.add_(torch.while_loop(lambda i: i < n, body, (n * 0,))[0])

    ws.compile(function, device=device)(torch.tensor(5))
    assert seen == [1, 3] and count == 5


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def loop(body, x):
    return torch.while_loop(lambda x: x.sum() < 9, lambda x: (body(x),), (x,))[0]


def branch(true_fn, x):
    return torch.cond(x.sum() > 0, true_fn, torch.neg, (x,))


REFUSED = {
    "agree in structure": lambda m, x: branch(lambda x: x[1:], x),
    "agree in number": lambda m, x: loop(lambda x: x.double(), x),
    "torch.cond writes to a tensor": lambda m, x: branch(lambda x: x.add_(1), x),
    "torch.while_loop writes to a tensor": lambda m, x: loop(lambda y: y + x.add_(1), x),
    "stores a tensor in": lambda m, x: branch(lambda x: setattr(m, "last", x + 1) or x, x),
    "straight to an autograd.Function": lambda m, x: branch(lambda _: Doubled.apply(m.bias), x),
    "draws random numbers": lambda m, x: loop(lambda x: x + torch.rand(3), x),
    "gradient cannot be taken": lambda m, x: loop(m, x).sum().backward(),
    "create_graph": lambda m, x: torch.autograd.grad(branch(m, x).sum(), m.bias, create_graph=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_right_is_refused_at_the_users_line(message):
    with pytest.raises(ws.errors.WholestepError, match=message) as raised:
        ws.trace(REFUSED[message], nn.Linear(3, 3), torch.ones(3))
    assert raised.value.source.file == __file__


@pytest.mark.parametrize("device", ["cpu", "triton:interpret"])
def test_branches_and_loops_are_generated_code_that_takes_sizes(device):
    def program(cond, while_loop, x):
        y = cond(x.sum() > 0, lambda: x - x.mean(0), lambda: x.cumsum(0), ())
        return while_loop(lambda y: y.norm() > 1, lambda y: (y / len(y),), (y,))

    compiled = ws.compile(
        lambda x: program(torch.cond, torch.while_loop, x), device, dynamic={0: {0: "batch"}}
    )
    for x in torch.rand(3, 2) * 9, -torch.rand(7, 2):
        assert_close(compiled(x), program(python_cond, python_while, x))
    assert ws.explain(compiled).compilations == 1 and "XLA" not in str(ws.explain(compiled))
