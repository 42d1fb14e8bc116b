"""A step whose temporaries cannot be had says how large they are, and changes nothing."""

import resource

import pytest
import torch

import wholestep as ws
from wholestep.errors import ArtifactError, OutOfMemoryError


@pytest.fixture(autouse=True)
def limited_address_space():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (128 << 30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


# Some releases of XLA crash on a sort of a multiple of 2**32 elements, so the sizes are odd.
def too_large(total, x):
    return total.add_((x * x.T).sort().values.amax() + 1)


@pytest.mark.parametrize("device", ["cpu", "xla:cpu"])
def test_the_error_gives_the_size(device):
    total = torch.zeros(4096)
    step = ws.compile(lambda x: too_large(total, x), device)
    with pytest.raises(OutOfMemoryError, match=r"allocate [\d,]{15,} bytes \([\d,.]+ GiB\)"):
        step(torch.zeros(300_001, 1))
    assert not total.any()
    assert step(torch.zeros(4, 1)).tolist() == [1] * 4096


def test_loading_gives_the_size(tmp_path):
    graph = ws.trace(too_large, torch.zeros(1), ws.Spec((300_001, 1), torch.float32))
    ws.save(graph, tmp_path / "f.wstep", targets=[])
    with pytest.raises(ArtifactError, match=r"f\.wstep.*allocate [\d,]{15,} bytes"):
        ws.load(tmp_path / "f.wstep", "cpu")
