import pytest
import torch

import wholestep as ws
from support import compile_whole


def test_transposing_a_differentiable_view_in_place_is_refused():
    """Autograd would replay the view without the transpose, and give a transposed gradient."""
    weight = torch.randn(9, requires_grad=True)

    def step(x):
        base = weight * 1
        base.view(3, 3).t_().mul_(x)
        base.sum().backward()

    with pytest.raises(ws.errors.CaptureError, match="without the trailing underscore"):
        compile_whole(step, device="ndarray")(torch.randn(3, 3))
    assert weight.grad is None
