"""A counter may be an index, and still takes only a few captures."""

import numpy as np
import pytest
import torch

TABLES = {
    "floats": lambda: [1 / (1 + i) for i in range(16)],
    "ints": lambda: tuple(range(5, 21)),
    "array": lambda: np.linspace(1, 0, 16),
    "tensor": lambda: torch.randn(16, 2),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_schedule_is_read_at_each_step(told_twice, lowered_device, name):
    def story(wrap):
        table = TABLES[name]()
        step = wrap(lambda x, i: (x * table[i], table[-1 - i] * 2))
        for i in range(16):
            yield step(torch.ones(2), i)
        with pytest.raises(IndexError):
            step(torch.ones(2), 16)
        if name != "ints":
            table[3] *= 2
        yield step(torch.ones(2), 3)

    told_twice(story, captures=5, device=lowered_device)


def test_a_ring_buffer(told_twice, lowered_device):
    def story(wrap):
        ring, written = torch.zeros(2, 12, 3), 0

        @wrap
        def step(x):
            nonlocal written
            ring[1, written % 12] = x
            ring[:, written % 12, 0] += 1
            written += 1
            return ring[0, (written - 3) % 12].sum()

        return ((step(torch.randn(3)), ring) for _ in range(30))

    told_twice(story, captures=3, device=lowered_device)


def test_gradients_reach_the_row_of_each_task(told_twice):
    def story(wrap):
        heads = torch.randn(12, 3, requires_grad=True)
        step = wrap(lambda x, task: (heads[task] * x).sin().sum().backward())
        return ((step(torch.randn(3), task), heads.grad) for task in range(12))

    told_twice(story, captures=4)


def test_a_row_that_is_returned_is_a_real_view(told_twice):
    def story(wrap):
        table = torch.zeros(6, 2)
        step = wrap(lambda i: table[i])
        return ((step(i).add_(i), table) for i in range(6))

    told_twice(story, captures=6)
