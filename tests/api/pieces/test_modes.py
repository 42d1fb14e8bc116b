"""Under a mode that has to see each op, a call does what eager does, and says so."""

import pytest
import torch
from pieces_support import expects_pieces, network, split
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import wholestep as ws
from support import assert_close, compile_whole


class Coarse(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.round() if func is torch.tanh else result


def rounded(model, x):
    with Coarse():
        return model(x)


def flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def dual(model, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))))


def anomaly(model, x):
    with torch.autograd.set_detect_anomaly(True):
        return "Addmm" in model(x).grad_fn.name()


USES = {
    "Coarse": rounded,
    "FlopCounterMode": flops,
    "forward mode": dual,
    "anomaly detection": anomaly,
    "torch.func": lambda model, x: torch.func.vmap(torch.func.jacrev(model))(x),
}


@pytest.mark.parametrize("name", USES)
def test_a_mode_around_the_call(name):
    model, x = network(), torch.randn(4, 64)
    compiled = ws.compile(lambda x: model(x), "ndarray")
    compiled(x)
    with pytest.warns(ws.errors.WholestepWarning, match=name):
        assert_close(USES[name](compiled, x), USES[name](model, x))
    assert ws.explain(compiled).pieces == 0
    compiled(x)
    report = ws.explain(compiled)
    assert (report.pieces, report.splits, report.captures) == (1, [], 1)
    with pytest.raises(ws.errors.WholestepError, match=name):
        USES[name](compile_whole(lambda x: model(x), "ndarray"), x)


@expects_pieces
@pytest.mark.parametrize("name", USES)
def test_a_mode_inside_a_call_in_pieces(name):
    model, x = network(), torch.randn(4, 64)

    def function():
        split(x)
        return model(x), USES[name](model, x), model(x)

    compiled = ws.compile(function, "ndarray")
    for _ in range(2):
        assert_close(compiled(), function())
    report = ws.explain(compiled)
    assert report.pieces == 1 and name in report.splits[1]


def test_a_custom_function_under_a_transform_inside_is_one_graph():
    class Reverse(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.round())
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: -2 * gradient)

    each = torch.func.vmap(torch.func.grad(lambda row: (Reverse.apply(row) * row).sum()))
    assert_close(compile_whole(each, "ndarray")(x := torch.randn(4, 3) * 3), each(x))


def test_the_default_device_is_no_such_mode():
    with torch.device("cpu"):
        assert_close(compile_whole(torch.neg, "ndarray")(torch.ones(2)), -torch.ones(2))
