"""What eager rejects in indices and in shared memory, and what it accepts."""

import pytest
import torch

import wholestep as ws
from support import assert_matches_eager, compile_whole

ONE = torch.ones(1)
INDEXED = {
    "take": lambda x, i: x.take(i),
    "put": lambda x, i: x.put(i, ONE),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "index_copy": lambda x, i: x.index_copy(0, i, ONE),
    "index_reduce": lambda x, i: x.index_reduce(0, i, ONE, "amax"),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i, ONE, "mean", include_self=False),
    "take_along_dim": lambda x, i: x.take_along_dim(i),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", INDEXED)
def test_an_index_is_accepted_exactly_where_eager_accepts_it(lowered_device, name):
    function, x = INDEXED[name], torch.arange(4.0)
    compiled = ws.compile(function, device=lowered_device)
    for index in torch.tensor([[-5], [-4], [-1], [0], [3], [4]]):
        try:
            expected = function(x, index)
        except (IndexError, RuntimeError):
            with pytest.raises(IndexError):
                compiled(x, index.clone())
        else:
            assert torch.equal(compiled(x, index.clone()), expected)


def test_masked_scatter_needs_enough_elements(device):
    compiled = ws.compile(torch.masked_scatter, device=device)
    with pytest.raises(RuntimeError, match="fewer elements"):
        compiled(torch.zeros(3), torch.ones(3, dtype=torch.bool), torch.ones(2))


def test_repeat_interleave_checks_its_output_size(device):
    compiled = ws.compile(lambda x, n: x.repeat_interleave(n, output_size=4), device=device)
    assert compiled(torch.arange(3), torch.tensor([1, 0, 3])).tolist() == [0, 2, 2, 2]
    with pytest.raises(RuntimeError, match="output_size"):
        compiled(torch.arange(3), torch.tensor([1, 1, 3]))


@pytest.mark.parametrize(
    "write", [lambda x: x[1:].add_(x[:-1]), lambda x: x[1:].copy_(x[:-1]), lambda x: x.mul_(x.T)]
)
def test_partly_overlapping_writes_raise_as_in_eager(write):
    for function in (write, ws.compile(write, device="ndarray")):
        with pytest.raises(RuntimeError, match="single memory location"):
            function(torch.ones(3, 3))


def test_writes_that_overlap_wholly_or_not_at_all_are_accepted(device):
    def write(x):
        x.mul_(x)
        x[0].add_(x[1])
        x[:, 0] = x[:, 1]
        x[2] = x[2, 1]
        return torch.add(x, 1, out=x)

    assert_matches_eager(write, torch.randn(3, 3), device=device)


def test_a_decomposed_op_returns_new_memory():
    def edit_results(x):
        for result in (
            x.roll(0),
            x.rot90(0),
            x.nan_to_num(),
            x.renorm(2, 0, 1e9),
            x.view(9).diag(),
        ):
            result.zero_()

    assert_matches_eager(edit_results, torch.randn(3, 3), device="ndarray")


def test_reshaping_in_place_under_a_differentiable_view_is_refused():
    def step(w):
        base = w * 1
        row = base[0]
        base.t_()
        (row**2).sum().backward()

    with pytest.raises(ws.errors.CaptureError, match="has a view"):
        compile_whole(step, device="ndarray")(torch.randn(3, 3, requires_grad=True))
