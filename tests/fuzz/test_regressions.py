"""Faults that random programs found, each cut down to the lines that show it.

Write a new one out in full too. A seed gives another program as soon as the generator changes.
"""

import torch

import wholestep as ws
from support import assert_close, assert_matches_eager, compile_whole


def assert_matches_eager_exactly(make, device):
    """`make` gives a function and its arguments, with state of their own each time."""
    (eager, eager_arguments), (function, arguments) = make(), make()
    compiled = compile_whole(function, device=device)
    actual, expected = compiled(*arguments), eager(*eager_arguments)
    assert_close([actual, arguments], [expected, eager_arguments], rtol=0, atol=0)
    assert strides_of(actual) == strides_of(expected)
    assert (ws.explain(compiled).captures, ws.explain(compiled).fallbacks) == (1, [])


def strides_of(x):
    """The stride of an axis of size 1 means nothing."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def counting(dtype, *shape):
    return torch.arange(torch.Size(shape).numel()).remainder(7).to(dtype).view(shape)


def test_state_is_read_before_it_is_written_through_another_tensor(lowered_device):
    def make():
        number = torch.tensor(2, dtype=torch.int16)
        matrix = number.view(1, 1)

        def program():
            largest = matrix.mT.amax(0)
            number.zero_()
            return largest

        return program, ()

    assert_matches_eager_exactly(make, lowered_device)


def test_an_empty_product_of_bool_matrices_is_allowed(lowered_device):
    empty = torch.zeros(0, 2, 2, dtype=torch.bool)
    assert_matches_eager_exactly(lambda: (lambda: empty @ empty.mT, ()), lowered_device)


def test_roll_keeps_the_axis_order_of_a_channels_last_view(lowered_device):
    def make():
        return lambda x: x.mT.unsqueeze(2).roll(1, 0), (counting(torch.float32, 3, 6, 4),)

    assert_matches_eager_exactly(make, lowered_device)


def test_comparing_permuted_state_has_eagers_strides_as_a_method(lowered_device):
    """Python swaps the sides of `state > y`. docs/contract.md lists what that does to strides."""
    state = counting(torch.int32, 1, 4, 4).expand(2, 3, 4, 4).transpose(1, 3)

    def by_method():
        return state.gt(counting(torch.int64, 4, 4, 1)) + counting(torch.int64, 1, 3)

    def by_operator():
        return (state > counting(torch.int64, 4, 4, 1)) + counting(torch.int64, 1, 3)

    assert_matches_eager_exactly(lambda: (by_method, ()), lowered_device)
    assert_matches_eager(by_operator, device=lowered_device)


def test_adding_a_scaled_number_keeps_the_axis_order_of_the_tensor(lowered_device):
    state = counting(torch.int16, 3, 2, 2).expand(2, 3, 2, 2).permute(3, 0, 2, 1)

    def make():
        return lambda x: torch.add(state, x, alpha=2), (torch.tensor(3, dtype=torch.uint8),)

    assert_matches_eager_exactly(make, lowered_device)


def test_a_logical_op_on_two_float_types_keeps_the_axis_order_of_the_larger(lowered_device):
    state = torch.ones(1, dtype=torch.float16)

    def make():
        return lambda x: torch.logical_and(state, x.mT), (counting(torch.float32, 3, 4, 2),)

    assert_matches_eager_exactly(make, lowered_device)
