from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradient_cases import assert_cases_match_eager

import wholestep as ws
from support import assert_matches_eager


def test_group_instance_rms_and_weight_norm(lowered_device):
    x, weight, bias = torch.randn(2, 4, 3), torch.randn(4), torch.randn(4)
    cases = [
        (lambda x, *affine: F.group_norm(x, 2, *affine), x, weight, bias),
        (lambda x, *affine: F.instance_norm(x, None, None, *affine), x, weight, bias),
        (lambda x, weight: F.rms_norm(x, (3,), weight), x, weight[:3]),
        (partial(torch._weight_norm, dim=0), x, torch.randn(2, 1, 1)),
        (partial(torch._weight_norm, dim=2), x, torch.randn(1, 1, 3)),
    ]
    doubled = [(function, *(x.double() for x in tensors)) for function, *tensors in cases]
    assert_cases_match_eager(doubled, lowered_device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_saved_statistics_have_the_types_and_shapes_of_eager(dtype):
    def run(x, ones, mean):
        return [
            torch.native_layer_norm(x, (4,), ones, None, 1e-5),
            torch.native_group_norm(x, ones, None, 2, 4, 4, 2, 1e-5),
            torch.native_batch_norm(x, ones, None, None, None, True, 0.1, 1e-5),
            torch.native_batch_norm(x, ones, None, mean, ones, False, 0.1, 1e-5),
        ]

    x, ones = torch.randn(2, 4, 4).bfloat16(), torch.ones(4, dtype=dtype)
    assert_matches_eager(run, x, ones, ones / 2, device="ndarray", rtol=2e-2, atol=1e-2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, (3,), torch.ones(3).double()),
        lambda x: F.conv1d(x, x, torch.ones(1)),
        lambda x: F.conv1d(x, x[..., :1], padding=-1),
        lambda x: F.nll_loss(x, torch.zeros(2, 3, dtype=torch.int32)),
    ],
)
def test_arguments_that_only_the_real_kernel_checks_are_rejected(function):
    for run in (function, ws.compile(function, device="ndarray")):
        with pytest.raises(RuntimeError):
            run(torch.ones(2, 4, 3))
