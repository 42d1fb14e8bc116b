"""What release 0.1.0 pickled, as `torch.save` does too, loads and works."""

import copy
import pickle

import pytest
import torch
from compatibility import programs
from compatibility.programs import FIXTURES, wave
from torch import nn

import wholestep as ws
from support import assert_close


@pytest.fixture(params=["as released", "pickled again"])
def unpickled(request):
    def load(name):
        value = pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())
        return value if request.param == "as released" else pickle.loads(pickle.dumps(value))

    return load


def test_a_compiled_module_keeps_its_weights_and_its_device(unpickled):
    module, eager, x = unpickled("compiled_module"), programs.linear(), wave(4, 3)
    assert isinstance(module, nn.Linear)
    assert_close(module.state_dict(), eager.state_dict())
    for model in (module, eager):
        model(x).square().sum().backward()
    assert_close(module(x), eager(x))
    assert_close([p.grad for p in module.parameters()], [p.grad for p in eager.parameters()])
    assert (ws.explain(module).captures, ws.explain(module).device) == (1, "ndarray")


def test_a_compiled_function_keeps_its_device_its_dimensions_and_its_options(unpickled):
    function = unpickled("compiled_function")
    for x in (wave(4, 3), wave(5, 3)):
        assert_close(function(x), programs.scaled_sum(x))
    assert (ws.explain(function).captures, ws.explain(function).device) == (1, "tch")
    with pytest.raises(ws.errors.CheckFailedError, match="inf"):
        function(torch.full((4, 3), 3e38))


@pytest.mark.filterwarnings("ignore::wholestep.errors.WholestepWarning")
def test_a_sharded_module(unpickled):
    module, x = unpickled("sharded_module"), wave(8, 3)
    with torch.no_grad():
        assert_close(module(x), programs.linear()(x))
    assert (ws.explain(module).captures, ws.explain(module).device) == (1, "xla:cpu")


def test_options(unpickled):
    options, same = unpickled("options"), ws.Options(max_nodes=500, check_nan=True)
    assert (options, hash(options), repr(options)) == (same, hash(same), repr(same))
    with pytest.raises(ws.errors.NodeLimitError):
        ws.trace(lambda x: sum([x] * 600), wave(1), options=options)


def test_a_device(unpickled):
    device = unpickled("device")
    assert device == ws.Device("xla:cpu")
    function = ws.compile(programs.scaled_sum, device)
    assert_close(function(wave(4, 3)), programs.scaled_sum(wave(4, 3)))
    assert ws.explain(function).device == "xla:cpu"


def test_an_autodiff_device(unpickled):
    device = unpickled("autodiff")
    assert device == ws.Autodiff("ndarray", "balanced")
    function, x = ws.compile(torch.sin, device), wave(3).requires_grad_()
    function(x).sum().backward()
    assert_close(x.grad, x.cos())
    assert ws.explain(function).device == "ndarray"


def test_a_spec(unpickled):
    spec, x = unpickled("spec"), wave(4, 3).double()
    assert (spec.shape, spec.dtype, spec.device) == (x.shape, x.dtype, x.device)
    graph = ws.trace(programs.scaled_sum, spec)
    assert_close(ws.compile(graph, "ndarray")(x), programs.scaled_sum(x))


def test_the_record_that_a_loaded_program_returned(unpickled):
    record = copy.deepcopy(unpickled("record"))
    assert (list(record), record.note) == (["total", "note"], "returned")
    assert_close([record.total, record["total"], record[0]], [wave(4, 3).sum(0)] * 3)


def test_an_error_keeps_its_message_and_its_line(unpickled):
    error = unpickled("error")
    assert type(error) is ws.errors.UninitializedValueError
    assert "has no initialized value" in str(error)
    assert (error.source.file, error.source.line) == ("train.py", 1)
