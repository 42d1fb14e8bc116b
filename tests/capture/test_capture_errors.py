"""Every refusal of a capture, caused for real: its class, its opening words and the user's line."""

import copy
import io
import math
import random
import re
import threading
from random import random as imported_random

import numpy as np
import pytest
import torch
from torch import manual_seed as imported_seed
from torch import nn
from twins import raises_at

import wholestep as ws
from support import assert_close, assert_same_state, batch, compile_whole, state_of, trainer
from wholestep import errors

OUTSIDE = "capture tensor operations must run inside CaptureDevice::capture_scope"
SEEDING = "seeding is not supported during graph capture"
NO_BACKWARD = "an enabled float tensor must use an autodiff primitive"
SPEC = ws.Spec((3,))

READS = {
    "if": lambda x: 1 if x.sum() > 0 else 0,
    "if_item": lambda x: 1 if x.sum().item() > 0 else 0,
    "float": lambda x: float(x.sum()),
    "int": lambda x: int(x.sum()),
    "range": lambda x: range(x.argmax()),
    "list_index": lambda x: [1, 2, 3][x.argmax().item()],
    "tolist": lambda x: (x + 1).tolist(),
    "numpy": lambda x: (x + 1).cpu().detach().numpy(),
    "asarray": lambda x: np.asarray(x + 1),
    "dlpack": lambda x: np.from_dlpack(x + 1),
    "data_ptr": lambda x: (x + 1).data_ptr(),
    "save": lambda x: torch.save(x + 1, io.BytesIO()),
    "format": lambda x: f"{x.sum():.3f}",
    "format_item": lambda x: f"{x.sum().item():.3f}",
    "isnan": lambda x: bool(math.isnan(x.sum().item())),
    "equal": lambda x: 1 if torch.equal(x, x + 1) else 0,
    "contains": lambda x: 1.0 in x,
    "size": lambda x: torch.ones(x.argmax().item()),
    "slice": lambda x: x[: x.argmax().item()],
    "max": lambda x: max(x[0], x[1]),
    "split": lambda x: x.tensor_split(x.long()),
    "nonzero": lambda x: x.sum().is_nonzero(),
}


def leaked():
    with ws.CaptureDevice().capture_scope() as scope:
        x = scope.input(SPEC)
        y = x.sum()
        number = y.item()
        scope.complete(inputs=[x], outputs=[y])
    return y, number


@pytest.mark.parametrize("name", READS)
def test_reading_a_computed_value_is_refused(name):
    with raises_at(errors.UninitializedValueError, "capture tensor ", f'"{name}"') as caught:
        ws.trace(READS[name], SPEC)
    assert re.match(r"capture tensor \d+ has no initialized value", str(caught.value))


USES = {
    "add": lambda y, n: y + 1,
    "second": lambda y, n: torch.ones(2) * y,
    "listed": lambda y, n: torch.stack([y, y]),
    "module": lambda y, n: nn.Tanh()(y),
    "number": lambda y, n: n * 2,
    "scalar": lambda y, n: torch.ones(2) * n,
    "argument": lambda y, n: compile_whole(torch.neg, "ndarray")(y),
    "other_capture": lambda y, n: ws.trace(lambda x: x + y, SPEC),
    "number_in_other_capture": lambda y, n: ws.trace(lambda x: x * n, SPEC),
}


@pytest.mark.parametrize("name", USES)
def test_a_captured_value_cannot_be_used_outside_its_scope(name):
    with raises_at(errors.OutsideScopeError, OUTSIDE, f'"{name}"'):
        USES[name](*leaked())


LATE_READS = {
    "item": lambda y: y.item(),
    "float": lambda y: float(y),
    "bool": lambda y: bool(y),
    "tolist": lambda y: y.tolist(),
    "numpy": lambda y: y.numpy(),
}


@pytest.mark.parametrize("name", LATE_READS)
def test_a_captured_tensor_has_no_value_after_its_scope_either(name):
    with raises_at(errors.UninitializedValueError, "capture tensor ", f'"{name}"') as caught:
        LATE_READS[name](leaked()[0])
    assert re.match(r"capture tensor \d+ has no initialized value", str(caught.value))


SEEDS = {
    "manual_seed": lambda: torch.manual_seed(1),
    "seed": lambda: torch.seed(),
    "random": lambda: torch.random.manual_seed(1),
    "imported": lambda: imported_seed(1),
    "cuda": lambda: torch.cuda.manual_seed(1),
    "cuda_all": lambda: torch.cuda.manual_seed_all(1),
    "cuda_seed": lambda: torch.cuda.seed(),
    "cuda_random": lambda: torch.cuda.random.manual_seed(1),
}


@pytest.mark.parametrize("name", SEEDS)
def test_seeding_is_refused_and_does_not_happen(name):
    before = torch.get_rng_state()
    with raises_at(errors.SeedingError, SEEDING, f'"{name}"'), ws.CaptureDevice().capture_scope():
        SEEDS[name]()
    assert torch.equal(torch.get_rng_state(), before)


def test_seeding_the_generator_itself_is_refused_and_undone():
    before = torch.get_rng_state()
    with raises_at(errors.SeedingError, SEEDING, "ws.trace"):
        ws.trace(lambda: torch.default_generator.manual_seed(1) and None)
    assert torch.equal(torch.get_rng_state(), before)


OWN_RANDOM, OWN_NUMPY = random.Random(0), np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random(),
        lambda: random.choice([1, 2]),
        lambda: np.random.rand(),
        lambda: np.random.beta(1, 1),
        lambda: imported_random(),
        lambda: OWN_RANDOM.random(),
        lambda: OWN_NUMPY.normal(),
        lambda: np.random.default_rng().normal(),
        lambda: torch.rand(3, generator=torch.Generator()),
    ],
)
def test_a_draw_that_the_graph_cannot_repeat_is_refused(draw):
    with pytest.raises(errors.UncapturedRandomnessError, match="test_capture_errors"):
        ws.trace(lambda x: x * draw(), SPEC)


def test_a_second_scope_on_one_device_is_refused_and_spares_the_first():
    recorder = ws.CaptureDevice()
    with recorder.capture_scope() as scope:
        x = scope.input(SPEC)
        for other in (recorder, ws.CaptureDevice()):
            with raises_at(errors.ScopeActiveError, "this ", "__enter__"):
                other.capture_scope().__enter__()
        graph = scope.complete(inputs=[x], outputs=[-x])
    assert_close(compile_whole(graph, "ndarray")(torch.ones(3)), (-torch.ones(3),))


def test_another_thread_can_use_neither_the_device_nor_the_tensors():
    recorder, raised = ws.CaptureDevice(), []

    def attempt(action):
        try:
            action()
        except errors.CaptureError as error:
            raised.append(type(error))

    with recorder.capture_scope() as scope:
        x = scope.input(SPEC)
        for action in (lambda: recorder.capture_scope().__enter__(), lambda: x + 1):
            thread = threading.Thread(target=attempt, args=(action,))
            thread.start()
            thread.join()
        scope.complete(inputs=[x], outputs=[x])
    assert raised == [errors.ScopeActiveError, errors.OutsideScopeError]


AFTER_COMPLETE = {
    "op": lambda scope, x: x + 1,
    "input": lambda scope, x: scope.input(SPEC),
    "complete": lambda scope, x: scope.complete(inputs=[x], outputs=[x]),
}


@pytest.mark.parametrize("name", AFTER_COMPLETE)
def test_nothing_is_recorded_after_complete(name):
    with ws.CaptureDevice().capture_scope() as scope:
        x = scope.input(SPEC)
        scope.complete(inputs=[x], outputs=[x])
        with raises_at(errors.ScopeCompletedError, "this scope is complete", f'"{name}"'):
            AFTER_COMPLETE[name](scope, x)


def test_leaving_without_complete_is_refused():
    expected = raises_at(errors.ScopeIncompleteError, "the scope ended", "capture_scope")
    with expected, ws.CaptureDevice().capture_scope() as scope:
        scope.input(SPEC)


REAL = torch.ones(3)
BOUNDARIES = {
    "real_input": (errors.UnknownValueError, lambda x, y: ([x, y, REAL], [x])),
    "real_output": (errors.UnknownValueError, lambda x, y: ([x, y], [REAL])),
    "other_output": (errors.UnknownValueError, lambda x, y: ([x, y], ["loss"])),
    "bare_output": (errors.UnknownValueError, lambda x, y: ([x, y], x + y)),
    "repeated_input": (errors.RepeatedValueError, lambda x, y: ([x, y, x], [x])),
    "repeated_output": (errors.RepeatedValueError, lambda x, y: ([x, y], [x + y] * 2)),
    "computed_input": (errors.ComputedInputError, lambda x, y: ([x, y + 1], [x])),
    "undeclared_input": (errors.UndeclaredInputError, lambda x, y: ([x], [x + y])),
    "undeclared_but_returned": (errors.UndeclaredInputError, lambda x, y: ([x], [y])),
    "undeclared_and_read_in_vain": (
        errors.UndeclaredInputError,
        lambda x, y: ([x], [[x + y, x][1]]),
    ),
}


@pytest.mark.parametrize("name", BOUNDARIES)
def test_a_wrong_boundary_is_refused_and_can_be_corrected(name):
    kind, declare = BOUNDARIES[name]
    with ws.CaptureDevice().capture_scope() as scope:
        x, y = scope.input(SPEC), scope.input(SPEC)
        with raises_at(kind, "", "scope.complete"):
            scope.complete(*declare(x, y))
        graph = scope.complete(inputs=[x, y], outputs=[x + y])
    assert_close(compile_whole(graph, "ndarray")(REAL, REAL * 2), (REAL * 3,))


def test_a_tensor_of_an_earlier_scope_is_no_input_or_output():
    old, _ = leaked()
    with ws.CaptureDevice().capture_scope() as scope:
        for boundary in ([old], []), ([], [old]):
            with pytest.raises(errors.UnknownValueError):
                scope.complete(*boundary)
        scope.complete([], [])


def test_an_example_made_inside_the_scope_serves_as_a_description():
    with ws.CaptureDevice().capture_scope() as scope:
        x = scope.input(torch.randn(3))
        with raises_at(errors.ComputedInputError, "capture tensor", "x * 2"):
            scope.input(x * 2)
        graph = scope.complete(inputs=[x], outputs=[x + 1])
    assert_close(compile_whole(graph, "ndarray")(REAL), (REAL + 1,))


def test_an_optimizer_made_inside_a_scope_is_refused():
    weight = torch.ones(2, requires_grad=True)
    expected = raises_at(errors.PythonWriteError, "Adam is created inside", "scope.complete")
    with expected, ws.CaptureDevice().capture_scope() as scope:
        weight.sum().backward()
        torch.optim.Adam([weight]).step()
        scope.complete([], [])


def test_a_runaway_loop_stops_at_the_node_limit():
    def forever(x):
        while True:
            x = x + 1

    with raises_at(errors.NodeLimitError, "the capture passed 50 operations", "x + 1"):
        ws.compile(forever, "ndarray", options=ws.Options(max_nodes=50, whole=True))(REAL)


def test_a_shape_that_depends_on_data_is_refused():
    with raises_at(errors.DataDependentShapeError, "the shape", "nonzero"):
        ws.trace(lambda x: x.nonzero(), SPEC)


def test_a_graph_without_backward_refuses_an_input_that_requires_grad():
    program = compile_whole(ws.trace(torch.sin, SPEC), "ndarray")
    with raises_at(errors.DeviceError, NO_BACKWARD, "program("):
        program(torch.ones(3, requires_grad=True))


def test_backward_through_a_traced_forward_pass_is_refused():
    result = compile_whole(ws.trace(nn.Linear(3, 1), REAL), "ndarray")(REAL)
    with raises_at(errors.DeviceError, NO_BACKWARD, "backward()"):
        result.sum().backward()


def test_backward_into_an_eager_graph_is_refused():
    hidden = torch.ones(3, requires_grad=True) * 2
    for step, args in (
        (lambda x: x.sum().backward(), [hidden]),
        (lambda: hidden.sum().backward(), []),
    ):
        with raises_at(errors.DeviceError, NO_BACKWARD, "backward()"):
            compile_whole(step, "ndarray")(*args)


def test_a_refused_capture_leaves_the_model_and_optimizer_as_they_were():
    eager, ours = trainer(), trainer()
    ours.model.last = None

    def step(x, y):
        ours.model.last = ours.model.newest = loss = ours.step(x, y)
        return float(loss)

    for _ in range(2):
        x, y = batch()
        before = state_of(ours)
        with pytest.raises(errors.UninitializedValueError):
            compile_whole(step, "ndarray")(x, y)
        assert_close(state_of(ours), before, rtol=0, atol=0)
        assert ours.model.last is None and not hasattr(ours.model, "newest")
        assert (
            ours.optimizer.state_dict()["param_groups"]
            == eager.optimizer.state_dict()["param_groups"]
        )
        copy.deepcopy(ours.model)
        assert_close(ours.step(x, y), eager.step(x, y))
        assert_same_state(ours, eager)


def test_an_item_as_an_index_is_refused_with_the_form_that_works():
    with raises_at(errors.CaptureError, "", "argmax") as caught:
        ws.trace(lambda x: x[x.argmax().item()], SPEC)
    # Newer releases of torch ask the index for its value, like any other reader.
    caught.match("a 0-d tensor works as an index|has no initialized value")


def test_labels_of_the_wrong_type_are_named():
    with pytest.raises(RuntimeError, match="target dtype to be Long"):
        ws.trace(torch.nn.functional.cross_entropy, torch.ones(2, 3), torch.ones(2))


def test_pytorchs_own_errors_pass_through():
    with pytest.raises(RuntimeError, match=r"dim|shape|size") as caught:
        compile_whole(torch.mm, "ndarray")(torch.ones(2, 3), torch.ones(4, 5))
    assert not isinstance(caught.value, errors.InvalidGraphError)
