"""The plugin that gives the scenarios their GPU."""

import functools

import pytest
from mock_gpu.device import MockGpu

from wholestep.runtime.backends.triton.gpu import Gpu

_the_gpu = functools.cache(MockGpu)


@pytest.fixture
def compiling():
    """Kernels are compiled, and go through Triton's launcher."""
    gpu, load = _the_gpu(), Gpu.load

    def remembering(self, codes, stored=None):
        kernels = load(self, codes := list(codes), stored)
        gpu.codes |= {kernels[code.digest].function: code for code in codes}
        return kernels

    gpu.settle()
    gpu.faults.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "load", remembering)
        yield gpu
    gpu.settle()
    assert not gpu.faults, gpu.faults[0]


@pytest.fixture
def gpu(compiling):
    """Quicker: no kernel is compiled."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "load", lambda _, codes, stored=None: {x.digest: x for x in codes})
        patch.setattr(Gpu, "launch", lambda _, *arguments: compiling.launch(*arguments[:3]))
        yield compiling
