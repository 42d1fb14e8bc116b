"""An adapter's limits and features. The adapter enforces each limit that a test sets."""

import pytest
import torch
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, compile_whole, trainer
from wgpu_support import BASELINE, FULL, check, device_or_skip, with_limits
from wholestep.errors import OutOfMemoryError, UnsupportedOpError

PAGE = 1 << 14


@pytest.fixture(scope="module")
def cramped():
    return with_limits(max_storage_buffer_binding_size=PAGE, max_compute_workgroups_per_dimension=8)


def test_the_baseline_has_webgpus_default_limits_and_no_optional_feature():
    gpu = device_or_skip(BASELINE).backend.gpu
    assert (gpu.max_pages, gpu.target[:3]) == (8, (False, False, 128 << 20))
    assert not any(x.startswith("shader") for x in gpu.device.features)


def test_a_step_spreads_over_several_buffers_and_a_grid_of_two_axes(cramped):
    def deep():
        return nn.Sequential(nn.Linear(40, 64), *(nn.Tanh() for _ in range(4)), nn.Linear(64, 3))

    ours, eager = (trainer(torch.optim.SGD, deep) for _ in range(2))
    step = compile_whole(ours.step, cramped)
    for _ in range(2):
        x, y = batch(45)
        assert_close(step(x, y), eager.step(x, y))
    assert_same_state(ours, eager)
    assert ws.explain(step).fallbacks == []


def test_temporaries_take_several_buffers(cramped):
    def chain(x, weight):
        parts = [x := x @ weight for _ in range(4)]
        return torch.stack(parts[::-1]).sum(0) @ weight

    report = check(chain, torch.randn(70, 40), torch.randn(40, 40) / 8, device=cramped)
    assert report.launches >= 5


def test_a_kernel_reads_more_tensors_than_it_may_bind_buffers():
    assert check(lambda *parts: sum(parts), *torch.randn(20, 50)).launches == 1


def test_a_tensor_larger_than_a_binding_is_refused(cramped):
    with pytest.raises(OutOfMemoryError, match="20,000 bytes is larger than the 16,384"):
        compile_whole(torch.neg, cramped)(torch.ones(5000))


def test_a_kernel_that_needs_too_many_buffers_is_refused(cramped):
    with pytest.raises(OutOfMemoryError, match=r"lie in 10 buffers .* bind 8"):
        compile_whole(lambda *parts: sum(parts), cramped)(*torch.ones(9, 4000))


def test_an_index_of_over_32_bits_is_refused():
    graph = ws.trace(lambda x: (x[:, None] < x).sum(), torch.ones(70_001)).ir
    with pytest.raises(UnsupportedOpError, match=r"2\^31 positions"):
        device_or_skip(BASELINE).backend.compile(graph)


def test_without_float64_the_host_computes_it_and_the_report_says_so():
    def f(x):
        return (x.t() + 2.0**-40).flip(0)

    x = torch.randn(5, 7, dtype=torch.float64)
    report = check(f, x, fallbacks=["add (float64)"], rtol=0, atol=0)
    assert "no float64" in str(report) and "int64 is computed exactly" in str(report)


def test_an_adapters_float64_is_used():
    if not device_or_skip(FULL).backend.gpu.target.has_float64:
        pytest.skip("the adapter has no float64")
    x = torch.randn(5, 7, dtype=torch.float64)
    check(lambda x: (x @ x.t()).sqrt().erf(), x.abs(), device=FULL, fallbacks=["erf (float64)"])
