"""The stamps that tell when a frozen tensor has been written."""

import pytest
import torch

from wholestep.runtime.stamps import Stamps

VIEWS = {
    "matrix": lambda x: x.view(256, -1),
    "unaligned": lambda x: x[3:260].view(1, -1),
    "gaps": lambda x: x.view(256, -1)[:, 5:8].T,
    "expanded": lambda x: x[:300].expand(4, 300),
    "small": lambda x: x[:6].view(2, 3),
    "long vector": lambda x: x,
    "scalar": lambda x: x[7],
}


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.complex128])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_write_that_moves_no_counter_changes_only_that_stamp(view, dtype):
    memory = torch.zeros(1 << 17, dtype=dtype)
    stamps = Stamps([torch.ones(0, 3), torch.ones(40, 40), x := view(memory), torch.ones(3)])
    before = stamps.now()
    assert stamps.now() is before
    x.data.fill_(1)
    assert [a != b for a, b in zip(before, stamps.now(), strict=True)] == [0, 0, 1, 0]


def test_a_tensor_with_no_samples_and_no_tensor_have_stamps():
    assert (len(Stamps([torch.ones(3)]).now()), Stamps([]).now()) == (1, [])
