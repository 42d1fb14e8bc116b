"""A plugin that was written for release 0.1.0 works, and what it may use keeps its shape.

tests/runtime/test_devices.py has how a plugin is found and named.
"""

import importlib
import inspect

import numpy as np
import pytest
import torch
from compatibility import programs
from compatibility.programs import wave
from compatibility.signatures import broken_parameters
from torch import nn

import wholestep as ws
from support import assert_close, assert_same_state, batch, small_model, state_of, trainer
from wholestep.ir import ops
from wholestep.ir.graph import Graph, Input, Role
from wholestep.ir.interpreter import Interpreter, run_graph
from wholestep.ir.passes import expand_composites
from wholestep.ir.registry import OPS
from wholestep.ir.types import DTYPES
from wholestep.ir.value import apply
from wholestep.runtime import backend


def model_with_a_permuted_weight():
    model = small_model()
    model[0].weight = nn.Parameter(model[0].weight.detach().T.contiguous().T)
    return model


def twins():
    return (trainer(torch.optim.AdamW, model_with_a_permuted_weight) for _ in range(2))


def test_it_trains_a_model_as_eager_does(abacus):
    ours, eager = twins()
    step = ws.compile(ours.step, device="abacus")
    for rate in (1e-3, 1e-3, 5e-3):
        ours.optimizer.param_groups[0]["lr"] = eager.optimizer.param_groups[0]["lr"] = rate
        x, y = batch()
        assert_close(step(x, y), eager.step(x, y))
    assert_same_state(ours, eager)
    assert abacus.events == ["compile", "run", "run", "run"]


def test_the_report_shows_what_it_tells(abacus):
    compiled = ws.compile(lambda x: -x.softmax(0), device="abacus")
    assert_close(compiled(wave(3)), -wave(3).softmax(0))
    report = ws.explain(compiled)
    assert (report.device, report.fallbacks) == ("abacus", [])
    assert "abacus.exp (3,)" in report.code
    assert report.launches == len(report.code.splitlines())
    assert "neg(" in report.ir
    assert "neg(" not in dict(report.passes)["abacus rules"]


def test_it_is_given_static_shapes(abacus):
    compiled = ws.compile(lambda x: x.sum(0) / len(x), "abacus", dynamic={0: {0: "batch"}})
    for size in (4, 2, 4):
        assert_close(compiled(wave(size, 3)), wave(size, 3).mean(0))
    assert (ws.explain(compiled).captures, abacus.events.count("compile")) == (1, 2)


def test_it_is_given_no_checks_and_a_failed_one_still_changes_nothing(abacus):
    ours, _ = twins()
    step, (x, y) = ws.compile(ours.step, device="abacus"), batch()
    step(x, y)
    before = state_of(ours)
    with pytest.raises(ws.errors.IndexOutOfRangeError):
        step(x, y + 3)
    assert_close(state_of(ours), before)
    with pytest.raises(ws.errors.IndexOutOfRangeError):
        ws.compile(lambda x, y: x[y], device="abacus")(x, y + 8)


def test_its_own_error_reaches_the_user(abacus):
    with pytest.raises(ws.errors.UnsupportedOpError, match="the abacus has no floor"):
        ws.compile(torch.floor, device="abacus")(wave(3))


@pytest.mark.parametrize("convert", [torch.as_tensor, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_it_stores_code_in_a_file_and_trains_from_it(abacus, tmp_path, convert):
    (ours, eager), path = twins(), tmp_path / "step.wstep"
    ws.save(ws.trace(ours.step, *batch()), path, targets=["abacus"])
    for _ in range(2):
        program, (x, y) = ws.load(path, device="abacus"), batch()
        assert_close(program(convert(x), convert(y)), convert(eager.step(x, y).detach()))
        ws.save(program, path)
    assert_close(program.state_dict(), eager.model.state_dict())
    assert abacus.events == ["compile", "deserialize", "run", "deserialize", "run"]


def test_it_runs_a_file_of_the_release(abacus):
    program = ws.load(programs.FIXTURES / "adam.wstep", device="abacus")
    model, _, step = programs.adam_training()
    assert program(wave(4, 3)) == pytest.approx(step(wave(4, 3)))
    assert_close(program.state_dict(), model.state_dict())
    assert abacus.events == ["compile", "run"]


REQUIRED_METHODS = {"Backend": {"compile"}, "Executable": {"bind"}, "BoundExecutable": {"run"}}
METHODS = {
    "Backend.compile": "self graph",
    "Backend.remark": "self graph",
    "Backend.tuned": "self",
    "Backend.code_version": "self",
    "Backend.deserialize": "self graph code",
    "Executable.bind": "self state orders",
    "Executable.bind_arrays": "self state",
    "Executable.move_arrays": "self state",
    "Executable.listing": "self",
    "Executable.time_launches": "self",
    "Executable.serialize": "self",
    "BoundExecutable.run": "self arguments numbers",
    "BoundExecutable.wants_rebinding": "self",
}
FUNCTIONS = {
    "runtime.backend.Launch": (
        lambda name, ops, sources, flops, bytes_moved, library=False, nodes=(): ...
    ),
    "ir.passes.after_pass": lambda name, graph: ...,
    "ir.passes.bind_dims": lambda graph, sizes: ...,
    "ir.passes.simplify": lambda graph, fixed=None: ...,
    "ir.passes.rewrite.rewrite": lambda graph, rules, fixed=None: ...,
    "ir.passes.rewrite.Rules": lambda *others: ...,
}


@pytest.mark.parametrize("name", REQUIRED_METHODS)
def test_a_subclass_has_to_write_no_more_than_before(name):
    assert getattr(backend, name).__abstractmethods__ == REQUIRED_METHODS[name]


@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_exactly_its_released_parameters(name):
    """Even an optional addition would break a subclass that overrides it."""
    owner, method = name.split(".")
    parameters = inspect.signature(getattr(getattr(backend, owner), method)).parameters
    without_types = [str(x.replace(annotation=x.empty)) for x in parameters.values()]
    assert without_types == METHODS[name].split()


def test_what_a_subclass_leaves_out_has_its_released_default():
    class Minimal(backend.Backend, backend.Executable, backend.BoundExecutable):
        bind = run = None

        def compile(self, graph):
            return graph

    it, graph = Minimal(), ws.trace(torch.sin, wave(3)).ir
    assert (tuple(it.tensor_devices), it.remark(graph), it.code_version()) == (("cpu",), "", None)
    assert (it.tuned(), it.deserialize(graph, b"")) == (it, graph)
    assert (list(it.fallbacks), list(it.launches), it.device_count) == ([], [], 1)
    assert (it.scratch_bytes, it.time_launches(), it.serialize()) == (None, None, None)
    assert (it.listing(), it.move_arrays([]), it.wants_rebinding()) == ("", None, False)
    assert hasattr(backend, "ArrayCall")
    with pytest.raises(ws.errors.DeviceError, match="runs only on torch tensors"):
        it.bind_arrays([])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_takes_its_released_parameters(name):
    module, _, function = f"wholestep.{name}".rpartition(".")
    found = getattr(importlib.import_module(module), function)
    assert broken_parameters(found, FUNCTIONS[name]) == []


def test_expand_composites_leaves_primitives_and_what_is_claimed():
    assert list(inspect.signature(expand_composites).parameters)[:3] == ["graph", "claimed", "own"]
    graph = ws.trace(lambda x: x.softmax(0).log_softmax(0), wave(3)).ir
    for options, composites in [({}, []), ({"claimed": lambda x: x.op == "softmax"}, ["softmax"])]:
        nodes = expand_composites(graph, **options).nodes
        assert [node.op for node in nodes if OPS[node.op].evaluate is None] == composites
    assert OPS["softmax"].expand is not None


def test_a_graph_is_built_and_interpreted_as_in_a_reproducer():
    """A script that `ws.verify` wrote imports these names."""
    from wholestep.verification.shrink import Case, Shrinker

    x, total = ops.placeholder(DTYPES["float32"], (3,)), ops.placeholder(DTYPES["float32"], ())
    new = apply("add", total, apply("reduce", x, kind="sum", axes=(0,)))
    inputs = [Input(x, Role.ARGUMENT, "x"), Input(total, Role.STATE, "total")]
    graph = Graph(inputs, [apply("mul", new, ops.constant(2.0, DTYPES["float32"]))], {total: new})
    arrays = np.arange(3, dtype="float32"), np.array(1, "float32")
    assert run_graph(graph, *arrays) == Interpreter([x, total], graph.roots)(arrays) == [8, 4]
    assert (list(ops.foreign_nodes(graph.nodes)), ops.results(new)) == ([], ())
    case = Case(graph, list(map(torch.from_numpy, arrays)))
    assert Shrinker(ws.Device("tch"), torch.device("cpu")).mismatch(case) is None
