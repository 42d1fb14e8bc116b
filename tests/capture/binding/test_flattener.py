"""Whatever came before, the flattener must give what a plain flattening gives."""

import contextlib
import weakref

import pytest
import torch
from torch import nn

from wholestep.capture.binding.flattener import Flattener
from wholestep.capture.binding.trees import Flattened
from wholestep.errors import CaptureError


def usual():
    return torch.ones(2, 2, dtype=torch.complex64)


def noted():
    tensor = usual()
    tensor.note = 3
    return tensor


def outcome(flatten, args, kwargs):
    try:
        call = flatten(args, kwargs).fork()
    except CaptureError as error:
        return error.args[0].partition(".")[0]
    return call.structure, call.strides, [(id(x), call.position(x)) for x in call.tensors]


OTHERS = {
    "same": lambda x: ((x,), {"y": usual()}),
    "twice": lambda x: ((x,), {"y": x}),
    "positional": lambda x: ((x, usual()), {}),
    "keyword": lambda x: ((x,), {"z": usual()}),
    "fewer": lambda x: ((x,), {}),
    "number": lambda x: ((x,), {"y": 2}),
    "nested": lambda x: ((x,), {"y": [usual()]}),
    "shape": lambda x: ((x[:1],), {"y": usual()}),
    "strides": lambda x: ((x.t(),), {"y": usual()}),
    "dtype": lambda x: ((x.real.contiguous(),), {"y": usual()}),
    "device": lambda x: ((x.to("meta"),), {"y": usual()}),
    "requires_grad": lambda x: ((x.requires_grad_(),), {"y": usual()}),
    "class": lambda x: ((nn.Parameter(x, requires_grad=False),), {"y": usual()}),
    "attribute": lambda x: ((noted(),), {"y": usual()}),
    "conjugate": lambda x: ((x.conj(),), {"y": usual()}),
    "negated": lambda x: ((torch._neg_view(x),), {"y": usual()}),
    "sparse": lambda x: ((x.to_sparse(),), {"y": usual()}),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("other", OTHERS)
def test_any_call_after_the_usual_ones(other, mode):
    flatten, call = Flattener().flatten, OTHERS[other](usual())
    alike = [OTHERS["same"](usual()) for _ in range(3)]
    with mode():
        _, second, third = (flatten(*x) for x in alike)
        assert third.structure is second.structure  # The shortcut is being taken.
        for _ in range(3):
            assert outcome(flatten, *call) == outcome(Flattened, *call)


def test_no_argument_is_kept_alive():
    flatten, tensor = Flattener().flatten, usual()
    for _ in range(3):
        flatten((tensor,), {})
    reference = weakref.ref(tensor)
    del tensor
    assert reference() is None
